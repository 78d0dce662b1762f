"""Decides what becomes of a series whose values may not all be readings."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.times import NO_GAP
from .sentinels import find_sentinels, run_starts, suspect_series
from .status import StatusReport

_SERIES_BETWEEN_PAUSES = 64
_LEAST_RISES = 9
# A doubtful value moves the forecast if it is this recent, or is more than an isolated glitch.
_RECENT_ROWS = 24
_LONGEST_GLITCH = 3
_MOST_GLITCH_SHARE = 0.025
_LEAST_EXPLAINING_SHARE = 0.05


def without_sentinels(
    fleet: SeriesRows, options: ResampleOptions, report: StatusReport
) -> Generator[None, None, SeriesRows]:
    """Returns the fleet with NULL for its sentinels, and fails the series where that is a guess.

    A fleet that is being judged for anomalies keeps them, and only gets a note.
    """
    if not options.finds_sentinels:
        return fleet
    cleaned = fleet.values
    times, offsets = fleet.times.ticks, fleet.times.offset_array
    for column in range(options.columns.count - options.columns.categories):
        values = fleet.values[column]
        if column < options.columns.targets and (ignored := options.after_start(times)).any():
            values = np.where(ignored, np.nan, values)
        for count, series in enumerate(suspect_series(values, offsets).tolist(), 1):
            rows = np.arange(offsets[series], offsets[series + 1])
            rows = rows[~np.isnan(values[rows])]
            rows = rows[times[rows].argsort(kind="stable")]
            sentinels = _ColumnCheck(series, column, options, report).run(times[rows], values[rows])
            if sentinels:
                cleaned = cleaned.copy() if cleaned is fleet.values else cleaned
                whole_series = cleaned[column, offsets[series] : offsets[series + 1]]
                whole_series[np.isin(whole_series, sentinels)] = np.nan
            if count % _SERIES_BETWEEN_PAUSES == 0:
                yield None
        yield None
    return fleet if cleaned is fleet.values else replace(fleet, values=cleaned)


def note_totals(fleet: SeriesRows, options: ResampleOptions, report: StatusReport) -> None:
    """Tells of `counter` where a target only rises. It is forecast well either way."""
    if options.counter or not options.details:
        return
    times = fleet.times
    for target, values in enumerate(fleet.values[: options.columns.targets]):
        changes = np.where(times.gaps < NO_GAP, np.diff(values, append=np.nan), np.nan)
        only_rises = (times.count(changes < 0) == 0) & (times.count(changes > 0) >= _LEAST_RISES)
        report.note(
            fleet.ids[only_rises],
            f"{options.columns.name(target)} never falls. If it is a running total, "
            f"{options.spell('counter', True)} gives its use.",
        )


class _ColumnCheck:
    """Checks one column of one series."""

    def __init__(
        self, series: int, column: int, options: ResampleOptions, report: StatusReport
    ) -> None:
        self._series = series
        self._column = column
        self._is_target = column < options.columns.targets
        self._name = options.columns.name(column)
        self._options = options
        self._report = report

    def run(self, times: Counts, values: Series) -> list[float]:
        """Returns the values to read as NULL. The rows must be in order of time."""
        certain, doubtful = find_sentinels(values)
        if not (sentinels := certain + doubtful):
            return []
        holds = f"{self._name} holds {_listed(sentinels)}"
        are_readings = self._options.spell("null_values", "none")
        if self._options.detecting:
            are_null = self._options.spell("null_values", _listed(sentinels))
            self._note(f"{holds}, which was judged like any value. {are_null} reads it as NULL.")
            return []
        if self._is_target and np.isin(values, certain).all():
            self._fail(
                f"{self._name} holds nothing but {_listed(certain)}, which stands for no reading. "
                f"If it is one, set {are_readings}."
            )
        elif doubtful and self._moves_forecast(times, np.isin(values, doubtful)):
            are_null = self._options.spell("null_values", _listed(doubtful))
            # Turning the search off must not let the certain ones in.
            are_readings = self._options.spell("null_values", f"none,{_listed(certain)}".strip(","))
            self._fail(
                f"{self._name} holds {_listed(doubtful)}, far from its other values. "
                f"If that stands for no reading, set {are_null}; if it is one, {are_readings}."
            )
        else:
            self._note(f"{holds}, which was read as NULL. {are_readings} keeps it.")
            if self._is_target and np.isin(values, sentinels).mean() > _LEAST_EXPLAINING_SHARE:
                self._report.gaps_explained[self._column, self._series] = True
        return sentinels

    def _moves_forecast(self, times: Counts, doubtful: Flags) -> bool:
        """Whether it matters to the forecast, or to its scores, what these rows mean."""
        read, recent = self._rows_that_matter(times)
        if doubtful[-recent:].any():
            return True
        times, doubtful = times[-read:], doubtful[-read:]
        starts = run_starts(doubtful)
        if not len(starts):
            return False
        lengths = np.add.reduceat(doubtful, starts, dtype=np.int64)
        many = lengths.sum() > max(_LONGEST_GLITCH, _MOST_GLITCH_SHARE * len(times))
        # What comes back at one time of day is a pattern, however brief it is.
        times_of_day = self._options.clock.wall(times) % self._options.clock.day
        daily = len(starts) >= 3 and np.ptp(times_of_day[starts]) < np.ptp(times_of_day) / 48
        return bool(lengths.max() > _LONGEST_GLITCH or many or daily)

    def _rows_that_matter(self, times: Counts) -> tuple[int, int]:
        """Counts the last rows that the model reads, and those that are recent or scored."""
        options, extent = self._options, self._options.extent
        ticks = times.astype(float)
        step = (
            options.interval.size(options.clock) if options.interval else np.median(np.diff(ticks))
        )
        window = extent.duration.size(options.clock) if extent.duration else extent.horizon * step
        end = ticks[-1] if options.start is None else min(ticks[-1], options.start)
        if not self._is_target and options.start is None:
            # A covariate may go on into the future.
            end -= window
        end -= extent.backtest * window
        in_last_step = int((ticks > end - step).sum())
        in_context = int((ticks > end - extent.context * step).sum())
        # On a schedule, the steps of a context reach further back than so many usual gaps.
        read = in_context if options.interval else in_last_step + extent.context
        return max(read, 1), in_last_step + max(1, min(_RECENT_ROWS, len(times) // 4))

    def _note(self, text: str) -> None:
        self._report.note(np.array([self._series]), text)

    def _fail(self, reason: str) -> None:
        self._report.fail(self._series, reason, [self._column] if self._is_target else None)


def _listed(sentinels: list[float]) -> str:
    """As `null_values` takes them. A FLOAT column's 999.9 is not written as 999.9000244."""
    texts = []
    for value in sorted(sentinels)[:8]:
        exact_in_float32 = float(np.float32(value)) == value and abs(value) % 1 > 0
        texts.append(str(np.float32(value) if exact_in_float32 else value).removesuffix(".0"))
    return ",".join(texts)
