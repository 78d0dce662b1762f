"""Gives resampled series the columns of `covariate_data`, each on the series' own time grid.

The client matches only the keys. It attaches each group of rows, such as one site's weather, once
to the frame. Here an hourly temperature becomes a daily mean for a daily series, and is held for
four steps for a quarter-hourly one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags, spans, starts_of
from ...wire.frame import Attachments, damaged
from ..quality.status import StatusReport
from ..request.covariate_data import COVARIATE_DATA, CovariateColumns
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.grid import WeeklyGrid
from ..timegrid.times import split_by_size
from .covariate_rows import Covariate, read_covariates
from .resampled import GridGroup, Resampled

# The join copies this many values at a time, and holds about this many arrays of that size.
_MAX_VALUES = 250_000
_WORKING_ARRAYS = 16
# It also holds about this many copies of the attached rows.
_COPIES_OF_ROWS = 4
# A past-only covariate may end earlier for one site than for others, by this share of the forecast.
_MAX_LAGGING_SHARE = 0.25


class _Steps(NamedTuple):
    """The steps of some series, side by side."""

    times: Counts
    durations: Counts


class CovariateJoin:
    """Joins `covariate_data` to one frame. A series that lacks its covariates fails."""

    def __init__(
        self,
        attachments: Attachments | None,
        columns: CovariateColumns,
        last_times: Sequence[int | None],
        null_numbers: Series,
    ) -> None:
        """`last_times` says when each covariate ends in the whole of `covariate_data`."""
        if not attachments or len(last_times) != len(columns.indices):
            raise damaged(f"it lacks its {COVARIATE_DATA}")
        self._attachments = attachments
        self._columns = columns
        self._last_times = last_times
        self._null_numbers = null_numbers
        self._covariates: dict[int, list[Covariate]] = {}

    @property
    def working_bytes(self) -> int:
        """An estimate of the most memory that the join needs at once."""
        attached_bytes = sum(map(len, self._attachments.blocks))
        return _COPIES_OF_ROWS * attached_bytes + 8 * _WORKING_ARRAYS * _MAX_VALUES

    def read(self, options: ResampleOptions, report: StatusReport) -> Iterator[None]:
        """Read and check the covariates' rows. Yields to pause."""
        numbers = self._attachments.numbers
        for number in np.unique(numbers).tolist():
            members = np.flatnonzero(numbers == number)
            if number >= 0:
                rows = self._attachments.frame(number)
                self._covariates[number] = yield from read_covariates(
                    rows, members, self._columns, self._null_numbers, options, report
                )
            else:
                keys = self._columns.key_names
                whose = f" for this series' {keys}" if keys else ""
                report.fail_many(members, f"{COVARIATE_DATA} has no rows{whose}.")

    def joined(
        self, group: GridGroup, options: ResampleOptions, report: StatusReport
    ) -> Iterator[GridGroup]:
        """Yield the group in parts of a bounded size, with the covariates' past and future."""
        resampled = group.resampled
        # A series that stopped long before its forecast has nothing to forecast from.
        within_reach = resampled.starts - resampled.ends < options.extent.context
        stops = resampled.starts + group.lengths.sum(axis=1)
        ends = np.where(within_reach, np.maximum(resampled.ends, stops), resampled.ends)
        sizes = ends - resampled.begins
        for members in split_by_size(sizes * options.columns.count, _MAX_VALUES):
            part = _copy_series(group, members, sizes[members])
            self._fill(part, within_reach[members], options, report)
            yield part

    def _fill(
        self, group: GridGroup, within_reach: Flags, options: ResampleOptions, report: StatusReport
    ) -> None:
        """Write the covariates into the group's values, and check that they cover each series."""
        resampled = group.resampled
        steps = _steps_of(group)
        numbers = self._attachments.numbers[resampled.ids]
        wanted = within_reach & ~report.failed[:, resampled.ids].all(axis=0)
        for number in np.unique(numbers[wanted]).tolist():
            members = np.flatnonzero(wanted & (numbers == number))
            begins = resampled.begins[members]
            positions = spans(begins, resampled.ends[members] - begins)
            member_steps = _Steps(steps.times[positions], steps.durations[positions])
            for column, covariate in enumerate(self._covariates[number]):
                index = self._columns.indices[column]
                values = resampled.values[index]
                values[positions] = _on_steps(covariate, member_steps, options.fill == "previous")
                check = _CoverageCheck(group, members, values, options.columns.name(index), report)
                check.check_history()
                if len(covariate.times) and not (options.detecting or options.extent.backtest):
                    check.check_future(steps, covariate, self._last_times[column])


@dataclass(frozen=True)
class RowsWithCovariates(SeriesRows):
    """A frame's series, in a call that has `covariate_data`."""

    join: CovariateJoin


