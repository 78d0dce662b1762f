from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..api import Footprint, ModelFacts, Request, Series
from .base import Batcher
from .model import Model
from .models.packable import PackableFacts


@dataclass(frozen=True)
class _Progress:
    state: Any
    """The executor's state after the last whole pass."""
    remaining: Footprint
    """As of the last whole pass."""
    paused: Generator[float, None, list[Any]] | None = None
    paused_share: float = 0.0


class PackedBatcher(Batcher):
    """Runs any lengths and horizons together with no padding, on our own executor.

    A step is one forward pass, so requests join and leave between passes. A pass too long for one
    step pauses between layers.
    """

    def __init__(self, model: Model) -> None:
        from .executors.registry import open_executor

        super().__init__(model)
        self._executor = open_executor(model.facts, model.folder, model.device)
        self._progress: dict[int, _Progress] = {}

    @classmethod
    def footprint(cls, facts: ModelFacts, request: Request) -> Footprint:
        if not isinstance(facts, PackableFacts):
            raise TypeError("this model has no packed executor")
        return Footprint(
            key=(),
            rows=request.targets,
            passes=facts.passes(request),
            held_bytes=facts.held_bytes(request),
            slices=facts.layers,
        )

    def step(self, requests: Sequence[Request], max_work: int) -> Sequence[Series | Footprint]:
        before = [self._progress.get(request.id) or self._begin(request) for request in requests]
        if len(requests) == 1 and (before[0].paused or before[0].remaining.work > max_work):
            return [self._step_slice(requests[0], before[0], max_work)]
        states = self._executor.finish_pass([progress.state for progress in before])
        return [self._commit(*each) for each in zip(requests, before, states, strict=True)]

    def release(self, request_id: int) -> None:
        self._progress.pop(request_id, None)

    def _begin(self, request: Request) -> _Progress:
        return _Progress(self._executor.begin(request), self.footprint(self.model.facts, request))

    def _step_slice(self, request: Request, before: _Progress, max_work: int) -> Series | Footprint:
        work, *later = before.remaining.passes
        running = before.paused or self._executor.run_pass([before.state])
        # If a layer fails, the generator is spent and the pass must start again.
        self._progress[request.id] = _Progress(before.state, before.remaining)
        share = before.paused_share
        try:
            while True:
                previous, share = share, next(running)
                if (2 * share - previous - before.paused_share) * work > max_work:
                    break
        except StopIteration as finished:
            return self._commit(request, before, finished.value[0])
        self._progress[request.id] = replace(before, paused=running, paused_share=share)
        left = max(1, round(work * (1 - share)))
        return replace(before.remaining, key=None, passes=(left, *later))

    def _commit(self, request: Request, before: _Progress, state: Any) -> Series | Footprint:
        later = before.remaining.passes[1:]
        if not later:
            self.release(request.id)
            return self._executor.answer(state)
        remaining = replace(before.remaining, passes=later)
        self._progress[request.id] = _Progress(state, remaining)
        return remaining
