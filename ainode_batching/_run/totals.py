"""What became of the series of a slice, or of a run. Its size does not grow with the fleet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from iotdb.ainode.core.inference.fleet.request.function import OK
from iotdb.ainode.core.inference.fleet.tallies import kind_of

NO_ROWS = "The device gave the statement no rows."
_OTHER = "Other reasons."
_MOST_REASONS, _MOST_EXAMPLES = 30, 5


@dataclass
class StatusCount:
    status: str
    """That of the first example. The others may differ from it in their numbers."""
    count: int = 0
    examples: list[list[str | None]] = field(default_factory=list)

    def add(self, keys: Sequence[Sequence[str | None]], count: int = 0) -> None:
        """With `count`, the keys are only examples."""
        self.count += count or len(keys)
        self.examples += map(list, keys[: _MOST_EXAMPLES - len(self.examples)])


class Totals:
    def __init__(self) -> None:
        self.doubtful, self._kinds = 0, dict[str, StatusCount]()
        self.anomalous = StatusCount("With an anomaly")

    def add(self, status: str, keys: Sequence[Sequence[str | None]], count: int = 0) -> None:
        known = kind_of(status) in self._kinds or status in (OK, NO_ROWS)
        if not known and len(self._kinds) >= _MOST_REASONS:
            status = _OTHER
        if keys:
            self._kinds.setdefault(kind_of(status), StatusCount(status)).add(keys, count)

    def merge(self, other: dict[str, Any]) -> None:
        """Takes what `as_json` gives."""
        self.doubtful += other["doubtful"]
        self.anomalous.add(other["anomalous"]["examples"], other["anomalous"]["count"])
        for each in other["statuses"]:
            self.add(each["status"], each["examples"], each["count"])

    def as_json(self) -> dict[str, Any]:
        statuses = list(map(asdict, self._kinds.values()))
        return {
            "doubtful": self.doubtful,
            "anomalous": asdict(self.anomalous),
            "statuses": statuses,
        }

    def of(self, status: str) -> StatusCount:
        return self._kinds.get(status, StatusCount(status))

    @property
    def series(self) -> int:
        return sum(each.count for each in self._kinds.values())

    @property
    def not_ok(self) -> int:
        return self.series - self.of(OK).count

    @property
    def failures(self) -> list[StatusCount]:
        """The most frequent first."""
        failed = (each for each in self._kinds.values() if each.status != OK)
        return sorted(failed, key=lambda each: -each.count)

    def __str__(self) -> str:
        ok, no_rows = self.of(OK).count, self.of(NO_ROWS).count
        more = f", {self.anomalous.count:,} with an anomaly" * bool(self.anomalous.count)
        return f"{ok:,} ok, {self.not_ok - no_rows:,} failed, {no_rows:,} with no rows{more}"
