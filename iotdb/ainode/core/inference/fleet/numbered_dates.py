"""Dates that are written as whole numbers, such as 20240131, do not count anything."""

from __future__ import annotations

import numpy as np

from ..api.ragged import Counts
from ..wire.frame import NULL
from .invocation import NANOSECONDS, BadArgument, TimeScale

_MONTH, _DAY, _HOUR, _SIXTY = (100, 1, 12), (100, 1, 31), (100, 0, 24), (100, 0, 59)
_FORMS = {
    "%Y%m": [_MONTH],
    "%Y%m%d": [_MONTH, _DAY],
    "%Y%m%d%H": [_MONTH, _DAY, _HOUR],
    "%Y%m%d%H%M": [_MONTH, _DAY, _HOUR, _SIXTY],
    "%Y%m%d%H%M%S": [_MONTH, _DAY, _HOUR, _SIXTY, _SIXTY],
    "%Y%j": [(1000, 1, 366)],
    "a year and a week": [(100, 1, 53)],
    "a year and a quarter": [(10, 1, 4)],
}
"""What follows the year: each part's size, and its range."""


def refuse_numbered_dates(times: Counts, scale: TimeScale) -> None:
    """Raises BadArgument if all the times have one such form."""
    ticks = NANOSECONDS[scale.unit] // NANOSECONDS[scale.tick]
    if not len(times) or not (
        forms := [*filter(lambda f: _fits(int(times[-1]) // ticks, f), _FORMS)]
    ):
        return
    numbers = np.unique(times[times != NULL]) // ticks
    for form in forms if len(numbers) >= 3 else ():
        if all(_fits(each, form) for each in numbers.tolist()):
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
    return 1900 <= number <= 2100
