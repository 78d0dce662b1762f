"""Decides which steps of each series a model reads and forecasts, and fails those that it cannot.

A window's input begins at the first value within the context length. Its target's last value may
lie some steps before the start of the forecast. A model that takes gaps then reads those steps as
a gap. Any other model forecasts them too, and they are dropped from its answer:

    |<------- points ------->|<------- horizon ------->|
    begin                    last value     start
                                            |<-length->|

This module only computes positions. `inputs.py` gathers the values.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ...api import ModelFacts, Series
from ...api.ragged import Counts, Flags, spans
from ...api.request import FLOAT32_MAX
from ..quality.missing import known_between
from ..quality.status import StatusReport
from ..request.options import ForecastOptions, format_argument
from ..resample.resampled import Resampled
from ..resample.window_table import WindowTable
from .reset_cycles import StepTimes
from .running_totals import RunningTotals, find_running_totals
from .window_failures import WindowFailures

_MIN_VALUES = 2


@dataclass(frozen=True)
class Windows:
    """Where some inputs for a model lie in resampled series.

    The last axis of each array has one item for each window. All have equally many targets.
    """

    members: Counts
    """The index of each window's series among the resampled ones."""
    numbers: Counts
    """The number of each window in the frame, counted series after series."""
    targets: Counts
    """The columns that each window forecasts, as [targets in a window, windows]."""
    begins: Counts
    """The position of each window's first step."""
    points: Counts
    """How many steps the model reads."""
    horizons: Counts
    """How many steps it forecasts from the end of its input, which may lie before the start."""
    lengths: Counts
    """How many of those steps are asked for. They are the last."""
    first_rows: Counts
    """The row of the result that gets the first step which is asked for."""
    start_times: Counts
    """The time of that step."""
    local_steps: Counts
    """The step in ticks, if the model must see the window by the wall clock, or else 0."""
    last_readings: Series
    """Shaped like `targets`: the last reading of a running total, or NaN for any other target."""
    restarts: npt.NDArray[np.object_]
    """Shaped like `targets`: the `Restarts` of a total that is reset at fixed times, or None."""

    @property
    def asked_steps(self) -> Counts | slice:
        """Where the steps that are asked for lie among all the steps that are forecast."""
        if (self.horizons == self.lengths).all():
            return slice(None)
        return spans(np.cumsum(self.horizons) - self.lengths, self.lengths)

    def select(self, indices: Counts) -> Windows:
        """Return the windows at these indices."""
        return Windows(*(array[..., indices] for array in vars(self).values()))


def takes_gaps(facts: ModelFacts) -> bool:
    """Return whether a fleet gives this model its gaps as NaN, instead of interpolating them."""
    # An unknown model has `accepts_gaps` by default, but may fail on them. Such a model is told
    # apart by its lack of `fills_horizon`.
    return facts.accepts_gaps and facts.fills_horizon and not facts._fills_gaps


