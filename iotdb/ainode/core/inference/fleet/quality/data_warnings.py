"""Signs that data means something else than the call says, or is too old to forecast."""

from __future__ import annotations

import numpy as np

from ...api.ragged import Counts, Flags
from ..limits import MAX_TIME
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.times import NO_GAP, Times
from ..timegrid.wall_clock import Duration
from .missing import any_known
from .status import StatusReport

_LEAST_ROWS = 10
_SILENT_GAPS, _SILENT_DAYS, _LONG_SILENT_GAPS = 7, 3, 300


def check_staleness(
    fleet: SeriesRows, target: int, options: ResampleOptions, report: StatusReport
) -> None:
    """Past `max_staleness` a target fails. Without it, a long silence is in doubt."""
    clock = options.clock
    if options.start is None or options.start_time is None:
        return
    read = (
        ~np.isnan(fleet.values[target])
        & (fleet.times.ticks < options.start)
        & (fleet.times.ticks >= -MAX_TIME)
    )
    times = fleet.times.where(read)
    begins = times.offset_array[series := np.flatnonzero(times.counts)]
    lasts = np.maximum.reduceat(times.ticks, begins)

    def age(ticks: int) -> str:
        return Duration(int(ticks)).rounded(clock).text(clock)

    if limit := options.max_staleness:
        for n in np.flatnonzero(lasts < options.start - limit.size(clock)).tolist():
            old = f"Its last value is {age(options.start - lasts[n])} old at the start"
            report.fail(
                int(series[n]), f"{old}, and max_staleness is {limit.text(clock)}.", [target]
            )
        return
    gaps = (lasts - np.minimum.reduceat(times.ticks, begins)) / (times.counts[series] - 1)
    ages = options.start_time - lasts
    long = (ages > _SILENT_DAYS * clock.day) | (ages > _LONG_SILENT_GAPS * gaps)
    ages = ages[long := long & (ages > _SILENT_GAPS * gaps)]
    report.note(
        series[long],
        lambda n: (
            f"{options.columns.name(target)} has had no value for {age(ages[n])}. "
            "max_staleness makes such a series fail."
        ),
        warning="stale",
    )


def check_rows(
    block: SeriesRows,
    stamps: Times,
    steps: Counts,
    even: Flags,
    options: ResampleOptions,
    report: StatusReport,
) -> None:
    """`stamps` are the times that have a value. `even`: a series should have one in each step."""
    times, targets = block.times, block.values[: options.columns.targets]
    if not options.aggregate and (repeats := np.flatnonzero(times.gaps == 0)).size:
        differ = repeats[(np.abs(targets[:, repeats] - targets[:, repeats + 1]) > 0).any(axis=0)]
        report.note(
            block.ids[5 * np.diff(differ.searchsorted(times.offset_array)) >= times.counts],
            "Many rows share a time and differ, and were averaged. If they are several series, "
            "add their key; if not, set aggregate.",
            warning="repeats",
        )
    if options.filled or options.counter:
        return
    if options.aggregate == "sum" and (again := times.gaps == 0).any():
        again[again] = (targets[:, again] == targets[:, np.roll(again, 1)]).all(axis=0)
        report.note(
            block.ids[times.count(again) > 0],
            "Some rows are there twice, and both count in its sums.",
            warning="twice",
        )
    sizes = stamps.gaps / steps.repeat(stamps.counts)
    uneven = stamps.count((sizes > 1.5) | ((sizes < 0.75) & (sizes > 0.05))) - 1
    doubtful = even & (3 * uneven > stamps.counts)
    if (zeros := (targets == 0).any(axis=0)).any():
        # Stored on change, a 0 is followed by a silence and never by another 0.
        rows = times.where(known := any_known(targets))
        silent = (rows.gaps > 2 * steps[rows.owners]) & (rows.gaps < NO_GAP)
        zeros = zeros[known]
        resting, again = rows.count(zeros & silent), rows.count(zeros & np.roll(zeros, -1))
        doubtful |= (resting >= 2) & (2 * resting > rows.count(silent)) & (2 * again < resting)
    report.note(
        block.ids[doubtful & (stamps.counts >= _LEAST_ROWS)],
        "Many steps have no row. If it is stored on change, set \"fill\" => 'previous'; if its "
        "rows are events, \"fill\" => 'zero'. output_interval sets the step.",
        warning="fill",
    )
