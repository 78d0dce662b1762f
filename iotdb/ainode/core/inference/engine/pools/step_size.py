"""Chooses how much work a pool's next step may hold.

A limit on series alone would not do, since a step cannot be interrupted: a single call would wait
many seconds behind a fleet's. One fixed length would not do either, since a slow model would spend
a backlog on its overhead. Only time and memory limit a step: on the models that we measured, the
time per token never rose with the size of the batch.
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

# A pool that is not calibrated starts from this (tokens, seconds), until its steps correct it.
_GUESSED_TIMINGS = ((256, 0.05),)
# A measurement that is older than this is not trusted to refuse a call.
_STALE_AFTER_S = 5
# Running out of memory halves the cap on a step's work. Each good step raises it by this factor.
_CEILING_RECOVERY = 1.02
# Behind a backlog, a step may last this many deadlines, unless other callers need short steps.
_BACKLOG_DEADLINES = 2
# Behind a backlog, a step also lasts at least this many times its overhead.
_OVERHEADS_IF_SHARED = 10
_OVERHEADS_IF_ALONE = 50
# However much a backlog lengthens steps, this many must fit in the timeout and in the longest wait.
_MIN_STEPS_PER_TIMEOUT = 10
_MIN_STEPS_PER_LONGEST_WAIT = 4
# A CPU reads a model's weights in about the time in which it computes this many tokens.
_MIN_CPU_OVERHEAD_WORK = 32


class Pressure(Enum):
    """The load on a pool, which decides how long its steps may be."""

    NONE = auto()
    """There is no backlog, so a step is kept within the deadline."""
    SHARED = auto()
    """There is a backlog, but other callers on the device need short steps."""
    BACKLOG = auto()
    """There is a backlog, and only throughput matters."""


class StepSize:
    """Chooses the size of one pool's steps, from what it has learnt of their time and memory."""

    def __init__(
        self,
        settings: Settings,
        facts: ModelFacts,
        timings: Sequence[Timing],
        token_bytes: int,
        now_s: float,
    ) -> None:
        self.calibrated = bool(timings)
        """False if the cost began as a guess, because calibration was skipped or failed."""
        self.cost = CostModel(timings or _GUESSED_TIMINGS)
        self._token_bytes = token_bytes
        self._proven_work = min((work for work, _ in timings), default=0)
        """Calibration has run a step of this size, so no smaller one is refused."""
        self._memory_ceiling = math.inf
        self._measured_s = now_s
        points = settings[keys.MAX_BATCH_POINTS]
        self._fixed_work = max(1, points // facts.patch_points) if points else None
        self._step_limit_s = settings.timeout_s / 2
        self._deadline_s = min(settings.deadline_s, self._step_limit_s)
        longest_s = min(
            settings.timeout_s / _MIN_STEPS_PER_TIMEOUT,
            settings.longest_wait_s / _MIN_STEPS_PER_LONGEST_WAIT,
        )
        self._longest_s = max(self._deadline_s, longest_s)
        self._full_work = 1
        """The limit that `choose` last returned."""
        self._contended = False
        """Whether other processes want its cores, so that step times say little about sizes."""

    @property
    def token_s(self) -> float:
        """The time per token in a step of the size that was last chosen."""
        return self.cost.seconds(self._full_work) / self._full_work

    def is_stale(self, at_s: float) -> bool:
        """Return whether the last measurement is too old to rely on at this time."""
        return at_s - self._measured_s > _STALE_AFTER_S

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
            # Step times are too noisy to show the overhead, so the weights' read time is its floor.
            overhead_s = max(overhead_s, self.cost.seconds(_MIN_CPU_OVERHEAD_WORK) - overhead_s)
        step_s = self._deadline_s
        if pressure is Pressure.SHARED:
            step_s = max(step_s, _OVERHEADS_IF_SHARED * overhead_s)
        elif pressure is Pressure.BACKLOG:
            step_s = max(_BACKLOG_DEADLINES * step_s, _OVERHEADS_IF_ALONE * overhead_s)
        return min(step_s, self._longest_s)

    def observe(self, work: int, seconds: float, contended: bool, now_s: float) -> None:
        """Learn from a step that succeeded."""
        self._contended = contended
        if self.is_stale(now_s - seconds):
            self.cost.discount_history()
        self._measured_s = now_s
        self._memory_ceiling *= _CEILING_RECOVERY
        self.cost.observe(work, seconds)

    def ran_out_of_memory(self, work: int) -> int:
        """Cap later steps at half of the work that did not fit, and return that cap."""
        cap = max(1, work // 2)
        self._memory_ceiling = cap
        return cap

    def why_too_large(self, footprint: Footprint, working_bytes: int) -> str | None:
        """Return why a request with this footprint cannot run even alone, or None if it can."""
        largest_pass = max(footprint.passes)
        if not self.calibrated or largest_pass <= self._proven_work:
            return None
        step_s = self.cost.seconds(largest_pass / footprint.slices)
        if step_s > self._step_limit_s:
            return (
                f"one step would take about {step_s:.1f} s, and the limit is "
                f"{self._step_limit_s:g} s, half of {keys.TIMEOUT}."
            )
        needed_bytes = largest_pass * self._token_bytes + footprint.held_bytes
        if needed_bytes > working_bytes:
            return (
                f"it needs about {size_text(needed_bytes)}, and {keys.RATIO} leaves this model "
                f"{size_text(working_bytes)}."
            )
        return None
