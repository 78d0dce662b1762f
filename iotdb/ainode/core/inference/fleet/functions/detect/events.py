"""Decides at which steps an alarm is raised, and to which alarm each odd step belongs."""

from __future__ import annotations

import numpy as np

from ....api import Series
from ....api.ragged import Counts, Flags
from .running import delayed, latest, running_reduce

THRESHOLDS = {"low": 1.5, "medium": 1.0, "high": 0.8}
"""The score at which a value is odd, for each `sensitivity`."""
# An event is over after this many values that are not odd.
_QUIET_VALUES = 64
# Within an event, a score is a new fault if it is this many times the highest of the last few.
_MUCH_WORSE = 3.0
_COMPARED_VALUES = 16
# A fault may take this many values to reach its full size.
_ONSET_VALUES = 4
LOOKBACK_VALUES = 2 * _QUIET_VALUES + _ONSET_VALUES
"""Whether a value raises an alarm depends on the scores of only so many values before it."""


def event_starts(score: Series, sudden: Series, jump: Series, threshold: float) -> Counts:
    """Return, for each odd value of one series, the index of its event's alarm, or else -1.

    The scores are [targets, values]. `sudden` and `jump` are the parts of them that follow a
    fault without delay.
    """
    odd = score.max(axis=0) >= threshold
    alarms = odd & ~_set_recently(odd, _QUIET_VALUES)
    # A slow measure may stay high for weeks, and must not hold back a sudden fault.
    is_sudden = sudden.max(axis=0) >= threshold
    alarms |= is_sudden & ~_set_recently(is_sudden | alarms, _QUIET_VALUES)
    # Each target is compared with itself, so a fault of one does not hide a fault of another.
    parts = np.array([sudden, jump])
    bar = np.fmax(threshold, _MUCH_WORSE * running_reduce(np.fmax, parts, _COMPARED_VALUES))
    # A new fault leaps over the bar in one value, or climbs over it within a few.
    leaps = (parts >= delayed(bar, 1)).any(axis=(0, 1))
    climbs = (parts >= delayed(bar, _ONSET_VALUES)).any(axis=(0, 1))
    alarms |= leaps & ~_set_recently(odd, 1)
    alarms |= climbs & ~_set_recently(alarms | climbs, _ONSET_VALUES)
    return np.where(odd, latest(alarms), -1)


def silence_starts(silent: Flags) -> Counts:
    """Return, for each step of a silence that is odd, the step at which it became so, or -1."""
    if not silent.any():
        return np.full(len(silent), -1)
    return np.where(silent, latest(silent & ~_set_recently(silent, 1)), -1)


def _set_recently(flags: Flags, count: int) -> Flags:
    """Return whether a flag was set among this many steps before each step."""
    previous = np.append(-1, latest(flags)[:-1])
    return (previous >= 0) & (np.arange(len(flags)) - previous <= count)
