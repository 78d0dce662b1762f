"""Scores each step of one series against that series' own past, and groups high scores as events.

Nothing here reads a later step. A score of 1 is where an alarm begins at medium sensitivity.
"""

from __future__ import annotations

import heapq
from collections.abc import Generator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ....api import Series
from ....api.ragged import Counts, Flags
from ....api.request import FLOAT32_MAX

THRESHOLDS = {"low": 1.5, "medium": 1.0, "high": 0.8}
QUIET_STEPS = 32
"""An event has ended after this many steps with low scores."""

# Over how many values each measure is taken.
_ERRORS, _LEVELS, _PATTERNS = (1, 4, 16, 64), (1, 4, 16), (16, 64, 256)
_WIDTHS = np.array([*_ERRORS, *_LEVELS, *_LEVELS, *_PATTERNS])
_SUDDEN = _WIDTHS <= 16
_PATTERN_PARTS = 8
# A measure must pass its record among the last so many values by this factor. The short memory
# lets a series recover from an old, larger event.
_MEMORIES = (4096, 1.05), (1024, 2.0)
# And it must pass what noise would reach, by more while it has few independent values.
_DEVIATIONS, _FEW_VALUES, _LEAST_VALUES = 5.0, 24, 32
# Less of the series' range than this is rounding.
_SMALLEST_SHARE = 0.01
# An error this many times the usual largest is an anomaly, even if it has happened before.
_REPEATED, _UNUSUAL_SHARE = 3.0, 0.01
_SHORTEST_FLAT, _SHORTEST_SILENCE = 16, 6
# So many earlier events do not make the next one usual.
_FORGIVEN = 2


def surprise(actual: Series, expected: Series, windows: Counts) -> Generator[None, Any, Series]:
    """[2, steps]: of what is sudden, and of what builds up slowly. Yields where it can pause.

    What counts as usual is renewed at the start of each of the `windows`.
    """
    known = np.flatnonzero(~np.isnan(actual))
    scores = np.zeros((2, len(actual)))
    if not len(known):
        return scores
    values = actual[known].clip(-FLOAT32_MAX, FLOAT32_MAX)
    errors = np.abs(values - expected[known])
    levels = [_means(values, width) for width in _LEVELS]
    measures = [
        *(_means(errors, width) for width in _ERRORS),
        *levels,
        *(-level for level in levels),
    ]
    for width in _PATTERNS:
        measures.append((yield from _novelty(values, width)))
    now = np.array(measures)
    past, edges = _Past(now, values), np.unique([*known.searchsorted(windows), len(known)])
    for start, stop in pairwise(edges[edges >= _LEAST_VALUES].tolist()):
        ratios = np.zeros((len(now), stop - start))
        for memory, factor in _MEMORIES:
            usual, limits = past.limits(slice(max(0, start - memory), start), factor)
            ratios = np.fmax(ratios, (now[:, start:stop] - usual[:, None]) / limits[:, None])
        recent = slice(max(0, start - _MEMORIES[-1][0]), start)
        ratios[0] = np.fmax(
            ratios[0], errors[start:stop] / _gross_error(errors[recent], values[recent])
        )
        scores[:, known[start:stop]] = ratios[_SUDDEN].max(axis=0), ratios[~_SUDDEN].max(axis=0)
        yield None
    flat = _long_runs(np.append(False, values[1:] == values[:-1]), _SHORTEST_FLAT)
    # A series that has never moved has not stopped moving.
    has_moved = np.cumsum(values != values[0]) > _FORGIVEN
    scores[0, known] = np.maximum(scores[0, known], flat * has_moved)
    return scores


def silence(actual: Series) -> Series:
    missing = np.isnan(actual)
    return _long_runs(missing & ~np.minimum.accumulate(missing), _SHORTEST_SILENCE)


def event_starts(sudden: Flags, slow: Flags, silent: Flags) -> Counts:
    """For each step that is any of these, the step at which its event began, and otherwise -1.

    A slow measure stays high long after an event, so it does not hold back the next sudden one.
    """
    starts = np.full(len(sudden), -1)
    began = last_sudden = last_odd = -2 * QUIET_STEPS
    for step in np.flatnonzero(sudden | slow | silent).tolist():
        if silent[step] and not (step and silent[step - 1]):
            began = step
        elif not silent[step]:
            latest = max(last_sudden, began) if sudden[step] else last_odd
            began = step if step - latest > QUIET_STEPS else began
            last_odd, last_sudden = step, step if sudden[step] else last_sudden
        starts[step] = began
    return starts


