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
        self.keys = list(dict.fromkeys(keys))
        # NULL first. One column at a time, as a key for each device would double the memory.
        for place in reversed(range(len(columns))):
            self.keys.sort(key=lambda key: key[place] or "")
            self.keys.sort(key=lambda key: key[place] is not None)

    def __len__(self) -> int:
        return len(self.keys)

    def between(self, first: DeviceKey, last: DeviceKey) -> range:
        """The two may leave out the last columns."""

        def order(key: DeviceKey) -> list[tuple[bool, str]]:
            return [(each is not None, each or "") for each in key[: len(first)]]

        start = bisect.bisect_left(self.keys, order(first), key=order)
        return range(start, bisect.bisect_right(self.keys, order(last), key=order))

    def fitting(self, devices: range) -> range:
        """As many of the first as one condition can name, and at least one.

        They differ in one column, and take all devices below it. IoTDB's planner multiplies out an
        OR across columns, which for a thousand devices takes minutes.
        """
        sizes = itertools.accumulate(len(ascii(self.keys[n])) for n in devices)
        devices = devices[: max(1, sum(size <= _MOST_KEY_CHARS for size in sizes))]
        while True:
            width = self._shared_columns(devices) + 1
            first, last = (self._group(n, width) for n in (devices[0], devices[-1]))
            if first.start < devices.start:
                devices = range(devices.start, first.stop)
            elif last.stop > devices.stop:
                devices = range(devices.start, last.start)
            else:
                return devices

    def condition(self, devices: range) -> str:
        """For devices that are `fitting`."""
        terms = [
            _one_of(identifier(column), [*dict.fromkeys(self.keys[n][place] for n in devices)])
            for place, column in enumerate(self.columns[: self._shared_columns(devices) + 1])
        ]
        # The line ends, in case the user's text ends in a comment.
        return " AND ".join([*terms, f"({self._where}\n)"] if self._where else terms)

    def name(self, devices: range) -> str:
        ends = dict.fromkeys(key_text(self.keys[n]) for n in (devices[0], devices[-1]))
        return f"{len(devices):,} device{'s' * (len(devices) > 1)}, {' to '.join(ends)}"

    def _shared_columns(self, devices: range) -> int:
        pairs = enumerate(zip(self.keys[devices[0]], self.keys[devices[-1]], strict=True))
        return next((place for place, (a, b) in pairs if a != b), len(self.columns))

    def _group(self, device: int, width: int) -> range:
        """The devices whose keys begin as this one's."""
        return self.between(self.keys[device][:width], self.keys[device][:width])


def key_text(key: Sequence[str | None]) -> str:
    return f"({', '.join('NULL' if each is None else literal(printable(each)) for each in key)})"


def _one_of(column: str, values: Sequence[str | None]) -> str:
    texts = [each for each in values if each is not None]
    plain = [literal(text) for text in texts if "*" not in text]
    terms = [f"{column} IN ({', '.join(plain)})"] * bool(plain)
    # With = and IN, IoTDB takes a star in a tag for a wildcard.
    terms += [f"strcmp({column}, {literal(text)}) = 0" for text in texts if "*" in text]
    terms += [f"{column} IS NULL"] * (len(texts) < len(values))
    return f"({' OR '.join(terms)})" if terms[1:] else terms[0]
