"""Recognises events: counts or amounts that have no row where they are 0."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Flags
from .row_pattern import RowPattern

# Leaving out this share of zeros raises a forecast by more than a tenth.
_MANY_MISSING = 0.1


def looks_like_events(pattern: RowPattern, candidates: Flags, summed: bool) -> Flags:
    """Whether many steps have no row, no row is 0, and zeros would fit among the values."""
    lowest = pattern.lowest
    highest = np.maximum.reduceat(pattern.values, pattern.times.begins)
    total = pattern.total(pattern.values)
    slots = pattern.grid.nearest(pattern.times.lasts) - pattern.grid.nearest(pattern.times.firsts)
    steps_per_row = slots / pattern.strides / pattern.interval_counts
    candidates = candidates & (steps_per_row > 1)
    # Sales may have a few returns.
    whole_ends = _is_whole(lowest) & _is_whole(highest) & _is_whole(total)
    both_signs = (lowest < 0) & (highest > 0) & whole_ends
    suspects = pattern.among(candidates & both_signs, _has_few_returns)

    # Each sign of events needs one of these, which take no further pass over the rows.
    smallest = np.minimum(np.abs(lowest), np.abs(highest))
    may_be_counts = _is_whole((lowest + highest) / smallest)
    may_fade = (steps_per_row >= 1.3) & (2 * smallest < np.abs(total) / pattern.times.counts)
    possible = may_be_counts | may_fade | (steps_per_row >= 1.5) | _are_amounts(pattern, summed)
    suspects |= candidates & possible & ((lowest > 0) | (highest < 0))
    return pattern.among(suspects, lambda suspects: _lacks_zeros(suspects, summed))


def _is_whole(numbers: Series) -> Flags:
    return np.abs(numbers - np.rint(numbers)) <= 1e-3


def _are_amounts(pattern: RowPattern, summed: bool) -> Flags:
    """Amounts by the day are mostly sales, and those at shorter steps are mostly measurements."""
    return (pattern.steps >= pattern.grid.clock.day) | summed


def _has_few_returns(pattern: RowPattern) -> Flags:
    values = pattern.values
    no_quantities = pattern.times.count((values == 0) | (values != np.rint(values)))
    return (no_quantities == 0) & (pattern.share(values < 0) <= 0.1)


def _lacks_zeros(pattern: RowPattern, summed: bool) -> Flags:
    sizes = np.abs(pattern.values)
    mean_size = pattern.total(sizes) / pattern.times.counts
    silent_share = pattern.silence_counts / pattern.interval_counts
    # This is over a half by three and a half standard errors.
    mostly_silent = silent_share > np.minimum(0.5 + 1.75 / np.sqrt(pattern.interval_counts), 0.99)
    # A sum would be scaled up for each zero that was left out, so there a few matter too.
    many_missing = (pattern.missing_share >= _MANY_MISSING) | summed
    smallest = np.minimum.reduceat(sizes, pattern.times.begins)
    near_zero = smallest <= np.maximum(0.7 * mean_size, 1)
    often_missing = (3 * pattern.total(pattern.skipped) >= pattern.times.counts) | summed
    found = pattern.among(often_missing & (2 * smallest < mean_size), _fades_into_silences)
    may_be_counts = _is_whole(np.maximum.reduceat(sizes, pattern.times.begins) / smallest)
    may_be_sales = may_be_counts | _are_amounts(pattern, summed)
    sparse = mostly_silent | (many_missing & near_zero & may_be_sales)
    found |= pattern.among(
        sparse, lambda suspects: _has_event_sizes(suspects, mostly_silent[sparse], summed)
    )
    if summed:
        # A total is made up for lost rows, which needs them to be lost one by one.
        found |= (pattern.silence_counts >= 5) & (pattern.missing_share > 2 * silent_share + 0.05)
    return found & (pattern.silence_counts >= 3)


def _fades_into_silences(pattern: RowPattern) -> Flags:
    """Whether the values beside the silences are far smaller than the rest, as at dusk."""
    sizes = np.abs(pattern.values)
    mean_size = pattern.total(sizes) / pattern.times.counts
    spread = np.sqrt(
        pattern.total((sizes - pattern.for_rows(mean_size)) ** 2) / pattern.times.counts
    )
    edge_size = pattern.mean(sizes + np.roll(sizes, -1), pattern.silences) / 2
    no_accident = mean_size - edge_size > 3.5 * spread / np.sqrt(pattern.silence_counts)
    return no_accident & (edge_size < 0.5 * mean_size)


def _has_event_sizes(pattern: RowPattern, mostly_silent: Flags, summed: bool) -> Flags:
    """Whether the values are counts from 1 up, or amounts that hardly depend on each other."""
    sizes = np.abs(pattern.values)
    unit = np.minimum.reduceat(sizes, pattern.times.begins)
    multiples = sizes / pattern.for_rows(unit)
    whole = pattern.times.count(~_is_whole(multiples)) == 0
    single_share = pattern.times.count(multiples < 1.5) / pattern.times.counts
    counts = whole & (single_share >= 0.05) & ((unit == 1) | (single_share <= 0.9))
    amounts = _are_amounts(pattern, summed)
    relative_noise = pattern.noise(np.log(sizes))
    found = counts & (mostly_silent | (pattern.roughness >= 0.55))
    found |= mostly_silent & (whole | (relative_noise >= 0.08)) & (pattern.roughness >= 0.8)
    return found | (amounts & (relative_noise >= 0.35) & (pattern.roughness >= 0.9))
