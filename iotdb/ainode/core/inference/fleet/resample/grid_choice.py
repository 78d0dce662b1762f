"""Chooses the grid on which each series is forecast: its own, or steps that its rows are put into.

An hourly series keeps its own times, such as 17 minutes past, even with an `output_interval` of one
hour. With one of a day, it gets steps from midnight, or from `output_start_time` if that is given.
Rows at no fixed times get round steps of their usual length, if they are to be combined or filled.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...api.ragged import Counts, Flags
from ..request.options import ResampleOptions
from ..timegrid.grid import EvenGrid, MonthlyGrid, TimeGrid, WeeklyGrid, round_even_grid, round_grid
from ..timegrid.times import Times
from ..timegrid.wall_clock import Duration
from .binning import GridPlan

# A series that is only averaged keeps its grid if at most one row in this many lies between slots.
_ROWS_PER_ROW_BETWEEN_SLOTS = 10
# A series is upsampled if its step is over this many target steps. The margin lets 30 days pass
# for a month.
_MIN_UPSAMPLING_RATIO = 1.05


def choose_target_grids(
    plan: GridPlan, value_times: Times, options: ResampleOptions
) -> Iterator[tuple[Counts, GridPlan]]:
    """Yield the series that keep their source grid, and then the others, with their plans."""
    source = plan.source
    last_times = value_times.lasts
    combines_rows = bool(options.fills_empty_steps or options.counter or options.aggregate)
    regular = plan.regular
    if isinstance(source, EvenGrid) and (options.interval or combines_rows):
        # A row between two slots belongs to the step that it lies in, not to the nearest.
        allowed = 0 if combines_rows else value_times.counts // _ROWS_PER_ROW_BETWEEN_SLOTS
        regular = regular & (_count_rows_between_slots(source, plan.jitter, value_times) <= allowed)

    if options.interval:
        target, keeps_source = _for_interval(source, regular, options.interval, last_times, options)
    elif isinstance(source, EvenGrid) and combines_rows:
        target = round_even_grid(source.steps, last_times, options.clock, options.calendar)
        keeps_source = regular
    else:
        target = source
        keeps_source = np.ones(len(value_times), bool)

    members = np.flatnonzero(keeps_source)
    if len(members):
        yield members, plan.select(members)
    members = np.flatnonzero(~keeps_source)
    if len(members):
        upsampled = np.zeros(len(value_times), bool)
        if not options.fills_empty_steps:
            upsampled |= _MIN_UPSAMPLING_RATIO * target.step < source.step
        yield members, replace(plan, target=target, upsampled=upsampled).select(members)


def _count_rows_between_slots(grid: EvenGrid, jitter: Counts, times: Times) -> Counts:
    distances = grid.repeat(times.counts).distances(times.ticks)
    return times.count(distances > np.minimum(2 * jitter, grid.steps // 4)[times.owners])


def _for_interval(
    source: TimeGrid,
    regular: Flags,
    interval: Duration,
    last_times: Counts,
    options: ResampleOptions,
) -> tuple[TimeGrid, Flags]:
    """Return the grid of `output_interval`, and which series already have such steps."""
    start = None if options.keeps_grid else options.start
    target = round_grid(interval, last_times, options.clock, options.calendar)
    if start is not None and isinstance(target, EvenGrid):
        target = replace(target, anchors=target.wall(np.full_like(last_times, start)))
    elif start is not None:
        target = MonthlyGrid.through(start, interval.months, options.clock)

    if isinstance(source, MonthlyGrid):
        return target, regular & (source.months == interval.months)
    keeps_source = regular & (source.step == interval.ticks)
    if isinstance(source, WeeklyGrid):
        target = _steps_on_schedule(source, target, interval.ticks, start)
        keeps_source |= isinstance(target, WeeklyGrid) and len(target.phases) == len(source.phases)
    return target, keeps_source


def _steps_on_schedule(
    schedule: WeeklyGrid, target: TimeGrid, step: int, start: int | None
) -> TimeGrid:
    """Return the target's steps that hold a time of the schedule, if the step allows that."""
    clock = schedule.clock
    if not isinstance(target, EvenGrid) or step < schedule.unit or clock.day % step:
        return target
    phase = 0 if start is None else clock.wall_at(start) % step
    phases = np.unique(((schedule.phases - phase) // step * step + phase) % (7 * clock.day))
    return WeeklyGrid(clock, phases, step) if len(phases) * step < 7 * clock.day else target
