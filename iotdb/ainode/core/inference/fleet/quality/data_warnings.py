"""Signs that data means something else than the call says, or is too old to forecast."""

from __future__ import annotations

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..limits import MAX_TIME
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.times import NO_GAP, Times
from ..timegrid.wall_clock import Duration
from .missing import any_known
from .status import StatusReport

_LEAST_ROWS = 10
_NINES = [10.0**digits - part for digits in range(2, 11) for part in (1, 0.1, 0.01)]
_WORD_ENDS = [2.0**bits - part for bits in (7, 8, 15, 16, 31, 32) for part in (0, 1)]
_SCALED = [end / scale for end in (32_767, 32_768, 65_535, 8_888) for scale in (1, 10, 100)]
# Also absolute zero, and what a common thermometer gives before its first reading.
_SENTINELS = np.unique(np.array([*_NINES, *_WORD_ENDS, *_SCALED, 273.15, 85], np.float32))
_HUGE = 1e19
_SILENT_GAPS, _SILENT_DAYS, _LONG_SILENT_GAPS = 7, 3, 300


def check_values(
    values: Series, offsets: Counts, column: int, options: ResampleOptions, report: StatusReport
) -> None:
    if not len(series := np.flatnonzero(counts := offsets[1:] - offsets[:-1])):
        return
    begins, counts, name = offsets[series], counts[series], options.columns.name(column)
    lows, highs = np.minimum.reduceat(values, begins), np.maximum.reduceat(values, begins)
    if np.isnan(lows).any():
        known = np.flatnonzero(~np.isnan(values))
        return check_values(values[known], known.searchsorted(offsets), column, options, report)
    found = _sentinels(values, begins, counts, lows, highs)
    odd = found[has := ~np.isnan(found)]
    report.note(
        series[has],
        lambda n: (
            f"{name} holds {odd[n]:.10g}, far from its other values. If that is a sentinel "
            f"for no reading, set null_values => '{odd[n]:.10g}'."
        ),
        warning="sentinel",
    )
    if column < options.columns.targets and not options.counter:
        report.note(
            series[_like_counters(values, begins, counts) & (lows >= 0)],
            f"{name} hardly ever falls. If it is a running total, set counter => true.",
            warning="counter",
        )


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


def _sentinels(
    values: Series, begins: Counts, counts: Counts, lows: Series, highs: Series
) -> Series:
    """For each series: an extreme that lies far from the rest and is no measurement, or NaN."""
    extremes = np.array([lows, highs])
    usual = _like_sentinels(extremes)
    suspect = usual.copy()
    suspect[0] |= (lows < 0) & (lows == np.rint(lows))
    found = np.full(len(counts), np.nan)
    if not suspect.any():
        return found
    apart = [values == extreme.repeat(counts) for extreme in np.where(suspect, extremes, np.nan)]
    rest = np.where(apart[0] | apart[1], np.nan, values)
    # One sentinel would hide another.
    large = np.flatnonzero((np.abs(rest) > 100) & usual.any(axis=0).repeat(counts))
    rest[large[_like_sentinels(rest[large])]] = np.nan
    low, high = np.fmin.reduceat(rest, begins), np.fmax.reduceat(rest, begins)
    for side, distance in enumerate([low - lows, highs - high]):
        times = np.add.reduceat(apart[side], begins, dtype=np.int64)
        # A price of 99.99 or a load of 255 may well be true.
        plain = usual[side] & ((extremes[side] < 0) | (extremes[side] >= 999))
        rare = (usual[side] | (times >= 2)) & (high > low) & (5 * times < counts)
        odd = (plain & (distance > high - low)) | (rare & (distance > 8 * (high - low)))
        found = np.where(suspect[side] & odd, extremes[side], found)
    return found


def _like_sentinels(values: Series) -> Flags:
    sizes = np.abs(values).astype(np.float32)
    return (_SENTINELS.take(_SENTINELS.searchsorted(sizes), mode="clip") == sizes) | (
        sizes >= _HUGE
    )


def _like_counters(values: Series, begins: Counts, counts: Counts) -> Flags:
    """It rises often, and falls only by being reset."""

    def count(flags: Flags) -> Counts:
        padded = np.append(flags, False)
        padded[begins + counts - 1] = False
        return np.add.reduceat(padded.view(np.uint8), begins, dtype=np.int32).astype(np.int64)

    before, after = values[:-1], values[1:]
    falls = count(after < before)
    if not (rare := (20 * (falls - 1) <= counts) & (counts >= _LEAST_ROWS)).any():
        return rare
    dips, climbs = count((after < before) & (2 * after > before)), count(after > before)
    return rare & (100 * dips <= counts) & (climbs >= np.maximum(_LEAST_ROWS - 1, 8 * falls))