class _Past:
    """Each measure, so delayed that no value is compared with one that it overlaps."""

    def __init__(self, measures: Series, values: Series) -> None:
        self._values, self._delayed = values, np.full_like(measures, np.nan)
        for row, width in enumerate(_WIDTHS):
            self._delayed[row, width - 1 :] = measures[row, : max(0, len(values) - width + 1)]
        self._present, self._filled = ~np.isnan(self._delayed), np.nan_to_num(self._delayed)

    def limits(self, seen: slice, factor: float) -> tuple[Series, Series]:
        """Each measure's mean, and how far above that an alarm begins."""
        present, filled, values = self._present[:, seen], self._filled[:, seen], self._values[seen]
        counts = np.count_nonzero(present, axis=1)
        usual = filled.sum(axis=1) / counts
        apart = (filled - usual[:, None]) * present
        deviation = np.sqrt(np.einsum("ij,ij->i", apart, apart) / counts)
        noise = _DEVIATIONS * deviation * (1 + _FEW_VALUES * _WIDTHS / counts)
        record = np.fmax.reduce(self._delayed[:, seen], axis=1) - usual
        limits = np.maximum(factor * record, noise).clip(_rounding(values.min(), values.max()))
        return usual, np.where(counts < _LEAST_VALUES, np.nan, limits)


def _gross_error(errors: Series, values: Series) -> float:
    """The limit that a few earlier events, however large, do not raise."""
    if len(errors := errors[~np.isnan(errors)]) < _LEAST_VALUES:
        return np.nan
    place, ordered = -1 - max(_FORGIVEN, int(_UNUSUAL_SHARE * len(errors))), np.sort(values)
    low, high = ordered[_FORGIVEN], ordered[-1 - _FORGIVEN]
    least = _rounding(low, high) if low < high else _rounding(ordered[0], ordered[-1])
    return max(_REPEATED * np.partition(errors, place)[place], least)


def _rounding(low: float, high: float) -> float:
    """A change that is too small to matter, or for a model to resolve, in values of this range."""
    return max(_SMALLEST_SHARE * (high - low), 1e-6 * max(-low, high), 1e-30)


def _means(values: Series, width: int) -> Series:
    """Of each value and those before it. Not by a running sum, which one huge value would ruin."""
    padded = np.append(np.full(width - 1, np.nan), values)
    return sliding_window_view(padded, width).mean(axis=1)


def _novelty(values: Series, width: int) -> Generator[None, Any, Series]:
    """How far the shape of the last values lies from the nearest earlier one."""
    novelty, part, memory = np.full(len(values), np.nan), width // _PATTERN_PARTS, _MEMORIES[0][0]
    padded = np.append(np.full(width - part, np.nan), _means(values, part))
    shapes = np.ascontiguousarray(sliding_window_view(padded, width - part + 1)[:, ::part])
    for start in range(2 * width, len(values), 128):
        first, stop = max(width - 1, start - memory), min(len(values), start + 128)
        # From a level nearby, so that the squares lose nothing.
        own, earlier = shapes[start:stop] - values[start], shapes[first:stop] - values[start]
        squares = np.square(earlier).sum(axis=1) - 2 * own @ earlier.T
        overlaps = squares[:, (near := start - width + 1) - first :]
        overlaps[np.arange(near, stop) > np.arange(start, stop)[:, None] - width] = np.inf
        nearest = earlier[squares.argmin(axis=1)]
        novelty[start:stop] = np.sqrt(np.square(own - nearest).mean(axis=1))
        yield None
    return novelty


def _long_runs(flags: Flags, shortest: int) -> Series:
    """How long each run has lasted, against twice the longest before it but for a few."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    scores, longest = np.zeros(len(flags)), [0] * (1 + _FORGIVEN)
    for start, stop in edges[2 * (edges[:, 1] - edges[:, 0]) >= shortest].tolist():
        scores[start:stop] = np.arange(1, stop - start + 1) / max(shortest, 2 * longest[0])
        heapq.heappushpop(longest, stop - start)
    return scores
