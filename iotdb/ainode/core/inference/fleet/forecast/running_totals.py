"""Forecasts a running total that was reset as its last reading plus the use that is to come.

A running total is a reading such as a meter's, and its use is how much it rises in a step. A model
that reads such a total takes a reset for a swing, and forecasts the way back up. So:

1. `find_running_totals` recognises a total that rises often, hardly ever falls, and has at least
   once fallen by much. A total that never fell is a plain trend, which a model can read as it is.
2. `totals_as_use` gives the model the use instead of the readings.
3. `use_as_totals` adds up the model's forecast from the last reading, and starts again at any
   reset that `reset_cycles.py` foresees.

None of this applies with the argument `counter`, since the use itself is then forecast.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ...api import Series
from ...api.ragged import Counts, Flags, owners_of, spans, starts_of
from ..resample.rises import Rises, find_rises
from ..timegrid.times import split_by_size
from ..timegrid.wall_clock import WallClock
from .reset_cycles import StepTimes, find_restarts, rough_reset_is_due

# A total must rise in this many steps, and this many times as often as it falls.
_MIN_RISES = 9
_MIN_RISES_PER_FALL = 8
# A reset is a fall by more than this many mean rises. A smaller fall is noise on a trend.
_MIN_RESET_IN_RISES = 5
# A total's rises must add up to this many times all of its smaller falls.
_MIN_RISE_TO_NOISE_RATIO = 100
# A rise across a gap gives a step's use only if it spans at most this many times the usual steps.
_MAX_SPAN_FACTOR = 2
# The correlation between the errors of two steps' use. A forecast of a real load tends to stay too
# high or too low for hours.
_ERROR_CORRELATION = 0.5
# The examination needs many temporary arrays, so it takes only this many values at a time.
_MAX_VALUES_AT_ONCE = 200_000


@dataclass(frozen=True)
class RunningTotals:
    """The running totals in some windows. Each array is [targets, windows]."""

    last_readings: Series
    """The total's last reading, or NaN unless the target is a total whose use is forecast."""
    mean_use: Series
    """The mean use in one step."""
    unsettled: Flags
    """Whether the total ends in a fall or a jump, which may last or may be a passing fault."""
    reset_is_due: Flags
    """Whether it is reset at even intervals, and will be again during its forecast."""
    restarts: npt.NDArray[np.object_]
    """The `Restarts` of a total that is reset at fixed times, or else None."""

    @classmethod
    def none(cls, shape: tuple[int, ...]) -> RunningTotals:
        """Return the arrays for windows that have no running total."""
        return cls(
            last_readings=np.full(shape, np.nan),
            mean_use=np.full(shape, np.nan),
            unsettled=np.zeros(shape, bool),
            reset_is_due=np.zeros(shape, bool),
            restarts=np.empty(shape, object),
        )

    @property
    def is_total(self) -> Flags:
        """Whether each target is a total whose use is forecast."""
        return ~np.isnan(self.last_readings)


def find_running_totals(
    targets: Series, begins: Counts, ends: Counts, forecast_ends: Counts, step_times: StepTimes
) -> RunningTotals:
    """Find the windows in which a target is a running total that was reset.

    `begins` and `ends` are [targets, windows], and give the positions of each history, which must
    begin and end with a value. `forecast_ends` has the position at which each forecast ends. Each
    window is judged by its own history alone.
    """
    result = RunningTotals.none(begins.shape)
    for target, values in enumerate(targets):
        candidates = _rarely_falling(values, begins[target], ends[target])
        candidate_lengths = (ends[target] - begins[target])[candidates]
        for chunk in split_by_size(candidate_lengths, _MAX_VALUES_AT_ONCE):
            windows = candidates[chunk]
            lengths = candidate_lengths[chunk]
            totals = values[spans(begins[target, windows], lengths)]
            resets = _record_totals(totals, lengths, result, target, windows)

            # Only a total with two resets or more can show a cycle.
            offsets = starts_of(lengths)
            reset_offsets = resets.searchsorted(np.append(offsets, len(totals)))
            may_have_cycle = (np.diff(reset_offsets) >= 2) & result.is_total[target, windows]
            for index in np.flatnonzero(may_have_cycle).tolist():
                window = int(windows[index])
                begin = begins[target, window]
                window_resets = resets[reset_offsets[index] : reset_offsets[index + 1]]
                _record_coming_resets(
                    totals=values[begin : ends[target, window]],
                    resets=window_resets - offsets[index],
                    wall_times=step_times.wall_times(
                        window, np.arange(begin, forecast_ends[window])
                    ),
                    clock=step_times.clock,
                    result=result,
                    cell=(target, window),
                )
    return result