class WindowCutter:
    """Cuts resampled series into windows for one model."""

    def __init__(
        self, options: ForecastOptions, facts: ModelFacts, max_horizon: int, report: StatusReport
    ) -> None:
        self._options = options
        self._facts = facts
        self._max_horizon = max_horizon
        self._report = report
        self._failures = WindowFailures(report, options.extent)
        self._takes_gaps = takes_gaps(facts)

    def cut(self, resampled: Resampled, members: Counts, table: WindowTable) -> Iterator[Windows]:
        """Yield the members' windows, in groups that can share a call of the model.

        A target that has failed is left out, and the other targets of its series go on.
        """
        options = self._options
        numbers = table.numbers(resampled.ids[members])
        first_rows = table.first_rows[numbers]
        # A series' windows follow each other, both on its grid and in the table.
        starts = (resampled.starts[members, None] + first_rows - first_rows[:, :1]).ravel()

        # From here on, the last axis of each array has one item for each window.
        members = members.repeat(options.extent.windows)
        series = resampled.ids[members]
        numbers = numbers.ravel()
        first_rows = first_rows.ravel()
        lengths = table.lengths[numbers]
        start_times = table.times[first_rows]
        contexts = np.array([starts - options.extent.context, starts])
        contexts = contexts.clip(resampled.begins[members], resampled.ends[members])
        begins, ends, value_counts = self._trim_gaps(resampled, contexts)
        self._fail_too_few_values(numbers, value_counts)
        self._fail_huge_values(resampled, numbers, contexts)
        step_times = StepTimes(starts, start_times, table.steps[series], table.clock)
        totals = self._find_running_totals(
            resampled, numbers, begins, ends, starts + lengths, step_times
        )

        is_live = ~self._report.failed[:, series]
        for indices, targets in _group_windows(is_live, self._is_joint(table, numbers)):
            # The targets of one window share a range, which covers the values of all of them.
            begin = begins[targets, indices].min(axis=0)
            values_end = ends[targets, indices].max(axis=0)
            # A total that stopped before another target is assumed to have gone on as usual.
            unread_use = totals.mean_use[targets, indices] * (values_end - ends[targets, indices])
            input_end = values_end
            if self._takes_gaps:
                # Even such a model must forecast a final gap if the series is interpolated, since
                # no later value exists to draw a line to, or if its use adds to a total.
                has_total = totals.is_total[targets, indices].any(axis=0)
                forecasts_gap = resampled.upsampled[members[indices]] | has_total
                input_end = np.where(forecasts_gap, values_end, starts[indices])
            points = input_end - begin
            local_steps = table.local_steps[targets, numbers[indices]].max(axis=0)
            # Less than a day shows a model no daily pattern, so the wall clock does not matter.
            local_steps[points * local_steps < table.clock.day] = 0
            windows = Windows(
                members=members[indices],
                numbers=numbers[indices],
                targets=targets,
                begins=begin,
                points=points,
                horizons=starts[indices] - input_end + lengths[indices],
                lengths=lengths[indices],
                first_rows=first_rows[indices],
                start_times=start_times[indices],
                local_steps=local_steps,
                last_readings=totals.last_readings[targets, indices] + unread_use,
                restarts=totals.restarts[targets, indices],
            )
            self._fail_outside_model_limits(windows)
            yield windows

    def _trim_gaps(self, resampled: Resampled, contexts: Counts) -> Counts:
        """Narrow each context to the values of each target.

        Returns the begins, the ends and the counts of values, each as [targets, windows].
        """
        targets = resampled.values[: self._options.columns.targets]
        by_target = [known_between(target[None], *contexts) for target in targets]
        return np.array(by_target).transpose(1, 0, 2)

    def _find_running_totals(
        self,
        resampled: Resampled,
        numbers: Counts,
        begins: Counts,
        ends: Counts,
        forecast_ends: Counts,
        step_times: StepTimes,
    ) -> RunningTotals:
        """Find the targets that are running totals with a reset, and note or fail their series."""
        options = self._options
        if not options.finds_running_totals:
            return RunningTotals.none(begins.shape)
        targets = resampled.values[: options.columns.targets]
        totals = find_running_totals(targets, begins, ends, forecast_ends, step_times)
        for target in np.flatnonzero(totals.is_total.any(axis=1)).tolist():
            name = options.columns.name(target)
            counter_argument = format_argument("counter", True, options.sql)
            for index in self._failures.first_per_series(numbers, totals.unsettled[target]):
                reading = f"{totals.last_readings[target, index]:.15g}"
                null_argument = format_argument("null_values", reading, options.sql)
                reason = (
                    f"{name} is a running total that has just jumped to {reading}, by a reset or "
                    f"by a fault. If it is not a reading, set {null_argument}; {counter_argument} "
                    "forecasts its use."
                )
                self._failures.fail(numbers[index], np.array([target]), reason)
            self._report.note(
                numbers[totals.is_total[target]] // options.extent.windows,
                f"{name} is a running total that was reset, so its forecast is the last reading "
                f"plus the use to come. {counter_argument} gives the use.",
            )
        return totals

    def _is_joint(self, table: WindowTable, numbers: Counts) -> Flags:
        """Return whether the model forecasts each window's targets together.

        Some models do so only up to a certain horizon.
        """
        if self._options.columns.targets == 1:
            return np.zeros(len(numbers), bool)
        # By the wall clock, the model may also have to forecast an hour that the clock skips.
        local_steps = table.local_steps[:, numbers].max(axis=0)
        skipped_steps = np.where(local_steps, table.clock.hour // local_steps.clip(1), 0)
        horizons = table.lengths[numbers] + skipped_steps
        distinct_horizons = np.unique(horizons).tolist()
        joint_horizons = list(filter(self._facts.forecasts_jointly, distinct_horizons))
        return np.isin(horizons, joint_horizons)

    def _fail_too_few_values(self, numbers: Counts, value_counts: Counts) -> None:
        context = self._options.extent.context
        for target, counts in enumerate(value_counts):
            for index in self._failures.first_per_series(numbers, counts < _MIN_VALUES):
                how_many = "only one" if counts[index] else "no"
                reason = (
                    f"The series has {how_many} value in the {context} steps before the forecast, "
                    "which needs at least two."
                )
                self._failures.fail(numbers[index], np.array([target]), reason)

    def _fail_huge_values(self, resampled: Resampled, numbers: Counts, contexts: Counts) -> None:
        """Fail the windows with a value that does not fit in a float32, and name its column."""
        columns = self._options.columns
        if columns.count == 1:
            # The engine makes the same check, and with one column its message is enough.
            return
        for column, values in enumerate(resampled.values):
            huge = np.flatnonzero(np.abs(values) > FLOAT32_MAX)
            huge_before_begin, huge_before_end = huge.searchsorted(contexts)
            has_huge = huge_before_end > huge_before_begin
            for index in self._failures.first_per_series(numbers, has_huge):
                value = values[huge[huge_before_begin[index]]]
                problem = f"holds {value:g}; values must lie within ±3.4e38."
                if column < columns.targets:
                    self._failures.fail(numbers[index], np.array([column]), f"Input {problem}")
                else:
                    reason = f"The covariate {columns.name(column)} {problem}"
                    self._failures.fail(numbers[index], None, reason)

    def _fail_outside_model_limits(self, windows: Windows) -> None:
        min_points = self._facts.min_points
        too_short = windows.points < min_points
        too_far = windows.horizons > self._max_horizon
        for index in np.flatnonzero(too_short | too_far).tolist():
            if too_short[index]:
                reason = (
                    f"The series is too short: it has {windows.points[index]} steps, and the model "
                    f"needs {min_points}. Select more history, or use another model."
                )
            else:
                gap = windows.horizons[index] - windows.lengths[index]
                reason = (
                    f"The series stopped {gap} steps before the forecast, and the model reaches "
                    f"only {self._max_horizon} steps ahead. Start the forecast earlier."
                )
            self._failures.fail(windows.numbers[index], windows.targets[:, index], reason)


def _group_windows(is_live: Flags, is_joint: Flags) -> Iterator[tuple[Counts, Counts]]:
    """Yield the indices of windows that can share a call, and the targets of each.

    `is_live` is [targets, windows], and is false for a target that has failed. The targets are
    yielded as [targets in a window, windows].
    """
    if not is_joint.all():
        # Here each target is a window of its own.
        targets, indices = np.nonzero(is_live & ~is_joint)
        yield indices, targets[None]
    if not is_joint.any():
        return
    # Joint windows can share a call only if they have the same live targets.
    is_live = is_live & is_joint
    target_sets = is_live[:, :1] if is_live.all() else np.unique(is_live, axis=1)
    for target_set in target_sets.T[target_sets.any(axis=0)]:
        indices = np.flatnonzero((target_set == is_live.T).all(axis=1))
        yield indices, np.flatnonzero(target_set)[:, None].repeat(len(indices), axis=1)
