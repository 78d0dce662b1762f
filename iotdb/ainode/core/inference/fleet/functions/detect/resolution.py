"""Estimates the smallest change that a sensor can show. One such tick is never an anomaly."""

from __future__ import annotations

import numpy as np

from ....api import Series
from ....api.ragged import Flags
from .running import delayed

_UNITS = (0.01, 0.1, 0.25, 0.5, 1.0)
# These are shares of the values' usual size. A change below the first is rounding, and one below
# the second may be a single tick.
_ROUNDING_SHARE = 1e-6
_TICK_SHARE = 0.01
_SMALLEST = 1e-30
# A series of only 0 and 1 is a switch, whose one change must count as several ticks.
_TICK_OF_A_SWITCH = 0.2


def resolution(values: Series, usual_size: Series) -> Series:
    """Return each step's resolution from the values up to it. A gap may lie only at the end.

    It is the smallest change so far. But the only changes of a steady series may be its faults,
    so it is at most the unit of the values' last digit, or a small share of their size.
    """
    changes = np.abs(values - delayed(values, 1))
    rounding = np.fmax(_ROUNDING_SHARE * usual_size, _SMALLEST)
    smallest = np.minimum.accumulate(np.where(changes > rounding, changes, np.inf), axis=1)
    largest = np.fmax(_TICK_SHARE * usual_size, _last_digit(values))
    # A series that is mostly zero has no size, so its smallest change counts as a few ticks.
    largest = np.where(largest > 0, largest, _TICK_OF_A_SWITCH * np.nan_to_num(smallest, posinf=0))
    return np.maximum(np.minimum(smallest, largest), rounding)


def _last_digit(values: Series) -> Series:
    """Return the largest common unit of which all values so far are multiples, or else 0."""
    units = np.zeros_like(values)
    rounded = np.flatnonzero(_is_multiple(values[:, 0], _UNITS[0]))
    candidates = values[rounded]
    last_digits = np.zeros_like(candidates)
    for unit in _UNITS:
        last_digits[np.logical_and.accumulate(_is_multiple(candidates, unit), axis=1)] = unit
    is_switch = np.logical_and.accumulate((candidates == 0) | (candidates == 1), axis=1)
    units[rounded] = np.where(is_switch, _TICK_OF_A_SWITCH, last_digits)
    return units


def _is_multiple(values: Series, unit: float) -> Flags:
    # A FLOAT column's 21.6 is only near that number.
    return np.abs(values - np.rint(values / unit) * unit) <= _ROUNDING_SHARE * np.abs(values)
