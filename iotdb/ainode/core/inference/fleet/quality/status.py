"""What is said of each series of a frame: why it failed, what was guessed, and what is in doubt."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ...api.ragged import Counts
from ..request.options import Arguments

USUAL_NOTE_BYTES = 300
_MOST_NAMED = 3


class _Note(NamedTuple):
    series: Counts
    text: str | Callable[[int], str]
    """Or what makes it from a place in `series`, since most notes are never read."""
    doubt: str | None

    def at(self, place: int) -> str:
        return self.text if isinstance(self.text, str) else self.text(place)


class Report:
    def __init__(self, series: int, given: Arguments) -> None:
        self._given = given
        self.failed = np.zeros((given.targets, series), bool)
        """For each target."""
        self._reasons: dict[int, dict[int, str]] = {}
        self._notes: list[_Note] = []

    def fail(self, series: int, reason: str, targets: Iterable[int] | None = None) -> None:
        """By default, all of them. A target's first reason holds."""
        reasons = self._reasons.setdefault(series, {})
        for target in range(self._given.targets) if targets is None else targets:
            reasons.setdefault(target, reason)
            self.failed[target, series] = True

    def fail_each(self, series: Counts, reason: str) -> None:
        for each in series.tolist():
            self.fail(each, reason)

    def fail_as(self, other: Report, series: Counts) -> None:
        """Whatever has failed of these in the other."""
        for target, place in np.argwhere(other.failed[:, series]).tolist():
            self.fail(int(series[place]), other.reason(int(series[place]), target) or "", [target])

    def note(
        self, series: Counts, text: str | Callable[[int], str], doubt: str | None = None
    ) -> None:
        """With `doubt`, its kind: the data may well mean something else than was asked for."""
        if len(series) and (doubt or self._given.details):
            self._notes.append(_Note(series, text, doubt))

    def statuses(self) -> dict[int, str]:
        """Of the series with a target that failed."""
        return {series: self._status(reasons) for series, reasons in sorted(self._reasons.items())}

    def reason(self, series: int, target: int) -> str | None:
        return self._reasons.get(series, {}).get(target)

    def notes(self) -> list[str]:
        """For each series."""
        texts: list[dict[str, None]] = [{} for _ in range(self.failed.shape[1])]
        for note in self._notes:
            for place, series in enumerate(note.series.tolist()):
                texts[series][note.at(place)] = None
        return [" ".join([*own][: 2 * _MOST_NAMED]) for own in texts]

    def doubts(self) -> dict[str, Any]:
        """For the reply's head: how many forecasts are in doubt, and an example of each kind."""
        doubtful, examples = np.zeros(self.failed.shape[1], bool), dict[str, Any]()
        for note in self._notes:
            if note.doubt and len(places := np.flatnonzero(~self.failed[:, note.series].all(0))):
                doubtful[note.series[places]] = True
                if note.doubt not in examples:
                    examples[note.doubt] = int(note.series[places[0]]), note.at(int(places[0]))
        return {"doubtful": int(doubtful.sum()), "doubts": examples} if examples else {}

    def _status(self, reasons: dict[int, str]) -> str:
        if len(reasons) == self._given.targets and len({*reasons.values()}) == 1:
            return reasons[0]
        named = [f"Target {self._given.name(n)}: {why}" for n, why in sorted(reasons.items())]
        more = [f"And {len(named) - _MOST_NAMED} more."] * (len(named) > _MOST_NAMED)
        return " ".join(named[:_MOST_NAMED] + more)
