"""Runs ranges of series together on one of our executors, a forward pass at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..api import Footprint, ModelFacts, Request, Series
from ..api.batch import Batch
from ..api.ragged import spans, starts_of
from ..nn.executor import Cohort, Executor, PassResult
from ..nn.facts import packable

_Pass = Generator[float, None, list[PassResult]]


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
    """Jobs join and leave between passes. A pass too long for one step pauses between layers."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self._progress: dict[int, _Progress] = {}

    def step(
        self, jobs: Mapping[int, Batch], footprints: Mapping[int, Footprint], max_work: float
    ) -> list[Series | Footprint]:
        """A job needs a footprint only if it takes several passes, or is to pause within one."""
        before = {
            job_id: self._progress.get(job_id) or _Progress(Cohort(batch), footprints.get(job_id))
            for job_id, batch in jobs.items()
        }
        if len(jobs) == 1:
            ((job_id, own),) = before.items()
            if own.remaining and (own.paused or own.remaining.work > max_work):
                return [self._step_slice(job_id, jobs[job_id], own, max_work)]
        groups: defaultdict[Hashable, dict[int, Cohort]] = defaultdict(dict)
        for job_id, progress in before.items():
            groups[progress.cohort.key][job_id] = progress.cohort
        members = [list(group.values()) for group in groups.values()]
        results = self.executor.finish_pass([Cohort.join(cohorts) for cohorts in members])
        outcomes = {
            job_id: self._commit(job_id, jobs[job_id], before[job_id], own)
            for group, cohorts, result in zip(groups.values(), members, results, strict=True)
            for job_id, own in zip(group, result.share_out(cohorts), strict=True)
        }
        return [outcomes[job_id] for job_id in jobs]

    def release(self, job_id: int) -> None:
        self._progress.pop(job_id, None)

    def _step_slice(
        self, job_id: int, batch: Batch, before: _Progress, max_work: float
    ) -> Series | Footprint:
        assert before.remaining
        work, *later = before.remaining.passes
        running = before.paused or self.executor.run_pass([before.cohort])
        # If a layer fails, the generator is spent and the pass must start again.
        self._progress[job_id] = replace(before, paused=None, paused_share=0.0)
        share = before.paused_share
        try:
            while True:
                previous, share = share, next(running)
                if (2 * share - previous - before.paused_share) * work > max_work:
                    break
        except StopIteration as finished:
            return self._commit(job_id, batch, before, finished.value[0])
        self._progress[job_id] = replace(before, paused=running, paused_share=share)
        left = max(1, round(work * (1 - share)))
        return replace(before.remaining, key=None, passes=(left, *later))

    def _commit(
        self, job_id: int, batch: Batch, before: _Progress, result: PassResult
    ) -> Series | Footprint:
        earlier = *before.earlier, (result.predicted, result.produced)
        if result.rest is None:
            self._progress.pop(job_id, None)
            return _assemble(batch, earlier) if before.earlier else result.predicted
        assert before.remaining
        remaining = replace(before.remaining, passes=before.remaining.passes[1:])
        self._progress[job_id] = _Progress(result.rest, remaining, earlier)
        return remaining


class ExecutorPipeline:
    """Stands in for the pipeline on a host that has none for the model."""

    def __init__(self, facts: ModelFacts, executor: Executor) -> None:
        self._facts, self._executor = packable(facts), executor

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        packer, answers = Packer(self._executor), dict[int, Series]()
        jobs = dict(enumerate(map(Batch.of, requests)))
        footprints = dict(enumerate(map(self._facts.footprint, requests)))
        while running := {n: batch for n, batch in jobs.items() if n not in answers}:
            outcomes = zip(running, packer.step(running, footprints, float("inf")), strict=True)
            answers |= {n: each for n, each in outcomes if not isinstance(each, Footprint)}
        return [answers[n] for n in jobs]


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
