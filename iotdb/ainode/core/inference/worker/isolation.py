"""Runs steps so that a job which fails takes no other with it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..api import Batch, Footprint
from ..api.errors import describe
from ..api.plan import checked_footprint
from ..batching import Batcher
from ..batching.ranges import WrongOutcomes
from .messages import Failure, Outcome

_log = logging.getLogger(__name__)

_OUT_OF_MEMORY = ("out of memory", "allocate memory", "alloc_failed")


@dataclass
class IsolatedStep:
    max_work: int
    outcomes: list[Outcome] = field(default_factory=list)
    splits: int = 0
    out_of_memory: bool = False
    error: str | None = None
    """The last exception that was not for memory."""


class Isolation:
    """Holds a pool's jobs. A failed step is retried in halves until only the culprits fail."""

    def __init__(self, batcher: Batcher, give_back: Callable[[], None]) -> None:
        self._batcher = batcher
        self._give_back = give_back
        self._jobs: dict[int, Batch] = {}
        self._suspects: set[int] = set()
        """Jobs whose answer was thrown away. They begin again, and stay alone to the end."""

    def add(self, jobs: Mapping[int, Batch]) -> None:
        """Each is held until it ends or is released."""
        self._jobs.update(jobs)

    def run(self, ids: Sequence[int], max_work: int) -> IsolatedStep:
        step = IsolatedStep(max_work)
        step.outcomes = self._run(ids, step)
        for index, job_id in enumerate(ids):
            if not isinstance(outcome := step.outcomes[index], Footprint):
                self._forget(job_id)
            elif job_id in self._suspects:
                step.outcomes[index] = replace(outcome, key=None)
        return step

    def release(self, job_id: int) -> None:
        """Of any id, since a step may have been interrupted anywhere."""
        if job_id in self._jobs:
            self._drop_state(job_id)
        self._forget(job_id)

    def _forget(self, job_id: int) -> None:
        self._jobs.pop(job_id, None)
        self._suspects.discard(job_id)

    def _drop_state(self, job_id: int) -> None:
        try:
            self._batcher.release_batch(job_id, self._jobs[job_id])
        except Exception:
            _log.exception("The batcher could not release a request")

    def _run(self, ids: Sequence[int], step: IsolatedStep) -> list[Outcome]:
        jobs = {job_id: self._jobs[job_id] for job_id in ids}
        returned = None
        try:
            returned = list(self._batcher.step_batches(jobs, step.max_work))
            if len(returned) != len(ids):
                raise ValueError(f"{len(returned)} answers came back for {len(ids)} jobs")
            outcomes = list(map(self._check, jobs.values(), returned))
        except Exception as error:
            reason = describe(error)
            exhausted = _is_out_of_memory(error)
            has_advanced = returned is not None or isinstance(error, WrongOutcomes)
        else:
            for index in _not_finite(outcomes):
                outcomes[index] = self._retry(ids[index], len(ids), step)
            return outcomes
        # Outside the handler, whose traceback would keep the failed step's tensors alive.
        if exhausted:
            step.out_of_memory = True
            self._give_back()
        else:
            step.error = reason
        if len(ids) == 1:
            return [self._fail(ids[0], reason)]
        if has_advanced:
            for job_id in ids:
                self._suspect(job_id)
        step.splits += 1
        middle = len(ids) // 2
        return self._run(ids[:middle], step) + self._run(ids[middle:], step)

    def _check(self, batch: Batch, outcome: object) -> Outcome:
        if isinstance(outcome, Footprint):
            return checked_footprint(outcome)
        answer = np.asarray(outcome, np.float64)
        expected = batch.answer_shape
        if answer.ndim != 2 or (
            answer.shape != expected and self._batcher.model.facts.fills_horizon
        ):
            raise ValueError(f"an answer has the shape {answer.shape}, not {expected}")
        return answer

    def _retry(self, job_id: int, batch_size: int, step: IsolatedStep) -> Outcome:
        """A neighbour may have spread its NaN."""
        if batch_size == 1:
            return self._fail(job_id, "its answer to this input holds NaN or infinity")
        step.splits += 1
        self._suspect(job_id)
        return self._run([job_id], step)[0]

    def _suspect(self, job_id: int) -> None:
        self._drop_state(job_id)
        self._suspects.add(job_id)

    def _fail(self, job_id: int, reason: str) -> Failure:
        if len(batch := self._jobs[job_id]) == 1:
            _log.warning("%s failed on a request: %s", batch.params.model_id, reason)
        self._drop_state(job_id)
        return Failure(reason)


def _not_finite(outcomes: Sequence[Outcome]) -> list[int]:
    answers = {
        index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, np.ndarray)
    }
    if not answers or np.isfinite(np.concatenate(list(answers.values()), axis=None)).all():
        return []
    return [index for index, answer in answers.items() if not np.isfinite(answer).all()]


def _is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(words in text for words in _OUT_OF_MEMORY)
