"""A table's devices in one order, and the condition that selects a stretch of them."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence

from iotdb.ainode.core.inference.api.errors import printable

from .._sql.session import identifier, literal

DeviceKey = tuple[str | None, ...]

# Keeps a statement, and the tally that names its series, far below IoTDB's limits.
_MOST_KEY_CHARS = 200_000


class DeviceList:
    """Only by the columns that tell series apart, so that no series is cut in two."""

    def __init__(
        self, columns: Sequence[str], keys: Iterable[DeviceKey], where: str | None
    ) -> None:
        self.columns, self._where = columns, where
        self.keys = sorted(dict.fromkeys(keys), key=_order)

    def __len__(self) -> int:
        return len(self.keys)

    def between(self, first: DeviceKey, last: DeviceKey) -> range:
        start = bisect.bisect_left(self.keys, _order(first), key=_order)
        return range(start, bisect.bisect_right(self.keys, _order(last), key=_order))

    def fitting(self, devices: range) -> range:
        """As many of the first as one statement can name, and at least one."""
        sizes = itertools.accumulate(len(ascii(self.keys[n])) for n in devices)
        return devices[: max(1, sum(size <= _MOST_KEY_CHARS for size in sizes))]

    def condition(self, devices: range) -> str:
        own = self._condition(devices, 0) if devices else "false"
        # The line ends, in case the user's text ends in a comment.
        return f"({own}) AND ({self._where}\n)" if self._where else own

    def name(self, devices: range) -> str:
        ends = dict.fromkeys(key_text(self.keys[n]) for n in (devices[0], devices[-1]))
        return f"{len(devices):,} device{'s' * (len(devices) > 1)}, {' to '.join(ends)}"

    def _condition(self, devices: range, level: int) -> str:
        """IoTDB reserves 64 KiB for each term, so the groups that lie wholly inside share one."""
        column, whole, terms = identifier(self.columns[level]), [], []
        for prefix, members in itertools.groupby(devices, lambda n: self.keys[n][: level + 1]):
            group = list(members)
            beside = (n for n in (group[0] - 1, group[-1] + 1) if 0 <= n < len(self))
            if any(self.keys[n][: level + 1] == prefix for n in beside):
                inner = self._condition(range(group[0], group[-1] + 1), level + 1)
                terms.append(f"({_one_of(column, prefix[-1:])} AND ({inner}))")
            else:
                whole.append(prefix[-1])
        return " OR ".join([_one_of(column, whole), *terms] if whole else terms)


def key_text(key: Sequence[str | None]) -> str:
    return f"({', '.join('NULL' if each is None else literal(printable(each)) for each in key)})"


def _order(key: DeviceKey) -> list[tuple[bool, str]]:
    return [(each is not None, each or "") for each in key]


def _one_of(column: str, values: Sequence[str | None]) -> str:
    texts = [each for each in values if each is not None]
    plain = [literal(text) for text in texts if "*" not in text]
    terms = [f"{column} IN ({', '.join(plain)})"] * bool(plain)
    # With = and IN, IoTDB takes a star in a tag for a wildcard.
    terms += [f"strcmp({column}, {literal(text)}) = 0" for text in texts if "*" in text]
    terms += [f"{column} IS NULL"] * (len(texts) < len(values))
    return f"({' OR '.join(terms)})"
