"""Dates that are written as whole numbers, such as 20240131, do not count anything."""

from __future__ import annotations

import numpy as np

from ...api.ragged import Counts
from ...wire.frame import NULL
from ..request.invocation import NANOSECONDS, BadArgument, TimeScale

_MONTH, _DAY, _HOUR, _SIXTY = (100, 1, 12), (100, 1, 31), (100, 0, 24), (100, 0, 59)
_FORMS = {
    "%Y%m": [_MONTH],
    "%Y%m%d": [_MONTH, _DAY],
    "%Y%m%d%H": [_MONTH, _DAY, _HOUR],
    "%Y%m%d%H%M": [_MONTH, _DAY, _HOUR, _SIXTY],
    "%Y%m%d%H%M%S": [_MONTH, _DAY, _HOUR, _SIXTY, _SIXTY],
    "%y%m%d": [_MONTH, _DAY],
    "%Y%j": [(1000, 1, 366)],
    "a year and a week": [(100, 1, 53)],
    "a year and a quarter": [(10, 1, 4)],
}
"""What follows the year: each part's size, and its range."""


def refuse_numbered_dates(times: Counts, scale: TimeScale) -> None:
    """Raises BadArgument if nearly all the times have one such form."""
    ticks = NANOSECONDS[scale.unit] // NANOSECONDS[scale.tick]
    some = (times[:: len(times) // 2 + 1] // ticks).tolist()
    if not (forms := [form for form in _FORMS if any(_fits(number, form) for number in some)]):
        return
    every = np.unique(times[times != NULL]) // ticks
    for form in forms:
        numbers = [number for number in every.tolist() if _fits(number, form)]
        # The rarer forms also fit a plain count, which has no jumps.
        likely = form.startswith("%Y%m") or len({*np.diff(numbers)}) > 1
        if likely and len(numbers) >= max(3, 0.9 * len(every)):
            how = f"pandas.to_datetime(times.astype(str), format='{form}')"
            raise BadArgument(
                f"Times such as {numbers[0]} and {numbers[-1]} look like dates written as numbers "
                f"({form}), which are not evenly spaced. Convert them to real times"
                + (f", as in {how}." if "%" in form else ".")
            )


def _fits(number: int, form: str) -> bool:
    for size, lowest, highest in reversed(_FORMS[form]):
        number, part = divmod(number, size)
        if not lowest <= part <= highest:
            return False
    return 10 <= number <= 40 if form.startswith("%y") else 1900 <= number <= 2100
