"""Recognises events: counts or amounts that have no row where they are 0.

A shop sold 1, 3, 1 and 2 items on four of ten days, and stored nothing on the others. If those were
read as gaps, the forecast would be 1.75 a day, and not 0.7. No row may be 0, and then any of these
is a sign of events:

- The values are counts from 1 up, and many steps have no row.
- They are widely varying amounts, by the day or in a sum, and many steps have no row.
- They fade towards 0 beside the silences, as solar power does at dusk.
- Most rows are followed by a silence, and the values follow no smooth curve.
- They are to be summed, and rows are missing in runs, not one by one.

Events of about one size that miss under half of the steps cannot be told from a sensor. Neither can
amounts at steps under a day.
"""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Flags
from .row_pattern import RowPattern

# Leaving out this share of zeros raises a forecast by more than a tenth.
_MANY_MISSING = 0.1
# Fewer silences may be a few outages.
_MIN_SILENCES = 3
# A difference is no accident if it is over this many standard errors.
_STANDARD_ERRORS = 3.5
# This share of silent intervals always counts as most, since a short series could never exceed half
# by that many standard errors.
_NEARLY_ALL_SILENT = 0.99
# A quotient is a whole number if it is this near to one, which allows for FLOAT columns.
_WHOLE_TOLERANCE = 1e-3
# Sales may have this share of returns, which are negative.
_MAX_RETURN_SHARE = 0.1
# Zeros would fit among the values if the smallest is at most this share of the mean.
_NEAR_ZERO_SHARE = 0.7

# A series needs this many steps per row to be suspected of fading, or of being mostly silent.
_STEPS_PER_ROW_IF_FADING = 1.3
_STEPS_PER_ROW_IF_MOSTLY_SILENT = 1.5
# Values fade if those beside the silences are under this share of the mean...
_FADED_SHARE = 0.5
# ...and there is a missing step for every so many rows.
_MAX_ROWS_PER_FADED_STEP = 3

# Among counts, the share of rows that hold a single unit lies in this range. Above it, a unit other
# than 1 is more likely a sensor's usual level.
_MIN_SINGLE_SHARE = 0.05
_MAX_SINGLE_SHARE = 0.9
# Each kind of events needs this `RowPattern.roughness`. Weaker signs need more of it.
_MIN_ROUGHNESS_OF_COUNTS = 0.55
_MIN_ROUGHNESS_IF_MOSTLY_SILENT = 0.8
_MIN_ROUGHNESS_OF_AMOUNTS = 0.9
# Values that are not counts must also change by about this share from row to row, as a sensor's
# noise does not.
_MIN_NOISE_IF_MOSTLY_SILENT = 0.08
_MIN_NOISE_OF_AMOUNTS = 0.35

# Rows are missing in runs if there are this many silences, and the share of missing steps passes
# twice the share of silent intervals by this margin. For single losses, the two are about equal.
_MIN_RUNS_IN_A_SUM = 5
_RUN_MARGIN = 0.05


def looks_like_events(pattern: RowPattern, candidates: Flags, summed: bool) -> Flags:
    """Return which of the candidates seem to leave out their zeros.

    `summed` says that the rows of each step are added up.
    """
    suspects = _screen(pattern, candidates, summed)
    return pattern.test_among(suspects, lambda subset: _lacks_zeros(subset, summed))


def _screen(pattern: RowPattern, candidates: Flags, summed: bool) -> Flags:
    """Rule out most series by their extremes, their total and their number of rows."""
    lowest = pattern.lowest
    highest = np.maximum.reduceat(pattern.values, pattern.times.begins)
    total = pattern.total(pattern.values)
    slots = pattern.grid.nearest(pattern.times.lasts) - pattern.grid.nearest(pattern.times.firsts)
    steps_per_row = slots / pattern.strides / pattern.interval_counts
    candidates = candidates & (steps_per_row > 1)

    may_be_whole = _is_whole(lowest) & _is_whole(highest) & _is_whole(total)
    may_have_returns = (lowest < 0) & (highest > 0) & may_be_whole
    has_returns = pattern.test_among(candidates & may_have_returns, _has_few_returns)

    # Each sign of events needs one of these, which take no further pass over the rows.
    smallest = np.minimum(np.abs(lowest), np.abs(highest))
    may_be_counts = _is_whole((lowest + highest) / smallest)
    has_small_values = smallest < _FADED_SHARE * np.abs(total) / pattern.times.counts
    may_fade = (steps_per_row >= _STEPS_PER_ROW_IF_FADING) & has_small_values
    may_be_mostly_silent = steps_per_row >= _STEPS_PER_ROW_IF_MOSTLY_SILENT
    possible = may_be_counts | may_fade | may_be_mostly_silent | _may_be_amounts(pattern, summed)
    has_one_sign = (lowest > 0) | (highest < 0)
    return has_returns | (candidates & possible & has_one_sign)


