"""Learns from each series' own past how large a measure may get before it is odd.

Time is cut into blocks that are counted from 1970, so they stay put as the data's ends move.
A measure's peak is its highest value in a block. Every few blocks, the limits and the usual values
are renewed from the blocks before. A limit lies beyond both the noise of the earlier peaks and the
largest of them.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....api import Series
from ....api.ragged import Counts, Flags
from .events import THRESHOLDS
from .running import at_rank, lower_median, sort_known

BLOCK_STEPS = 8
_MEMORY_BLOCKS = 2048
_MEDIAN_MEMORY_BLOCKS = 512
# The blocks between two renewals grow with the history, within these bounds.
_SHORTEST_STRIDE = 2
_LONGEST_STRIDE = 16
_LONGEST_MEDIAN_STRIDE = 64
_STRIDES_IN_THE_HISTORY = 4
_RENEWALS_BETWEEN_PAUSES = 32
# A measure has no limit until its history spans this many blocks, and this many times its width.
_MIN_BLOCKS = 4
_MIN_WIDTHS = 2
# Earlier events raise a limit to `_BEYOND_RECORD` times the highest peak, but at most to
# `_BEYOND_USUAL` times the peak of this rank from the top. So a rare event, however large, hides no
# later one.
_USUAL_RANK = 4
_BEYOND_RECORD = 1.2
_BEYOND_USUAL = 2.0
# A lone error needs wider margins, since noise with heavy tails often doubles its record.
_LONE_BEYOND_RECORD = 2.3
_LONE_BEYOND_USUAL = 3.3
# A limit also lies beyond the noise, which is extrapolated from two quantiles of the peaks: the
# body and the tail. The highest few peaks never count as noise.
_BODY_SHARE = 0.5
_TAIL_SHARE = 0.9
_IGNORED_PEAKS = 2
# A lone error gets all of `Measure.reach` if its tail is this many times its body. For Gaussian
# noise that ratio is 1.4, so a share of the reach is enough, once the history is long enough to
# show that the tail is light.
_HEAVY_TAIL = 2.0
_MIN_SHARE_OF_REACH = 0.5
_MAX_SHARE_OF_REACH = 1.2
_BLOCKS_FOR_A_TAIL = 150
# A short history has shown fewer extremes, so a limit is multiplied by 1 + this / the widths seen.
_FEW_WIDTHS = 6.0
# A series younger than this has not shown its daily range, so its limits are raised further.
_YOUNG_DAYS = 2
_MAX_YOUNG_STEPS = 4096
_YOUNG_FACTOR = 1.7
# A fault that has lasted for this long begins to count as usual.
_LONGEST_FAULT_BLOCKS = 128
# A signal below this share of its floor is not odd at any sensitivity, whatever its limit is.
_HARMLESS_SHARE = 0.99 * min(THRESHOLDS.values())


@dataclass(frozen=True)
class Measure:
    """One way in which a series can be odd."""

    kind: str
    signal: Series
    """The measured value, as [series, steps]. Larger is odder."""
    floor: Series | float
    """The least that its limit may be."""
    width: int
    """How many values each step of the signal rests on."""
    reach: float
    """The margin over the noise. That part of the limit is tail + reach * (tail - body)."""
    is_lone_error: bool = False
    """Whether the signal is the size of one value's error, which may have a heavy tail."""


class _Period(NamedTuple):
    """The blocks between two renewals in a stack, which may be those of different series."""

    start: int
    stop: int
    renews: Flags
    """Whether each series is renewed at the start. The others keep what they have."""


