"""Recognises the numbers that devices send in place of a reading, such as -9999."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags, spans, starts_of
from ...api.request import FLOAT32_MAX


def _nines(digits: range) -> list[float]:
    return [10.0**count - part for count in digits for part in (1, 0.1, 0.01)]


def _with_both_signs(sizes: list[float]) -> list[float]:
    return [*sizes, *(-size for size in sizes)]


# The ends of 16-bit registers are often scaled by a tenth or a hundredth.
_REGISTER_ENDS = [end / scale for end in (32_767, 65_535, 8_888) for scale in (1, 10, 100)]
_UNLIKELY_READINGS = np.array(
    [
        *_with_both_signs([*_nines(range(4, 11)), 999.9, 999.99, 3276.8, 327.68]),
        *_with_both_signs([end for end in _REGISTER_ENDS if end > 100]),
        *_with_both_signs([2.0**31 - 1, 2.0**32 - 1, 2.0**63]),
        *(-999, -32_768, -(2.0**31), -273.15),
    ]
)
"""Numbers that hardly any sensor measures."""
_RARE_READINGS = np.array([999, -99, -99.9, -99.99, -127, -128, -255, -888])
"""Numbers that are sentinels if they lie very far from the other values."""
_COMMON_READINGS = np.array(
    [
        *(85, 88.88, 99, 99.9, 99.99, 127, 128, 254, 255, 256, 888, 1023, 4095),
        *(32_766, 32_768, 65_534, 65_536, 2.0**31, 2.0**32),
    ]
)
"""Numbers that are often sentinels and often true. A common thermometer starts at 85."""
_LISTED = np.concatenate([_UNLIKELY_READINGS, _RARE_READINGS, _COMMON_READINGS])
_LISTED_IN_FLOAT32 = np.unique(_LISTED.astype(np.float32))
_HUGE = 1e19
_LARGEST_DOUBLES = 1.79e308

# A distance from the other values is measured in widths of their range.
_APART, _FAR, _VERY_FAR, _FAR_FOR_A_NEGATIVE = 0.5, 1, 3, 8
_MOST_SPIKES = 3
# A series with no more distinct values than this switches between states, as a price does.
_MOST_STATES = 4


class Sentinels(NamedTuple):
    """The values of one series that are no readings, or may be none."""

    certain: list[float]
    doubtful: list[float]


def suspect_series(values: Series, offsets: Counts) -> Counts:
    """Returns the series that may hold a sentinel. Most are cleared by their extremes alone."""
    series = np.flatnonzero(offsets[1:] > offsets[:-1])
    if not len(series):
        return series
    begins = offsets[series]
    lows = np.fmin.reduceat(values, begins)
    highs = np.fmax.reduceat(values, begins)
    extremes = np.array([lows, highs])
    odd = _is_listed(extremes) | _is_huge(extremes)
    odd[0] |= _is_negative_whole(lows)
    # A true spike may lie further out than a sentinel.
    hidden = _is_listed(values[offsets[series + 1] - 1])
    if (np.abs(extremes) >= 9999).any():
        hidden |= np.logical_or.reduceat((values == -9999) | (values == 9999), begins)

    # An extreme with other values near it is true, unless those are sentinels too.
    margins = (highs - lows) / 8
    for side in np.flatnonzero(odd.any(axis=1)):
        members = np.flatnonzero(odd[side])
        lengths = offsets[series[members] + 1] - begins[members]
        extreme = extremes[side, members]
        distances = np.abs(values[spans(begins[members], lengths)] - extreme.repeat(lengths))
        near = (distances > 0) & (distances < margins[members].repeat(lengths))
        has_near = np.logical_or.reduceat(near, starts_of(lengths))
        odd[side, members] = ~has_near | _is_unlikely(extreme)
    return series[odd.any(axis=0) | hidden]


def find_sentinels(values: Series) -> Sentinels:
    """Judges one series, whose values are in order of time."""
    values = values[np.isfinite(values)]
    levels, counts = np.unique(values, return_counts=True)
    listed = _is_listed(levels) | _is_huge(levels)
    if listed.all():
        listed = _is_unlikely(levels)
    if listed.all():
        return Sentinels(levels.tolist() if len(levels) <= _MOST_STATES else [], [])

    # The readings lie from `low` to `high`. A level outside joins them unless it is far away.
    low, high = np.flatnonzero(~listed)[[0, -1]].tolist()
    if low < high and _is_negative_whole(levels[low]) and (counts[low] > 1 or levels[low] == -1):
        low += 1
        listed[low - 1] = True
    low, high = _without_spikes(levels, np.where(listed, 0, counts), low, high)
    found = Sentinels([], [])
    outside = np.r_[:low, high + 1 : len(levels)]
    outside = outside[listed[outside]]
    for index in outside[np.abs(levels[outside] - levels[low] / 2 - levels[high] / 2).argsort()]:
        level, readings = float(levels[index]), levels[low : high + 1]
        if _is_certain(level, readings):
            found.certain.append(level)
        elif _is_doubtful(level, readings, values == level):
            found.doubtful.append(level)
        elif index in (low - 1, high + 1):
            low, high = min(low, index), max(high, index)
    return found


def run_starts(rows: Flags) -> Counts:
    """Returns the first row of each run of true rows."""
    return np.flatnonzero(np.diff(rows.astype(np.int8), prepend=0) > 0)


def _without_spikes(levels: Series, counts: Counts, low: int, high: int) -> tuple[int, int]:
    """Narrows the levels from `low` to `high` by a few readings that lie far from all others."""
    spikes = min(_MOST_SPIKES, counts.sum() // 100)
    inner = counts.cumsum().searchsorted([spikes + 1, counts.sum() - spikes])
    bottom, top = levels[inner]
    if inner[1] - inner[0] < _MOST_STATES:
        return low, high
    reach = _FAR * (top - bottom)
    near = np.flatnonzero((counts > 0) & (levels >= bottom - reach) & (levels <= top + reach))
    return int(near[0]), int(near[-1])


def _is_certain(level: float, readings: Series) -> bool:
    distance, width = _distance(level, readings), readings[-1] - readings[0]
    if abs(level) >= _HUGE:
        return bool(distance > 1e6 * np.abs(readings).max())
    if len(readings) <= _MOST_STATES and distance < 0.75 * abs(level):
        return False
    if _is_unlikely(np.array(level)):
        # However wide their range, readings that stay near or above 0 do not reach -9999.
        beyond_zero = level < 0 and readings[0] > level / 4
        return beyond_zero or (distance > _FAR * width and distance > abs(level) / 4)
    on_and_off = level > 0 and len(readings) == 1
    very_far = distance > _VERY_FAR * width and distance > abs(level) / 2
    return bool(_is_among(np.array(level), _RARE_READINGS)) and very_far and not on_and_off


def _is_doubtful(level: float, readings: Series, rows: Flags) -> bool:
    distance, width = _distance(level, readings), readings[-1] - readings[0]
    if distance < abs(level) / 5 or abs(level) >= _HUGE:
        return False
    # A dimmer that keeps returning to 255, or a price that rose to 99, has one state more.
    if len(readings) <= _MOST_STATES and (len(run_starts(rows)) > 2 or distance < abs(level) / 2):
        return False
    if not _is_listed(np.array(level)):
        # Any negative number may be a sentinel, but it may also be a battery's full power.
        far = _FAR if readings[0] >= 0 else _FAR_FOR_A_NEGATIVE
        return len(readings) > _MOST_STATES and distance > far * width and rows.mean() < 0.2
    # The highest of many counts is now and then 85 or 255 by chance, but seldom twice.
    repeats = rows.sum() > 1
    if (readings == np.rint(readings)).all():
        return distance > (_FAR if repeats else _VERY_FAR) * width
    return distance > (_APART if repeats else _FAR) * width


def _distance(level: float, readings: Series) -> float:
    return float(max(readings[0] - level, level - readings[-1]))


def _is_listed(values: Series) -> Flags:
    rounded = values.astype(np.float32)
    nearest = _LISTED_IN_FLOAT32.take(_LISTED_IN_FLOAT32.searchsorted(rounded), mode="clip")
    listed = np.asarray(nearest == rounded)
    if listed.any():
        listed[listed] = _is_among(values[listed], _LISTED)
    return listed


def _is_unlikely(values: Series) -> Flags:
    return _is_among(values, _UNLIKELY_READINGS) | _is_huge(values)


def _is_among(values: Series, numbers: Series) -> Flags:
    """A FLOAT column rounds 999.9. Whole numbers must be equal, or 1e9 would be 999999999."""
    values = values[..., None]
    nearly = (values.astype(np.float32) == numbers.astype(np.float32)) & (values % 1 > 0)
    return ((values == numbers) | nearly).any(axis=-1)


def _is_huge(values: Series) -> Flags:
    """Fill values such as 1e30, and the largest FLOAT and DOUBLE."""
    sizes = np.abs(values)
    largest_doubles = (sizes >= _LARGEST_DOUBLES) & (sizes < np.inf)
    return ((sizes >= _HUGE) & (sizes <= 1.001 * FLOAT32_MAX)) | largest_doubles


def _is_negative_whole(values: Series) -> Flags:
    return (values < 0) & (values == np.rint(values))
