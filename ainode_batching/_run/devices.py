"""A table's devices in one order, and the condition that selects a stretch of them."""

from __future__ import annotations

import bisect
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from iotdb.ainode.core.inference.api.errors import printable

from .._sql.session import identifier, literal
from .digest import short_digest

DeviceKey = tuple[str | None, ...]

# This keeps a statement, and the tally that names its series, far below IoTDB's limits.
_MAX_KEY_CHARS = 200_000


class DeviceList:
    """Holds a table's devices in sorted order.

    Their keys have only the columns that tell series apart, so no series is split between slices.
    """

    def __init__(
        self, columns: Sequence[str], keys: Iterable[DeviceKey], where: str | None
    ) -> None:
        self.columns = columns
        self._where = where
        self.keys = list(dict.fromkeys(keys))
        # NULL sorts first. We sort a column at a time, since a sort key for each device would
        # double the memory.
        for place in reversed(range(len(columns))):
            self.keys.sort(key=lambda key: key[place] or "")
            self.keys.sort(key=lambda key: key[place] is not None)

    def __len__(self) -> int:
        return len(self.keys)

    def between(self, first: DeviceKey, last: DeviceKey) -> range:
        """Return the devices from one key to another. Both may leave out the last columns."""

        def order(key: DeviceKey) -> list[tuple[bool, str]]:
            return [(value is not None, value or "") for value in key[: len(first)]]

        start = bisect.bisect_left(self.keys, order(first), key=order)
        return range(start, bisect.bisect_right(self.keys, order(last), key=order))

    def fitting(self, devices: range) -> range:
        """Return as many of the first devices as one condition can name, and at least one.

        The condition fixes the leading columns, lists values for the next one, and leaves the rest
        open. Any other would need an OR across columns, which IoTDB's planner multiplies out. For a
        thousand devices that takes minutes.
        """
        sizes = itertools.accumulate(len(ascii(self.keys[i])) for i in devices)
        devices = devices[: max(1, sum(size <= _MAX_KEY_CHARS for size in sizes))]
        while True:
            width = self._shared_columns(devices) + 1
            first, last = (self._group(i, width) for i in (devices[0], devices[-1]))
            if first.start < devices.start:
                devices = range(devices.start, first.stop)
            elif last.stop > devices.stop:
                devices = range(devices.start, last.start)
            else:
                return devices

    def condition(self, devices: range) -> str:
        """Return the SQL that selects these devices, which must come from `fitting`."""
        terms = [
            one_of(identifier(column), [*dict.fromkeys(self.keys[i][place] for i in devices)])
            for place, column in enumerate(self.columns[: self._shared_columns(devices) + 1])
        ]
        # The newline keeps the parenthesis out of any comment that ends the user's text.
        return " AND ".join([*terms, f"({self._where}\n)"] if self._where else terms)

    def digest(self, devices: range) -> str:
        """Return a short text that changes if any one of these devices does."""
        return short_digest(*self.keys[devices.start : devices.stop])

    def name(self, devices: range) -> str:
        """Describe these devices for the user."""
        ends = dict.fromkeys(key_text(self.keys[i]) for i in (devices[0], devices[-1]))
        noun = "device" if len(devices) == 1 else "devices"
        return f"{len(devices):,} {noun}, {' to '.join(ends)}"

    def _shared_columns(self, devices: range) -> int:
        """Return how many leading columns have the same value for all these devices."""
        pairs = enumerate(zip(self.keys[devices[0]], self.keys[devices[-1]], strict=True))
        return next(
            (place for place, (first_value, last_value) in pairs if first_value != last_value),
            len(self.columns),
        )

    def _group(self, device: int, width: int) -> range:
        """Return the devices whose keys begin as this one's."""
        return self.between(self.keys[device][:width], self.keys[device][:width])


def keys_in(page: Any, columns: Sequence[str]) -> Iterator[DeviceKey]:
    """Yield those columns of each row of a DataFrame. Equal texts share their memory."""
    values = (
        [sys.intern(str(text)) if isinstance(text, str) else None for text in page[column].tolist()]
        for column in columns
    )
    return zip(*values, strict=True)


def key_text(key: Sequence[str | None]) -> str:
    """Write a key for the user, as SQL would."""
    values = ("NULL" if value is None else literal(printable(value)) for value in key)
    return f"({', '.join(values)})"


def one_of(column: str, values: Sequence[str | None]) -> str:
    """Return the SQL that is true where the column has exactly one of these values."""
    texts = [value for value in values if value is not None]
    plain = [literal(text) for text in texts if "*" not in text]
    terms = [f"{column} IN ({', '.join(plain)})"] if plain else []
    # With = and IN, IoTDB takes a star in a tag for a wildcard.
    terms += [f"strcmp({column}, {literal(text)}) = 0" for text in texts if "*" in text]
    if None in values:
        terms.append(f"{column} IS NULL")
    return f"({' OR '.join(terms)})" if len(terms) > 1 else terms[0]