def _copy_series(group: GridGroup, members: Counts, sizes: Counts) -> GridGroup:
    """Copy some of a group's series into ranges of these sizes."""
    resampled = group.resampled
    old_begins = resampled.begins[members]
    begins = starts_of(sizes)
    copy = Resampled(
        ids=resampled.ids[members],
        values=resampled.read(slice(None), members, old_begins, sizes),
        begins=begins,
        ends=begins + sizes,
        starts=resampled.starts[members] - old_begins + begins,
        upsampled=resampled.upsampled[members],
    )
    return replace(
        group,
        resampled=copy,
        grid=group.grid.select(members),
        start_slots=group.start_slots[members],
        lengths=group.lengths[members],
    )


def _steps_of(group: GridGroup) -> _Steps:
    """Return the time and the length of each step in the group's values."""
    resampled = group.resampled
    sizes = resampled.ends - resampled.begins
    slots = spans(group.start_slots - (resampled.starts - resampled.begins), sizes)
    grid = group.grid.repeat(sizes)
    times = grid.times(slots)
    if isinstance(grid, WeeklyGrid):
        # The last step of a working day does not last through the night.
        return _Steps(times, np.full_like(times, grid.step))
    return _Steps(times, grid.times(slots + 1) - times)


def _on_steps(covariate: Covariate, steps: _Steps, holds_until_next: bool) -> Series:
    """Return the mean of the rows in each step, or else the value that still holds, or else NaN.

    Values are held and not interpolated, so that no step depends on a later row.
    """
    if not len(covariate.times):
        return np.full(len(steps.times), np.nan)
    durations = covariate.durations
    if holds_until_next:
        durations = np.append(np.diff(covariate.times), durations[-1])
    # A row that comes a little early belongs to the step that it was meant for.
    slack = np.minimum(steps.durations, covariate.step) // 2
    firsts = covariate.times.searchsorted(steps.times - slack, "right")
    stops = covariate.times.searchsorted(steps.times + steps.durations - slack, "right")
    latest = np.maximum(stops - 1, 0)
    values = covariate.values[latest]
    if not covariate.is_text:
        several = np.flatnonzero(stops - firsts > 1)
        counts = (stops - firsts)[several]
        rows = covariate.values[spans(firsts[several], counts)]
        values[several] = np.add.reduceat(rows, starts_of(counts)) / counts

    # The rows must cover half of a step, since a night's mean says little about the whole day.
    covered = np.append(0, durations.cumsum())
    has_rows = 2 * (covered[stops] - covered[firsts]) >= steps.durations
    holds = (covariate.times + durations)[latest] > steps.times + steps.durations // 2
    is_held = (stops == firsts) & (firsts > 0) & holds
    return np.where(has_rows | is_held, values, np.nan)


class _CoverageCheck:
    """Fails the series for which one covariate has no past, or lacks a future that others have."""

    def __init__(
        self, group: GridGroup, members: Counts, values: Series, name: str, report: StatusReport
    ) -> None:
        self._ids = group.resampled.ids[members]
        self._begins = group.resampled.begins[members]
        self._starts = group.resampled.starts[members]
        self._lengths = group.lengths[members, 0]
        self._values = values
        self._name = name
        self._report = report

    def check_history(self) -> None:
        """Fail the series in whose history the covariate has no value."""
        known = np.flatnonzero(~np.isnan(self._values))
        has_none = known.searchsorted(self._starts) == known.searchsorted(self._begins)
        # A series with no history of its own fails for that.
        self._report.fail_many(
            self._ids[has_none & (self._starts - self._begins > 1)],
            f"{COVARIATE_DATA} has no values of {self._name} for the time of this series' history. "
            "Add those rows, or leave the covariate out.",
        )

    def check_future(
        self, steps: _Steps, covariate: Covariate, table_last_time: int | None
    ) -> None:
        """Fail the series that lack a part of the future that the table has for others.

        If the table reaches the forecast's end, the covariate is meant to be known, and no series
        may lack its end. Otherwise it may lag the table by a part of the forecast.
        """
        has_history = self._starts > self._begins
        ids = self._ids[has_history]
        lengths = self._lengths[has_history]
        positions = spans(self._starts[has_history], lengths)
        middles = steps.times[positions] + steps.durations[positions] // 2
        missing = np.isnan(self._values[positions])

        def count(flags: Flags) -> Counts:
            return np.add.reduceat(flags, starts_of(lengths), dtype=np.int64)

        last_time = int(covariate.times[-1])
        last_duration = int(covariate.durations[-1])
        others_last_time = last_time if table_last_time is None else table_last_time
        others_have = middles < others_last_time + last_duration
        others_have_all = count(others_have) == lengths
        lagging = count(missing & others_have & (middles >= last_time + last_duration))
        lacking = count(missing)
        has_none = lacking == lengths
        fails = np.where(
            others_have_all, (lagging > 0) | has_none, lagging > _MAX_LAGGING_SHARE * lengths
        )
        for member in np.flatnonzero(fails).tolist():
            self._report.fail(
                int(ids[member]),
                f"{COVARIATE_DATA} lacks {self._name} for {lacking[member]} of this series' "
                f"{lengths[member]} steps to forecast, though it has a future for other series "
                "or for later times. Add those rows, or leave the covariate out.",
            )
        self._report.note(
            ids[has_none & ~fails],
            f"{COVARIATE_DATA} has no future for {self._name}, so only its past was read.",
        )