def totals_as_use(inputs: Series, points: Counts, is_total: Flags) -> Series:
    """Return a copy of a model's inputs in which each total is replaced by its use.

    The windows lie end to end, with `points` steps each. `is_total` is [targets, windows].
    """
    inputs = inputs.copy()
    # The inputs' further rows are covariates.
    for values, has_total in zip(inputs, is_total, strict=False):
        total_lengths = points[has_total]
        total_starts = starts_of(points)[has_total]
        for chunk in split_by_size(total_lengths, _MAX_VALUES_AT_ONCE):
            lengths = total_lengths[chunk]
            positions = spans(total_starts[chunk], lengths)
            use, _ = _use_per_step(values[positions], lengths)
            # The first step has no reading before it, and not every model takes a gap there.
            first_steps = starts_of(lengths)
            use[first_steps] = use[first_steps + 1]
            values[positions] = use
    return inputs


def use_as_totals(
    answer: Series, horizons: Counts, last_readings: Series, restarts: npt.NDArray[np.object_]
) -> Series:
    """Return a copy of a model's answer in which each forecast of use is added up to a total.

    The answer is [targets, 1 + levels, steps]. `last_readings` and `restarts` are [targets,
    windows], as in `RunningTotals`.
    """
    answer = answer.copy()
    ends = horizons.cumsum()
    for target, window in np.argwhere(~np.isnan(last_readings)).tolist():
        use = answer[target, :, ends[window] - horizons[window] : ends[window]]
        coming = restarts[target, window]
        reset_steps = horizons[window] - coming.steps_to_end if coming else []
        # The parts are views, so writing to them changes the answer.
        current_cycle, *later_cycles = np.split(use, reset_steps, axis=1)
        current_cycle[:] = last_readings[target, window] + _accumulate(current_cycle)
        for cycle in later_cycles:
            # The usual reading after a reset already holds the use of its step.
            cycle[:, 0] = 0
            cycle[:] = coming.reading + _accumulate(cycle)
    return answer


def was_reset(values: Series) -> bool:
    """Return whether one series is a running total that was reset."""
    if not len(_rarely_falling(values, np.array([0]), np.array([len(values)]))):
        return False
    return bool(_are_reset_totals(values, np.zeros(len(values), np.int64))[0])


def without_resets(totals: Series) -> Series:
    """Return one running total as it would have gone on without its resets and its faults.

    It counts from 0. A step whose rise is unknown rises by the mean use.
    """
    _, rises = _use_per_step(totals, np.array([len(totals)]))
    is_known = ~np.isnan(rises.amounts)
    steps_since_reading = np.arange(len(totals)) - rises.previous
    mean_use = rises.amounts[is_known].sum() / steps_since_reading[is_known].sum()
    continued = np.where(is_known, rises.amounts, mean_use * steps_since_reading).cumsum()
    is_reading = steps_since_reading > 0
    # This adds the first reading, which has none before it.
    is_reading[rises.previous[is_reading]] = True
    return np.where(is_reading, continued, np.nan)


def _record_totals(
    totals: Series, lengths: Counts, result: RunningTotals, target: int, windows: Counts
) -> Counts:
    """Fill in the result for some windows that lie end to end, and return their resets."""
    use, rises = _use_per_step(totals, lengths)
    window_of_step = owners_of(lengths)
    is_total = _are_reset_totals(totals, window_of_step)
    use_sums = np.bincount(window_of_step, np.nan_to_num(use))
    mean_use = use_sums / np.bincount(window_of_step, ~np.isnan(use))

    last_steps = lengths.cumsum() - 1
    last_readings = totals[last_steps]
    last_changes = last_readings - totals[rises.previous[last_steps]]
    has_jumped = np.abs(last_changes) > _MIN_RESET_IN_RISES * mean_use
    # A single 0 is just what a reset gives, but a second one suggests a fault.
    ends_oddly = np.where(last_readings == 0, last_changes == 0, has_jumped)

    result.last_readings[target, windows] = np.where(is_total, last_readings, np.nan)
    result.mean_use[target, windows] = mean_use
    result.unsettled[target, windows] = is_total & ends_oddly & np.isnan(rises.amounts[last_steps])
    return rises.resets


def _record_coming_resets(
    totals: Series,
    resets: Counts,
    wall_times: Counts,
    clock: WallClock,
    result: RunningTotals,
    cell: tuple[int, int],
) -> None:
    """Fill in what is known of one total's next resets. `cell` is its target and its window."""
    if restarts := find_restarts(totals, resets, wall_times, clock):
        result.restarts[cell] = restarts
        result.reset_is_due[cell] = len(restarts.steps_to_end) > 0
    elif rough_reset_is_due(resets, len(totals), len(wall_times) - len(totals)):
        # A model can learn so many cycles by itself, so it is given the readings after all.
        result.reset_is_due[cell] = True
        result.last_readings[cell] = np.nan
        result.unsettled[cell] = False


