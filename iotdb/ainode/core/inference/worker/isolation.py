"""Runs steps so that a job which fails takes no other with it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..api import Footprint
from ..api.batch import Piece
from ..api.errors import describe
from ..api.plan import checked_footprint
from ..batching import Batcher
from ..batching.runner import runner_for
from .messages import Failure, Outcome

_log = logging.getLogger(__name__)

_OUT_OF_MEMORY = ("out of memory", "allocate memory", "alloc_failed")


@dataclass
class IsolatedStep:
    max_work: int
    outcomes: list[Outcome] = field(default_factory=list)
    splits: int = 0
    out_of_memory: bool = False


class Isolation:
    """A failed batch is retried in halves until only the culprits fail."""

    def __init__(self, batcher: Batcher, give_back: Callable[[], None]) -> None:
        self._runner, self._give_back = runner_for(batcher), give_back
        self._fills_horizon = batcher.model.facts.fills_horizon
        self._suspects: set[int] = set()
        """Jobs whose answer was thrown away. They begin again, and stay alone to the end."""

    def run(self, pieces: Sequence[Piece], max_work: int) -> IsolatedStep:
        step = IsolatedStep(max_work)
        step.outcomes = self._run(pieces, step)
        for index, piece in enumerate(pieces if self._suspects else ()):
            if not isinstance(outcome := step.outcomes[index], Footprint):
                self._suspects.discard(piece.id)
            elif piece.id in self._suspects:
                step.outcomes[index] = replace(outcome, key=None)
        return step

    def release(self, piece_id: int) -> None:
        self._suspects.discard(piece_id)
        try:
            self._runner.release(piece_id)
        except Exception:
            _log.exception("The batcher could not release a request")

    def _run(self, pieces: Sequence[Piece], step: IsolatedStep) -> list[Outcome]:
        returned = None
        try:
            returned = list(self._runner.step(pieces, step.max_work))
            if len(returned) != len(pieces):
                raise ValueError(f"{len(returned)} answers came back for {len(pieces)} requests")
            outcomes = [self._check(*each) for each in zip(pieces, returned, strict=True)]
        except Exception as error:
            reason, exhausted = describe(error), _is_out_of_memory(error)
        else:
            for index in _not_finite(outcomes):
                outcomes[index] = self._retry(pieces[index], len(pieces), step)
            return outcomes
        # Outside the handler, whose traceback would keep the failed step's tensors alive.
        if exhausted:
            step.out_of_memory = True
            self._give_back()
        if len(pieces) == 1:
            return [self._fail(pieces[0], reason)]
        for piece in pieces if returned is not None else ():
            self._suspect(piece)
        step.splits += 1
        middle = len(pieces) // 2
        return self._run(pieces[:middle], step) + self._run(pieces[middle:], step)

    def _check(self, piece: Piece, outcome: object) -> Outcome:
        if isinstance(outcome, Footprint):
            return checked_footprint(outcome)
        answer = np.asarray(outcome, np.float64)
        expected = piece.batch.params.outputs, sum(piece.batch.horizons)
        if answer.ndim != 2 or (self._fills_horizon and answer.shape != expected):
            raise ValueError(f"an answer has the shape {answer.shape}, not {expected}")
        return answer

    def _retry(self, piece: Piece, batch_size: int, step: IsolatedStep) -> Outcome:
        """A neighbour may have spread its NaN."""
        if batch_size == 1:
            return self._fail(piece, "its answer to this input holds NaN or infinity")
        step.splits += 1
        self._suspect(piece)
        return self._run([piece], step)[0]

    def _suspect(self, piece: Piece) -> None:
        self.release(piece.id)
        self._suspects.add(piece.id)

    def _fail(self, piece: Piece, reason: str) -> Failure:
        if len(piece.batch) == 1:
            _log.warning("%s failed on a request: %s", piece.batch.params.model_id, reason)
        self.release(piece.id)
        return Failure(reason)


def _not_finite(outcomes: Sequence[Outcome]) -> list[int]:
    answers = {n: each for n, each in enumerate(outcomes) if isinstance(each, np.ndarray)}
    if not answers or np.isfinite(np.concatenate(list(answers.values()), axis=None)).all():
        return []
    return [index for index, answer in answers.items() if not np.isfinite(answer).all()]


def _is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(words in text for words in _OUT_OF_MEMORY)
