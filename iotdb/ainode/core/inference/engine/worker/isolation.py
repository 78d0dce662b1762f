"""Runs one step so that a request which fails takes no other with it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import numpy as np

from ...api import Footprint, Request
from ...api.errors import describe
from ...batching import Batcher
from ..messages import Failure, Outcome

_log = logging.getLogger(__name__)


class IsolatedStep:
    """A failed batch is retried in halves until only the culprits fail."""

    def __init__(self, batcher: Batcher, max_work: int, give_back: Callable[[], None]) -> None:
        self._batcher, self._max_work, self._give_back = batcher, max_work, give_back
        self.splits = 0
        self.out_of_memory = False

    def run(self, requests: Sequence[Request]) -> list[Outcome]:
        try:
            outcomes = list(self._batcher.step(requests, self._max_work))
            if len(outcomes) != len(requests):
                raise ValueError(f"{len(outcomes)} answers came back for {len(requests)} requests")
            checked = [self._check(*each) for each in zip(requests, outcomes, strict=True)]
        except Exception as error:
            reason, exhausted = describe(error), _is_out_of_memory(error)
        else:
            return [
                self._retry(request, len(requests)) if outcome is None else outcome
                for request, outcome in zip(requests, checked, strict=True)
            ]
        # Outside the handler, whose traceback would keep the failed step's tensors alive.
        if exhausted:
            self.out_of_memory = True
            self._give_back()
        if len(requests) == 1:
            return [self._fail(requests[0], reason)]
        self.splits += 1
        middle = len(requests) // 2
        return self.run(requests[:middle]) + self.run(requests[middle:])

    def _check(self, request: Request, outcome: object) -> Outcome | None:
        """None for an answer that is not finite."""
        if isinstance(outcome, Footprint):
            if not outcome.passes:
                raise ValueError("an unfinished request has no passes left")
            return outcome
        answer = np.asarray(outcome, np.float64)
        expected = request.targets, request.horizon
        if answer.ndim != 2 or (
            self._batcher.model.facts.fills_horizon and answer.shape != expected
        ):
            raise ValueError(f"an answer has the shape {answer.shape}, not {expected}")
        return answer if np.isfinite(answer).all() else None

    def _retry(self, request: Request, batch_size: int) -> Outcome:
        """A neighbour may have spread its NaN."""
        if batch_size == 1:
            return self._fail(request, "its answer to this input holds NaN or infinity")
        self.splits += 1
        return self.run([request])[0]

    def _fail(self, request: Request, reason: str) -> Failure:
        _log.warning("%s failed on a request: %s", request.model_id, reason)
        release(self._batcher, request.id)
        return Failure(reason)


def release(batcher: Batcher, request_id: int) -> None:
    try:
        batcher.release(request_id)
    except Exception:
        _log.exception("The batcher could not release a request")


def _is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or "out of memory" in text or "allocate memory" in text
