"""Finds the slots of series of any shape, many at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...api.ragged import Counts, Flags
from ...wire.frame import NULL
from ..limits import MAX_STEP, MAX_TIME
from ..quality import data_warnings as doubts
from ..quality.missing import any_known
from ..quality.status import Report
from ..request.options import Arguments
from ..request.series import Block, Fleet, Placed
from ..timegrid.grid import Even, Monthly, Slots, Weekly, round_even, round_slots
from ..timegrid.monthly import monthly_slots, split_months
from ..timegrid.step import common_gaps, first_rates, usual_slots, without_strays
from ..timegrid.times import Times
from ..timegrid.wall_clock import Duration
from ..timegrid.weekly import schedule_text, weekly_slots
from .binning import Reading
from .step_values import placed


def untidy_series(fleet: Fleet, series: Counts, horizon: int, report: Report) -> Iterator[Placed]:
    """Those that have no forecast fail in the report."""
    given, clock = fleet.arguments, fleet.arguments.clock
    block, stamps = _with_values(_in_order(fleet, series, report), given, report)
    if not len(stamps):
        return
    common = common_gaps(stamps, clock, given.filled)
    if given.interval:
        common[stamps.counts == 1] = given.interval.size(clock)
    # Of two times that are decades apart, one is a stray.
    far = (common > MAX_STEP // 2) | ((stamps.counts == 2) & (common > 3660 * clock.day))
    report.fail_each(block.series[far], "The series' times lie too far apart to give a step.")
    if not len(near := np.flatnonzero(~far)):
        return
    block, stamps, common = block.of(near), stamps.of(near), common[near]
    stamps = _drop_strays(block, stamps, common, given, report)
    usual = usual_slots(stamps, common, clock, given.calendar)
    even = usual.slots
    earlier = first_rates(stamps, even.steps) * (not given.filled)

    plain = np.ones(len(stamps), bool)
    for slots, members in calendar_slots(stamps, even, earlier, given):
        plain[members] = False
        _note_calendar(block.series[members], slots, report)
        regular, steps = np.ones(len(members), bool), np.full(len(members), slots.step)
        reading = Reading(slots, slots, regular, steps // 4, steps, ~regular, ~regular)
        yield from _placed(block.of(members), stamps.of(members), reading, horizon, given, report)
    if not given.interval:
        split = plain & split_months(stamps, even, clock)
        report.fail_each(
            block.series[split],
            "The series has a few fixed days in each month, which no even step follows. "
            "Set output_interval, for example to one month.",
        )
        plain &= ~split
    _note_rates(block.series, earlier * plain, even.steps, given, report)
    doubts.about_rows(block, stamps, even.steps, plain & (earlier == 0), given, report)
    if len(members := np.flatnonzero(plain)):
        reading = Reading(even, even, *usual[1:], earlier > 0, earlier > even.steps).of(members)
        yield from _placed(block.of(members), stamps.of(members), reading, horizon, given, report)


def calendar_slots(
    stamps: Times, even: Even, earlier: Counts, given: Arguments
) -> Iterator[tuple[Slots, Counts]]:
    """The slots that are not even, each with its series."""
    found: list[tuple[Slots, list[int]]]
    found = [*monthly_slots(stamps, even, given.clock, given.calendar).items()]
    # Whoever asks for 30 days means no months.
    excluded = even.steps == (given.interval.ticks if given.interval else 0)
    excluded &= even.steps > 7 * given.clock.day
    if given.calendar and not given.filled:
        found += weekly_slots(stamps, even, given.clock).items()
        # Two rates that lie close together have a pattern in common, but it is no schedule.
        excluded |= (2 * earlier > even.steps) & (earlier < 2 * even.steps)
    for slots, members in found:
        if kept := [member for member in members if not excluded[member]]:
            yield slots, np.array(kept)


def _placed(
    block: Block, stamps: Times, own: Reading, horizon: int, given: Arguments, report: Report
) -> Iterator[Placed]:
    for members, reading in _readings(own, stamps, given):
        yield from placed(block.of(members), reading, horizon, given, report)


def _in_order(fleet: Fleet, series: Counts, report: Report) -> Block:
    """With a copy of the values. Rows with no time, or an impossible one, are left out."""
    everyone = Times(fleet.times, fleet.offsets)
    times, values = everyone.of(series), fleet.values[:, everyone.rows_of(series)].copy()
    inside = (times.all >= -MAX_TIME) & (times.all <= MAX_TIME)
    if not (inside.all() and times.counts.all()):
        report.fail_each(series[times.count(times.all != NULL) == 0], "The series has no rows.")
        times, values = times.where(inside), values[:, inside]
        beyond = f"The series' times lie beyond ±{MAX_TIME:.0e} ticks."
        report.fail_each(series[times.counts == 0], beyond)
    if (times.gaps < 0).any():
        order = np.lexsort((times.all, times.owners))
        times, values = Times(times.all[order], times.offsets), values[:, order]
    return Block(series, times, values)


def _with_values(block: Block, given: Arguments, report: Report) -> tuple[Block, Times]:
    """The series that have enough, and the distinct times of those values."""
    targets, before = block.values[: given.targets], ""
    if given.start is not None:
        targets[:, block.times.all >= given.start], before = np.nan, " before output_start_time"
    stamps = block.times.where(any_known(targets)).apart(1)
    none = f"The series has no value{before}." if before else "The series holds only NULL."
    report.fail_each(block.series[stamps.counts == 0], none)
    least = 1 if given.filled and given.interval and given.start is not None else 2
    one = f"The series has only one value{before}; a forecast needs at least two."
    report.fail_each(block.series[stamps.counts < least], one)
    enough = np.flatnonzero(stamps.counts >= least)
    return block.of(enough), stamps.of(enough)


def _drop_strays(
    block: Block, stamps: Times, common: Counts, given: Arguments, report: Report
) -> Times:
    # Where silence is data, a long one is nothing strange.
    usual = common
    if given.filled and given.interval:
        usual = np.maximum(common, given.interval.size(given.clock))
    farthest = np.minimum(usual * float(given.context), 2 * MAX_TIME).astype(np.int64)
    nearest = np.maximum(usual, farthest // 100) if given.filled else usual
    kept = without_strays(stamps, nearest, farthest, late=given.start is None)
    if kept is not stamps:
        times, owners = block.times.all, block.times.owners
        outside = (times < kept.firsts[owners]) | (times > kept.lasts[owners])
        block.values[: given.targets, outside] = np.nan
        report.note(
            block.series[kept.counts < stamps.counts],
            "A stray time, far from all the others, was dropped.",
        )
    return kept


def _readings(own: Reading, stamps: Times, given: Arguments) -> Iterator[tuple[Counts, Reading]]:
    """Divides series by whether they are forecast on their own slots, or on steps that we lay."""
    slots, clock, interval, lasts = own.own, given.clock, given.interval, stamps.lasts
    combines, regular = bool(given.filled or given.counter or given.aggregate), own.regular
    if isinstance(slots, Even) and (interval or combines):
        # A row between two slots belongs to the step that it lies in, not to the nearest.
        distances = slots.along(stamps.counts).distances(stamps.all)
        between = stamps.count(
            distances > np.minimum(2 * own.jitter, slots.steps // 4)[stamps.owners]
        )
        regular = regular & (between <= (0 if combines else stamps.counts // 10))
    if interval:
        asked = _asked(interval, lasts, given)
        alike = isinstance(slots, Monthly) and slots.months == interval.months
        stay = regular & (alike if isinstance(slots, Monthly) else slots.step == interval.ticks)
        if isinstance(slots, Weekly):
            asked = _on_schedule(
                slots, asked, interval.ticks, None if given.own_times else given.start
            )
            stay |= isinstance(asked, Weekly) and len(asked.phases) == len(slots.phases)
    elif isinstance(slots, Even) and combines:
        asked, stay = round_even(slots.steps, lasts, clock, given.calendar), regular
    else:
        asked, stay = slots, np.ones(len(lasts), bool)
    if len(members := np.flatnonzero(stay)):
        yield members, own.of(members)
    if len(members := np.flatnonzero(~stay)):
        finer = (1.05 * asked.step < slots.step) & np.full(len(lasts), not given.filled)
        yield members, replace(own, grid=asked, lines=finer).of(members)


def _asked(interval: Duration, lasts: Counts, given: Arguments) -> Slots:
    """Round steps, or those through the start."""
    slots = round_slots(interval, lasts, given.clock, given.calendar)
    if given.start is None or given.own_times:
        return slots
    if isinstance(slots, Even):
        return replace(slots, anchors=slots.wall(np.full_like(lasts, given.start)))
    return Monthly.through(given.start, interval.months, given.clock)


def _on_schedule(own: Weekly, asked: Slots, step: int, start: int | None) -> Slots:
    """Of the asked steps, those in which the schedule has a time."""
    clock = own.clock
    if not isinstance(asked, Even) or step < own.unit or clock.day % step:
        return asked
    phase = 0 if start is None else clock.wall_at(start) % step
    phases = np.unique(((own.phases - phase) // step * step + phase) % (7 * clock.day))
    return Weekly(clock, phases, step) if len(phases) * step < 7 * clock.day else asked


def _note_calendar(series: Counts, slots: Slots, report: Report) -> None:
    if isinstance(slots, Weekly):
        report.note(
            series,
            f"It keeps to a weekly schedule ({schedule_text(slots)}), and is forecast on that. "
            "calendar => 'continuous' reads it on even steps, and fill says what the others mean.",
        )
    elif isinstance(slots, Monthly) and "0" in slots.weekdays:
        report.note(
            series, "Its day of the month keeps to a schedule of weekdays, as do its forecasts."
        )


def _note_rates(
    series: Counts, earlier: Counts, steps: Counts, given: Arguments, report: Report
) -> None:
    changed: Flags = earlier > 0
    before, now, clock = earlier[changed], steps[changed], given.clock
    report.note(
        series[changed],
        lambda n: (
            f"Its rate changed from a row every {Duration(int(before[n])).text(clock)} "
            f"to one every {Duration(int(now[n])).text(clock)}. output_interval sets the step."
        ),
    )
