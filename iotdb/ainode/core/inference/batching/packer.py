"""Runs ranges of series together on one of our executors, a forward pass at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..api import Footprint, Request, Series
from ..api.batch import Batch, Piece
from ..api.ragged import spans, starts_of
from ..nn.executor import Cohort, Executor, Passed
from ..nn.facts import PackableFacts

_Pass = Generator[float, None, list[Passed]]


@dataclass(frozen=True)
class _Progress:
    """As of the last whole pass, and how far a paused one has come."""

    cohort: Cohort
    remaining: Footprint | None
    earlier: tuple[tuple[Series, list[int]], ...] = ()
    """(predicted, produced) of each pass."""
    paused: _Pass | None = None
    paused_share: float = 0.0


class Packer:
    """Pieces join and leave between passes. A pass too long for one step pauses between layers."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._progress: dict[int, _Progress] = {}

    def step(self, pieces: Sequence[Piece], max_work: float) -> Sequence[Series | Footprint]:
        before = [
            self._progress.get(piece.id) or _Progress(Cohort(piece.batch), piece.footprint)
            for piece in pieces
        ]
        first = before[0]
        if (
            len(pieces) == 1
            and first.remaining
            and (first.paused or first.remaining.work > max_work)
        ):
            return [self._step_slice(pieces[0], first, max_work)]
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index, progress in enumerate(before):
            groups[progress.cohort.key].append(index)
        members = [[before[index].cohort for index in group] for group in groups.values()]
        whole = self._executor.finish_pass([Cohort.join(each) for each in members])
        outcomes: dict[int, Series | Footprint] = {}
        for group, cohorts, passed in zip(groups.values(), members, whole, strict=True):
            for index, own in zip(group, passed.share_out(cohorts), strict=True):
                outcomes[index] = self._commit(pieces[index], before[index], own)
        return [outcomes[index] for index in range(len(pieces))]

    def release(self, piece_id: int) -> None:
        self._progress.pop(piece_id, None)

    def _step_slice(self, piece: Piece, before: _Progress, max_work: float) -> Series | Footprint:
        assert before.remaining
        work, *later = before.remaining.passes
        running = before.paused or self._executor.run_pass([before.cohort])
        # If a layer fails, the generator is spent and the pass must start again.
        self._progress[piece.id] = replace(before, paused=None, paused_share=0.0)
        share = before.paused_share
        try:
            while True:
                previous, share = share, next(running)
                if (2 * share - previous - before.paused_share) * work > max_work:
                    break
        except StopIteration as finished:
            return self._commit(piece, before, finished.value[0])
        self._progress[piece.id] = replace(before, paused=running, paused_share=share)
        left = max(1, round(work * (1 - share)))
        return replace(before.remaining, key=None, passes=(left, *later))

    def _commit(self, piece: Piece, before: _Progress, passed: Passed) -> Series | Footprint:
        earlier = *before.earlier, (passed.predicted, passed.produced)
        if passed.rest is None:
            self._progress.pop(piece.id, None)
            return _assemble(piece.batch, earlier) if before.earlier else passed.predicted
        assert before.remaining
        remaining = replace(before.remaining, passes=before.remaining.passes[1:])
        self._progress[piece.id] = _Progress(passed.rest, remaining, earlier)
        return remaining


class ExecutorPipeline:
    """Stands in for the pipeline on a host that has none for the model."""

    def __init__(self, facts: PackableFacts, executor: Executor) -> None:
        self._facts, self._executor = facts, executor

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        packer, answers = Packer(self._executor), {}
        pieces = [Piece(n, Batch.of(r), self._facts.footprint(r)) for n, r in enumerate(requests)]
        while running := [piece for piece in pieces if piece.id not in answers]:
            for piece, outcome in zip(running, packer.step(running, float("inf")), strict=True):
                if not isinstance(outcome, Footprint):
                    answers[piece.id] = outcome
        return [answers[piece.id] for piece in pieces]


def _assemble(batch: Batch, passes: Sequence[tuple[Series, list[int]]]) -> Series:
    """Each pass holds only the series that were still running."""
    horizons = np.array(batch.horizons)
    answer, filled = np.empty((batch.params.outputs, horizons.sum())), starts_of(horizons)
    ends = filled + horizons
    for predicted, produced in passes:
        running = filled < ends
        answer[:, spans(filled[running], np.array(produced))] = predicted
        filled[running] += produced
    return answer
