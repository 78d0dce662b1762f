"""Puts similar series on one timeline, so that each array operation scores many of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from ....api import Series
from .history import History

# Arrays of this size stay in the cache, and one pass over them does not hold up other requests.
STACK_VALUES = 65_536
# A series may add this many empty steps to a stack. Beyond that, a stack of its own is quicker.
# Nor may it add more than its own length, so that the padding at most doubles the memory.
_MAX_PADDING_STEPS = 8192
# A series tries this many of the latest stacks, so that one misfit does not split up the others.
_OPEN_STACKS = 4


class Stack:
    """Series whose steps lie on one timeline. Each may begin and end at a different step."""

    def __init__(self, first: History) -> None:
        self.histories = [first]
        self.first_slot = first.first_slot
        self.round_times = first.round_times
        self.wall_times = first.wall_times

    def span(self, history: History) -> slice:
        """Return the steps of the timeline that a series covers."""
        begin = history.first_slot - self.first_slot
        return slice(begin, begin + len(history.times))

    def try_to_add(self, history: History) -> bool:
        """Add a series that begins no earlier than the others, and return whether it fitted."""
        span = self.span(history)
        old_steps = len(self.round_times)
        steps = max(old_steps, span.stop)
        count = len(self.histories)
        padding = steps - len(history.times) + count * (steps - old_steps)
        if span.start >= old_steps or padding > min(_MAX_PADDING_STEPS, len(history.times)):
            return False
        if (count + 1) * len(history.values) * steps > STACK_VALUES:
            return False
        shared = min(old_steps, span.stop) - span.start
        if not np.array_equal(self.round_times[span], history.round_times[:shared]):
            return False
        if not np.array_equal(self.wall_times[span], history.wall_times[:shared]):
            return False
        # A series that begins in an hour that the clock repeats must not see the hour's first pass.
        if (self.wall_times[: span.start] >= history.wall_times[0]).any():
            return False
        self.histories.append(history)
        if steps > old_steps:
            self.round_times = np.append(self.round_times, history.round_times[shared:])
            self.wall_times = np.append(self.wall_times, history.wall_times[shared:])
        return True

    def readings(self, targets: int) -> Series:
        """Return one row for each target of each series, with NaN outside the series' span."""
        readings = np.full((len(self.histories), targets, len(self.round_times)), np.nan)
        for rows, history in zip(readings, self.histories, strict=True):
            rows[:, self.span(history)] = history.values[:targets]
        return readings.reshape(-1, len(self.round_times))


def stacks(histories: Sequence[History]) -> Iterator[Stack]:
    """Divide the series into stacks of a bounded size."""
    groups: dict[Hashable, list[History]] = defaultdict(list)
    for history in histories:
        groups[_timeline_key(history)].append(history)
    for members in groups.values():
        members.sort(key=lambda history: (history.first_slot, len(history.times)))
        built: list[Stack] = []
        for history in members:
            for stack in built[-_OPEN_STACKS:]:
                if stack.try_to_add(history):
                    break
            else:
                built.append(Stack(history))
        yield from built


def _timeline_key(history: History) -> Hashable:
    """Return what series must have in common to share a stack."""
    step = history.step
    first_time = int(history.round_times[0])
    clock_offset = int(history.wall_times[0]) - first_time
    # Where the same time on an earlier day lies between two steps, the first step decides which
    # of them is taken. Such series must begin together.
    # NumPy divides by one number several times as fast as it takes the remainder.
    is_on_steps = not np.ptp(history.wall_times - history.wall_times // step * step)
    repeats_daily = history.grid.clock.day % step == 0 and is_on_steps
    origin = first_time - history.first_slot * step
    first_slot = None if repeats_daily else history.first_slot
    return step, history.steps_in_a_day, history.calendar, clock_offset, origin, first_slot
