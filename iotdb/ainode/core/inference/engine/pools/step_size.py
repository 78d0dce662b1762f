"""Chooses how much work a pool's next step may hold.

A limit on series alone would not do, since a step cannot be interrupted: a single call would wait
many seconds behind a fleet's. One fixed length would not do either, since a slow model would spend
a backlog on its overhead. No size is too large for its own sake: on the models that we measured, a
token never got dearer in a larger batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto

from ...api import Footprint, ModelFacts
from ...api.units import size_text
from ...tuning import keys
from ...tuning.settings import Settings
from .cost import CostModel, Timing

_GUESS = ((256, 0.05),)
_FRESH_S = 5
_CEILING_RECOVERY = 1.02
_BACKLOG_DEADLINES = 2
# How many times its overhead a step lasts, at least, behind a backlog.
_OVERHEADS_IF_SHARED = 10
_OVERHEADS_IF_ALONE = 50
# In tokens: a CPU reads a model's weights in about the time that it computes so many.
_LEAST_CPU_OVERHEAD = 32


class Pressure(Enum):
    """What a step's length is chosen for."""

    NONE = auto()
    """The deadline."""
    SHARED = auto()
    """A backlog, while other callers need short steps."""
    BACKLOG = auto()
    """Throughput alone."""


class StepSize:
    """What one pool has learnt about its steps, and how large that lets the next one be."""

    def __init__(
        self,
        settings: Settings,
        facts: ModelFacts,
        timings: Sequence[Timing],
        token_bytes: int,
        now_s: float,
    ) -> None:
        self.calibrated = bool(timings)
        """False if the cost began as a guess, because the model is not probed or refused to be."""
        self.cost = CostModel(timings or _GUESS)
        self._token_bytes = token_bytes
        self._proven_work = min((work for work, _ in timings), default=0)
        self._memory_ceiling = math.inf
        self._measured_s = now_s
        points = settings[keys.MAX_BATCH_POINTS]
        self._fixed_work = points and max(1, points // facts.patch_points)
        self._limit_s = settings.timeout_s / 2
        self._deadline_s = min(settings.deadline_s, self._limit_s)
        longest_s = min(settings.timeout_s / 10, settings.longest_wait_s / 4)
        self._longest_s = max(self._deadline_s, longest_s)
        self._full_work = 1
        self._contended = False
        """Other processes want its cores, so its steps' times say little about their sizes."""

    @property
    def token_s(self) -> float:
        """The time per token in a step as large as the last one could have been."""
        return self.cost.seconds(self._full_work) / self._full_work

    def is_stale(self, at_s: float) -> bool:
        return at_s - self._measured_s > _FRESH_S

    def choose(self, pressure: Pressure, activation_bytes: int) -> int:
        """Return the most work that the next step may hold."""
        work = self._fixed_work
        if not work:
            fits_time = self.cost.work_within(self._step_seconds(pressure))
            fits_memory = activation_bytes // self._token_bytes
            work = min(fits_time, fits_memory)
        self._full_work = max(1, int(min(work, self._memory_ceiling)))
        return self._full_work

    def _step_seconds(self, pressure: Pressure) -> float:
        overhead_s = self.cost.overhead_s
        if self._contended:
            overhead_s = max(overhead_s, self.cost.seconds(_LEAST_CPU_OVERHEAD) - overhead_s)
        step_s = self._deadline_s
        if pressure is Pressure.SHARED:
            step_s = max(step_s, _OVERHEADS_IF_SHARED * overhead_s)
        elif pressure is Pressure.BACKLOG:
            step_s = max(_BACKLOG_DEADLINES * step_s, _OVERHEADS_IF_ALONE * overhead_s)
        return min(step_s, self._longest_s)

    def observe(self, work: int, seconds: float, contended: bool, now_s: float) -> None:
        self._contended = contended
        if self.is_stale(now_s - seconds):
            self.cost.discount_history()
        self._measured_s = now_s
        self._memory_ceiling *= _CEILING_RECOVERY
        self.cost.observe(work, seconds)

    def ran_out_of_memory(self, work: int) -> int:
        """Halve the cap, and return it."""
        self._memory_ceiling = cap = max(1, work // 2)
        return cap

    def too_large(self, footprint: Footprint, working_bytes: int) -> str | None:
        """Return why this could not run even alone, or None if it could."""
        largest = max(footprint.passes)
        if not self.calibrated or largest <= self._proven_work:
            return None
        if (step_s := self.cost.seconds(largest / footprint.slices)) > self._limit_s:
            return (
                f"one step would take about {step_s:.1f} s, and the limit is {self._limit_s:g} s, "
                f"half of {keys.TIMEOUT}."
            )
        if (needed := largest * self._token_bytes + footprint.held_bytes) > working_bytes:
            return (
                f"it needs about {size_text(needed)}, and {keys.RATIO} leaves this model "
                f"{size_text(working_bytes)}."
            )
        return None