class Calibrator:
    """Finds limits and usual values for the series of a stack.

    `first_slot` is the number of the timeline's first step, counted from 1970. `begins` has each
    series' first step on the timeline, or one step for them all.
    """

    def __init__(self, first_slot: int, steps: int, steps_in_a_day: int, begins: Counts) -> None:
        self._young_blocks = min(_YOUNG_DAYS * steps_in_a_day, _MAX_YOUNG_STEPS) // BLOCK_STEPS
        self._blocks_since_1970 = first_slot // BLOCK_STEPS
        # The offset is how far into its block the first step lies.
        self._offset = first_slot % BLOCK_STEPS
        self._steps = steps
        self._blocks = math.ceil((self._offset + steps) / BLOCK_STEPS)
        self._first_blocks = (self._offset + begins) // BLOCK_STEPS
        self._limit_periods = self._periods(_LONGEST_STRIDE)
        self._median_periods = self._periods(_LONGEST_MEDIAN_STRIDE)

    def periods_within(self, span: slice) -> list[slice]:
        """Return one series' steps from each renewal to the next, counted from its first step."""
        blocks = self._renewals((self._offset + span.start) // BLOCK_STEPS, _LONGEST_STRIDE)
        starts = [block * BLOCK_STEPS - self._offset - span.start for block in blocks]
        steps = span.stop - span.start
        edges = [start for start in starts if start < steps] + [steps]
        return [slice(start, stop) for start, stop in pairwise(edges)]

    def usual(self, values: Series) -> Series:
        """Return, for each step, the median of the means of earlier blocks."""
        known = ~np.isnan(values)
        sums = self._by_block(np.add, np.where(known, values, 0), padding=0)
        means = sums / np.bitwise_count(self._flags_by_block(known))
        medians = np.full_like(means, np.nan)
        current = np.full(means.shape[:-1], np.nan)
        for start, stop, renews in self._median_periods:
            rows = slice(None) if renews.all() else renews
            memory = slice(max(0, start - _MEDIAN_MEMORY_BLOCKS), start)
            current[..., rows] = lower_median(means[..., rows, memory])
            medians[..., start:stop] = current[..., None]
        return self._by_step(medians)

    def scores(
        self, measures: Sequence[Measure], exact_from: int = 0
    ) -> Generator[None, None, Iterator[Series]]:
        """Return each measure's signal as a multiple of its limit, or NaN where it has none yet.

        Before the step `exact_from`, a score that is too low to be odd may be given as 0 or NaN.
        That spares most of the limits, which take a sort each.
        """
        peaks = np.array([self._by_block(np.fmax, measure.signal) for measure in measures])
        above_floor = np.array([self._exceeds(measure, 1.0) for measure in measures])
        needs_limit = np.ones(peaks.shape, bool)
        earlier_blocks = (self._offset + exact_from) // BLOCK_STEPS
        if earlier_blocks:
            near_floor = np.array([self._exceeds(measure, _HARMLESS_SHARE) for measure in measures])
            needs_limit[..., :earlier_blocks] = near_floor[..., :earlier_blocks]
        limits = yield from self._limits(measures, peaks, above_floor, needs_limit)
        return map(self._score, measures, limits)

    def _score(self, measure: Measure, block_limits: Series) -> Series:
        # Early blocks often have no limit at all, and need no work.
        skipped_blocks = int(np.isnan(block_limits).all(axis=0).argmin())
        first = max(0, skipped_blocks * BLOCK_STEPS - self._offset)
        scores = self._by_step(block_limits)
        limits = scores[:, first:]
        np.maximum(limits, np.broadcast_to(measure.floor, scores.shape)[:, first:], out=limits)
        np.divide(measure.signal[:, first:], limits, out=limits)
        return scores

    def _limits(
        self, measures: Sequence[Measure], peaks: Series, above_floor: Flags, needs_limit: Flags
    ) -> Generator[None, None, Series]:
        """Return the limit of each block. All the arrays are [measures, series, blocks]."""
        widths = np.array([max(measure.width, BLOCK_STEPS) for measure in measures])
        reaches = np.array([measure.reach for measure in measures])
        is_lone = np.array([measure.is_lone_error for measure in measures])
        # A peak is remembered only after its measure's width has passed. Otherwise a slow fault
        # would raise its own limit.
        delays = [measure.width // BLOCK_STEPS for measure in measures]
        # A series' first block may be incomplete, so it is not remembered.
        peaks = np.where(np.arange(self._blocks) > self._first_blocks[:, None], peaks, np.nan)
        first_blocks = np.broadcast_to(self._first_blocks, peaks.shape[1])

        remembered = np.full((*peaks.shape[:2], self._blocks + max(delays)), np.nan, np.float32)
        is_odd = np.zeros(peaks.shape, bool)
        limits = np.full_like(peaks, np.nan)
        current = np.full(peaks.shape[:2], np.nan)
        is_long_fault = np.zeros(peaks.shape[:2], bool)
        for count, (start, stop, renews) in enumerate(self._limit_periods, 1):
            np.copyto(current, np.nan, where=renews)
            is_due = renews & needs_limit[..., start : start + _LONGEST_STRIDE].any(axis=2)
            measure, series = is_due.nonzero()
            if len(series):
                past = remembered[measure, series, max(0, start - _MEMORY_BLOCKS) : start]
                renewed = _limit(past, widths[measure], reaches[measure], is_lone[measure])
                renewed[start - first_blocks[series] < self._young_blocks] *= _YOUNG_FACTOR
                current[is_due] = renewed
                if start >= _LONGEST_FAULT_BLOCKS:
                    lately = slice(max(0, start - 2 * _LONGEST_FAULT_BLOCKS), start)
                    odd_blocks = is_odd[measure, series, lately].sum(axis=1, dtype=np.int16)
                    is_long_fault[is_due] = odd_blocks >= _LONGEST_FAULT_BLOCKS
            limits[..., start:stop] = current[..., None]

            new_peaks = peaks[..., start:stop]
            above_limit = new_peaks > current[..., None]
            is_odd[..., start:stop] = above_limit & above_floor[..., start:stop]
            # An event counts once, by its first block, so a long one does not pass for many.
            continues = is_odd[..., start:stop] & is_odd[..., start - 1 : stop - 1]
            counted = np.where(continues & ~is_long_fault[..., None], np.nan, new_peaks)
            for row, delay in enumerate(delays):
                remembered[row, :, start + delay : stop + delay] = counted[row]
            if count % _RENEWALS_BETWEEN_PAUSES == 0:
                yield None
        return limits

    def _exceeds(self, measure: Measure, share: float) -> Flags:
        """Return whether the signal exceeds this share of its floor anywhere in each block."""
        floor = measure.floor if share == 1 else share * measure.floor
        return self._flags_by_block(measure.signal > floor) > 0

    def _flags_by_block(self, flags: Flags) -> NDArray[np.uint64]:
        """Read the eight flags of each block as one integer, with a bit for each that is set."""
        return self._whole_blocks(flags, padding=False).view(np.uint64)

    def _by_block(self, function: np.ufunc, values: Series, padding: float = np.nan) -> Series:
        """Reduce the steps of each block to one value, by combining neighbours in pairs."""
        reduced = self._whole_blocks(values, padding).ravel()
        for _ in range(int(math.log2(BLOCK_STEPS))):
            reduced = function(reduced[::2], reduced[1::2])
        return reduced.reshape(*values.shape[:-1], self._blocks)

    def _whole_blocks(self, values: NDArray[Any], padding: float) -> NDArray[Any]:
        padded = np.empty((*values.shape[:-1], self._blocks * BLOCK_STEPS), values.dtype)
        stop = self._offset + self._steps
        padded[..., : self._offset] = padding
        padded[..., self._offset : stop] = values
        padded[..., stop:] = padding
        return padded

    def _by_step(self, blocks: Series) -> Series:
        return blocks.repeat(BLOCK_STEPS, axis=-1)[..., self._offset : self._offset + self._steps]

    def _periods(self, longest_stride: int) -> list[_Period]:
        """Merge the renewals of all the series."""
        renews = np.zeros((self._blocks, len(self._first_blocks)), bool)
        for first_block in set(self._first_blocks.tolist()):
            blocks = self._renewals(first_block, longest_stride)
            renews[blocks] |= self._first_blocks == first_block
        edges = [*np.flatnonzero(renews.any(axis=1)).tolist(), self._blocks]
        return [_Period(start, stop, renews[start]) for start, stop in pairwise(edges)]

    def _renewals(self, first_block: int, longest_stride: int) -> list[int]:
        """Return the blocks at which a series is renewed. Each stride is a power of two."""
        renewals = []
        block = first_block + 1
        while block < self._blocks:
            renewals.append(block)
            # The age is rounded down to a power of two.
            age = 2 ** ((block - first_block).bit_length() - 1)
            stride = min(max(age // _STRIDES_IN_THE_HISTORY, _SHORTEST_STRIDE), longest_stride)
            block += stride - (self._blocks_since_1970 + block) % stride
        return renewals


def _limit(peaks: NDArray[Any], widths: Counts, reaches: Series, is_lone: Flags) -> Series:
    """Return the limit that each row of earlier peaks gives."""
    ordered, counts = sort_known(peaks)
    highest_noise_rank = counts - 1 - _IGNORED_PEAKS
    body_rank = np.minimum(_BODY_SHARE * counts, highest_noise_rank)
    tail_rank = np.minimum(_TAIL_SHARE * counts, highest_noise_rank)
    ranks = np.array([body_rank, tail_rank, counts - _USUAL_RANK, counts - 1], int)
    body, tail, usual, record = at_rank(ordered, ranks)

    heaviness = (tail / body / _HEAVY_TAIL) ** 2
    min_share = np.maximum(_MIN_SHARE_OF_REACH, 1 - counts / _BLOCKS_FOR_A_TAIL)
    lone_share = np.minimum(np.fmax(heaviness, min_share), _MAX_SHARE_OF_REACH)
    beyond_noise = tail + np.where(is_lone, lone_share, 1) * reaches * (tail - body)

    beyond_record = np.where(is_lone, _LONE_BEYOND_RECORD * record, _BEYOND_RECORD * record)
    beyond_usual = np.where(is_lone, _LONE_BEYOND_USUAL * usual, _BEYOND_USUAL * usual)
    beyond_events = np.minimum(beyond_record, beyond_usual)

    widths_seen = counts * BLOCK_STEPS / widths
    limit = np.maximum(beyond_noise, beyond_events) * (1 + _FEW_WIDTHS / widths_seen)
    return np.where((counts < _MIN_BLOCKS) | (widths_seen < _MIN_WIDTHS), np.nan, limit)
