"""Reads one resampled series, with the times of its steps."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from ....api import Series
from ....api.ragged import Counts, Flags
from ...quality.missing import any_known
from ...resample.resampled import GridGroup
from ...timegrid.grid import TimeGrid, WeeklyGrid
from ...timegrid.regions import HolidayCalendar

# Clocks change only on a quarter hour, so rounding down to one keeps a step in its day and hour.
_QUARTERS_OF_AN_HOUR = 4


@dataclass(frozen=True)
class History:
    """One series on its time grid, from its first value up to the last step to judge."""

    series_id: int
    values: Series
    """The values as [targets + covariates, steps], with NaN for a gap."""
    times: Counts
    """The time of each step."""
    has_value: Flags
    """Whether some target has a value in each step."""
    calendar: HolidayCalendar | None
    first_slot: int
    """The number of its first step, counted from 1970."""
    grid: TimeGrid
    upsampled: bool
    silent_until: int | None
    """The time up to which it has no value, if that is later than its last step."""

    @classmethod
    def from_group(
        cls,
        group: GridGroup,
        member: int,
        failed: Flags,
        until: int | None,
        calendar: HolidayCalendar | None,
    ) -> History:
        """Read one series of a group, without the values of the targets that have `failed`.

        A series that ends before the time `until` is extended with a gap up to that time.
        """
        resampled = group.resampled
        grid = group.grid.select(np.array([member]))
        begin = int(resampled.begins[member])
        stop = int(resampled.starts[member])
        stored = resampled.values[:, begin : max(begin, min(stop, resampled.ends[member]))]
        # This is the first step with a value, or the number of steps if there is none.
        first = int(np.append(any_known(stored[: len(failed)][~failed]), True).argmax())
        first_slot = int(group.start_slots[member]) - (stop - begin) + first
        steps = stop - begin - first if first < stored.shape[1] else 0
        silent_until = None
        if until is not None and steps:
            wanted = int(grid.ceil(np.array([until]))[0]) + 1 - first_slot
            # A silence as long as the history raises its alarm, so more steps would add nothing.
            if wanted > 2 * steps:
                silent_until = int(grid.times(np.array([first_slot + wanted - 1]))[0])
            steps = min(max(steps, wanted), 2 * steps)
        values = np.full((len(stored), steps), np.nan)
        values[:, : stored.shape[1] - first] = stored[:, first:]
        values[: len(failed)][failed] = np.nan
        return cls(
            series_id=int(resampled.ids[member]),
            values=values,
            times=grid.times(first_slot + np.arange(steps)),
            has_value=any_known(values[: len(failed)]),
            calendar=calendar,
            first_slot=int(grid.since_1970(np.array([first_slot]))[0]),
            grid=grid,
            upsampled=bool(resampled.upsampled[member]),
            silent_until=silent_until,
        )

    @property
    def step(self) -> int:
        """The length of one step, in the unit of the times."""
        return int(np.ravel(self.grid.step)[0])

    @property
    def steps_in_a_day(self) -> int:
        """The steps in a day, or their mean on a weekly schedule. It is 0 for steps above a day."""
        if isinstance(self.grid, WeeklyGrid):
            return len(self.grid.phases) // 7
        return self.grid.clock.day // self.step

    @functools.cached_property
    def round_times(self) -> Counts:
        """The times rounded down, so that series whose times differ slightly can share a stack."""
        unit = min(self.step, self.grid.clock.hour // _QUARTERS_OF_AN_HOUR)
        is_even = self.grid.clock.hour % unit == 0 and self.step % unit == 0
        return self.times - self.times[0] % unit if is_even else self.times

    @functools.cached_property
    def wall_times(self) -> Counts:
        """The round times on the local clock, or for steps of a day or more on their grid's."""
        clock = self.grid.clock
        return (clock if self.step < clock.day else self.grid).wall(self.round_times)