def _is_whole(numbers: Series) -> Flags:
    return np.abs(numbers - np.rint(numbers)) <= _WHOLE_TOLERANCE


def _may_be_amounts(pattern: RowPattern, summed: bool) -> Flags:
    # Values by the day are mostly sales, and those at shorter steps are mostly measurements.
    return (pattern.steps >= pattern.grid.clock.day) | summed


def _has_few_returns(pattern: RowPattern) -> Flags:
    """Return whether all values are whole and not 0, and only a few are negative."""
    values = pattern.values
    non_quantities = pattern.times.count((values == 0) | (values != np.rint(values)))
    return (non_quantities == 0) & (pattern.share(values < 0) <= _MAX_RETURN_SHARE)


def _lacks_zeros(pattern: RowPattern, summed: bool) -> Flags:
    """Return whether each suspect shows one of the signs that the module lists."""
    sizes = np.abs(pattern.values)
    mean_size = pattern.total(sizes) / pattern.times.counts
    smallest = np.minimum.reduceat(sizes, pattern.times.begins)
    largest = np.maximum.reduceat(sizes, pattern.times.begins)

    # A sum would be scaled up for each zero that was left out, so there a few matter too.
    often_missing = (
        _MAX_ROWS_PER_FADED_STEP * pattern.total(pattern.skipped) >= pattern.times.counts
    )
    may_fade = (often_missing | summed) & (smallest < _FADED_SHARE * mean_size)
    are_events = pattern.test_among(may_fade, _fades_into_silences)

    silent_share = pattern.silence_counts / pattern.interval_counts
    margin = _STANDARD_ERRORS * 0.5 / np.sqrt(pattern.interval_counts)
    mostly_silent = silent_share > np.minimum(0.5 + margin, _NEARLY_ALL_SILENT)
    many_missing = (pattern.missing_share >= _MANY_MISSING) | summed
    near_zero = smallest <= np.maximum(_NEAR_ZERO_SHARE * mean_size, 1)
    may_be_sales = _is_whole(largest / smallest) | _may_be_amounts(pattern, summed)
    sparse = mostly_silent | (many_missing & near_zero & may_be_sales)
    are_events |= pattern.test_among(
        sparse, lambda subset: _has_event_sizes(subset, mostly_silent[sparse], summed)
    )

    if summed:
        # Scaling a sum up for its lost rows is right only if they were lost one by one.
        missing_in_runs = pattern.missing_share > 2 * silent_share + _RUN_MARGIN
        are_events |= missing_in_runs & (pattern.silence_counts >= _MIN_RUNS_IN_A_SUM)
    return are_events & (pattern.silence_counts >= _MIN_SILENCES)


def _fades_into_silences(pattern: RowPattern) -> Flags:
    """Return whether the values beside the silences are far smaller than the rest."""
    sizes = np.abs(pattern.values)
    mean_size = pattern.total(sizes) / pattern.times.counts
    variance = pattern.total((sizes - pattern.for_rows(mean_size)) ** 2) / pattern.times.counts
    edge_size = pattern.times.mean(sizes + np.roll(sizes, -1), pattern.silences) / 2
    margin = _STANDARD_ERRORS * np.sqrt(variance) / np.sqrt(pattern.silence_counts)
    return (mean_size - edge_size > margin) & (edge_size < _FADED_SHARE * mean_size)


def _has_event_sizes(pattern: RowPattern, mostly_silent: Flags, summed: bool) -> Flags:
    """Return whether the values are counts from 1 up, or hardly depend on each other."""
    sizes = np.abs(pattern.values)
    # Counts may be multiplied by a price or a pack's size, which is then the smallest value.
    unit = np.minimum.reduceat(sizes, pattern.times.begins)
    multiples = sizes / pattern.for_rows(unit)
    whole = pattern.times.count(~_is_whole(multiples)) == 0
    single_share = pattern.times.count(multiples < 1.5) / pattern.times.counts
    relative_noise = pattern.noise(np.log(sizes))
    roughness = pattern.roughness

    are_counts = whole & (single_share >= _MIN_SINGLE_SHARE)
    are_counts &= (unit == 1) | (single_share <= _MAX_SINGLE_SHARE)
    are_counts &= mostly_silent | (roughness >= _MIN_ROUGHNESS_OF_COUNTS)

    are_isolated = mostly_silent & (roughness >= _MIN_ROUGHNESS_IF_MOSTLY_SILENT)
    are_isolated &= whole | (relative_noise >= _MIN_NOISE_IF_MOSTLY_SILENT)

    are_amounts = _may_be_amounts(pattern, summed) & (roughness >= _MIN_ROUGHNESS_OF_AMOUNTS)
    are_amounts &= relative_noise >= _MIN_NOISE_OF_AMOUNTS
    return are_counts | are_isolated | are_amounts