def _accumulate(use: Series) -> Series:
    """Return the running sums of [1 + levels, steps]: a point forecast, and then its quantiles."""
    use = use.clip(0)
    # The errors of many steps partly cancel, so a quantile's distance from the point forecast
    # grows more slowly than the sum of its steps' distances.
    distances = use - use[0]
    summed_distances = distances.cumsum(axis=1)
    variance_if_independent = np.square(distances).cumsum(axis=1)
    variances = (
        _ERROR_CORRELATION * summed_distances**2
        + (1 - _ERROR_CORRELATION) * variance_if_independent
    )
    sums = use[0].cumsum() + np.sign(summed_distances) * np.sqrt(variances)
    # A total never falls, so no quantile of it may either.
    return np.maximum.accumulate(sums, axis=1)


def _rarely_falling(values: Series, begins: Counts, ends: Counts) -> Counts:
    """Return the indices of the ranges that fall at least once, but rarely.

    Every series of every forecast passes through here, so this rules out most of them with just
    two passes over their values.
    """
    falls_rarely = _MIN_RISES_PER_FALL * _count_falls(values, begins, ends) < ends - begins
    candidates = np.flatnonzero(falls_rarely)
    if not len(candidates):
        return candidates
    # Only for these is it worth counting again without the gaps, which may hide a fall.
    known = np.flatnonzero(~np.isnan(values))
    known_begins = known.searchsorted(begins[candidates])
    known_ends = known.searchsorted(ends[candidates])
    falls = _count_falls(values[known], known_begins, known_ends)
    return candidates[(falls > 0) & (_MIN_RISES_PER_FALL * falls < known_ends - known_begins)]


def _count_falls(values: Series, begins: Counts, ends: Counts) -> Counts:
    """Return how often the values fall within each range. Ranges may overlap, or be empty."""
    falls = np.append(values[1:] < values[:-1], False).view(np.uint8)
    # `reduceat` sums from each edge to the next, so every other sum lies between two ranges.
    edges = np.column_stack([begins, ends - 1]).ravel().clip(0, len(falls) - 1)
    counts = np.add.reduceat(falls, edges, dtype=np.int32)[::2]
    return np.where(ends - begins > 1, counts, 0).astype(np.int64)


def _use_per_step(totals: Series, lengths: Counts) -> tuple[Series, Rises]:
    """Return the use in each step of totals that lie end to end, and the rises behind it."""
    window_of_step = owners_of(lengths)
    steps = spans(0, lengths)
    rises = find_rises(totals, window_of_step, steps.astype(float))
    is_known = ~np.isnan(rises.amounts)
    steps_spanned = np.where(is_known, steps - steps[rises.previous], 0)
    usual_span = np.bincount(window_of_step, steps_spanned) / np.bincount(window_of_step, is_known)
    # The mean over a long gap says little about the step at its end.
    is_short = steps_spanned <= _MAX_SPAN_FACTOR * usual_span[window_of_step]
    use = np.where(is_short, rises.amounts / steps_spanned, np.nan)
    # A reset may have wiped out a part of its step's use.
    use[rises.resets] = np.nan
    return use, rises


def _are_reset_totals(values: Series, window_of_step: Counts) -> Flags:
    """Return whether each window rises often, has fallen by much, and otherwise hardly falls."""
    window_count = window_of_step[-1] + 1
    is_known = ~np.isnan(values)
    values = values[is_known]
    window_of_step = window_of_step[is_known]
    # A window's first value has no change.
    changes = np.where(np.diff(window_of_step, prepend=-1), 0, np.diff(values, prepend=0))

    def sum_by_window(terms: Series | Flags) -> Series:
        return np.bincount(window_of_step, terms, window_count).astype(float)

    rise_counts = sum_by_window(changes > 0)
    fall_counts = sum_by_window(changes < 0)
    # After a dropout, the way back up is as large as the fall. It must not count towards the mean
    # rise, or the fall would look small.
    largest_fall = np.zeros(window_count)
    np.maximum.at(largest_fall, window_of_step, -changes)
    is_ordinary_rise = (changes > 0) & (changes < largest_fall[window_of_step] / 2)
    ordinary_counts = sum_by_window(is_ordinary_rise)
    mean_rise = sum_by_window(np.where(is_ordinary_rise, changes, 0)) / ordinary_counts
    is_reset = -changes > _MIN_RESET_IN_RISES * mean_rise[window_of_step]
    noise = sum_by_window(np.where((changes < 0) & ~is_reset, -changes, 0))

    has_reset = sum_by_window(is_reset) > 0
    has_little_noise = _MIN_RISE_TO_NOISE_RATIO * noise <= mean_rise * rise_counts
    rises_often = rise_counts >= np.maximum(_MIN_RISES, _MIN_RISES_PER_FALL * fall_counts)
    most_rises_are_ordinary = 2 * ordinary_counts > rise_counts
    has_valid_readings = sum_by_window((values < 0) | np.isinf(values)) == 0
    return has_reset & has_little_noise & rises_often & most_rises_are_ordinary & has_valid_readings
