"""Runs batches of series together on one of our executors, a forward pass at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..api import Batch, Footprint, ModelFacts, Ragged, Request, Series
from ..api.ragged import spans
from .executor import DecodeGroup, Executor, PassResult
from .facts import packable


@dataclass(frozen=True)
class _Job:
    """A batch as of its last whole pass, and how far a paused pass has come."""

    first_id: int
    batch: Batch
    unfinished: DecodeGroup
    predicted: tuple[Ragged, ...] = ()
    """The result of each pass so far, which holds only the series that were still running."""
    footprint: Footprint | None = None
    """Of all its passes. It is worked out only when needed."""
    paused: Generator[float, None, list[PassResult]] | None = None
    paused_share: float = 0.0

    @property
    def ids(self) -> range:
        return range(self.first_id, self.first_id + len(self.batch))

    def slice(self, start: int, stop: int) -> _Job:
        """Some of its series, as a job of their own. A paused pass begins again."""
        left = np.array(self.batch.horizons)
        predicted = []
        for part in self.predicted:
            running = left > 0
            predicted.append(part.slice(running[:start].sum(), running[:stop].sum()))
            left[running] -= part.lengths
        running = left > 0
        unfinished = self.unfinished.slice(running[:start].sum(), running[:stop].sum())
        batch = self.batch.slice(start, stop)
        return _Job(self.first_id + start, batch, unfinished, tuple(predicted))


class Packer:
    """Jobs join and leave between passes. A pass too long for one step pauses between layers."""

    def __init__(self, executor: Executor, price: Callable[[int, Batch], Footprint]) -> None:
        """`price` gives the footprint of a batch, from the id of its first series and the batch."""
        self.executor = executor
        self._price = price
        self._started: dict[int, _Job] = {}
        """By the id of each series, since a later step may bring only some of a job's series."""

    def step(self, batches: Mapping[int, Batch], max_work: float) -> list[Series | Footprint]:
        """Run one pass for each batch, as `Batcher.step_batches` describes."""
        jobs = [self._find_job(first_id, batch) for first_id, batch in batches.items()]
        if len(jobs) == 1 and jobs[0].unfinished:
            return [self._step_alone(jobs[0], max_work)]
        jobs_by_key: defaultdict[Hashable, list[_Job]] = defaultdict(list)
        for job in jobs:
            if job.unfinished:
                jobs_by_key[job.unfinished.key].append(job)
        results = self._run_together(list(jobs_by_key.values())) if jobs_by_key else {}
        return [self._commit(job, results.get(job.first_id)) for job in jobs]

    def release(self, series_id: int) -> None:
        self._started.pop(series_id, None)

    def _find_job(self, first_id: int, batch: Batch) -> _Job:
        job = self._started.get(first_id)
        if job is None or first_id + len(batch) > job.ids.stop:
            return _Job(first_id, batch, DecodeGroup(batch))
        if len(batch) == len(job.batch):
            return job
        start = first_id - job.first_id
        return job.slice(start, start + len(batch))

    def _run_together(self, alike_jobs: Sequence[Sequence[_Job]]) -> dict[int, PassResult]:
        """Each list of jobs forms one decode group. Returns each job's result, by its first id."""
        parts = [[job.unfinished for job in jobs] for jobs in alike_jobs]
        joined_results = self.executor.finish_pass(list(map(DecodeGroup.concat, parts)))
        results = {}
        for jobs, groups, joined in zip(alike_jobs, parts, joined_results, strict=True):
            for job, result in zip(jobs, joined.split(groups), strict=True):
                results[job.first_id] = result
        return results

    def _step_alone(self, job: _Job, max_work: float) -> Series | Footprint:
        job = self._priced(job)
        remaining = _remaining(job)
        if not job.paused and remaining.work <= max_work:
            (result,) = self.executor.finish_pass([job.unfinished])
            return self._commit(job, result)
        running = job.paused or self.executor.run_pass([job.unfinished])
        # If a layer fails, the generator is spent and the pass must start again.
        self._keep(replace(job, paused=None, paused_share=0.0))
        share = job.paused_share
        try:
            while True:
                previous_share = share
                share = next(running)
                # The next layer is taken to cost as much as the last one.
                share_after_next = 2 * share - previous_share
                if (share_after_next - job.paused_share) * remaining.work > max_work:
                    break
        except StopIteration as finished:
            return self._commit(job, finished.value[0])
        self._keep(replace(job, paused=running, paused_share=share))
        work_left = max(1, round(remaining.work * (1 - share)))
        return replace(remaining, key=None, passes=(work_left, *remaining.passes[1:]))

    def _commit(self, job: _Job, result: PassResult | None) -> Series | Footprint:
        """There is no result for a slice whose series had all finished in earlier passes."""
        predicted = (*job.predicted, result.predicted) if result else job.predicted
        if result and result.unfinished:
            footprint = self._priced(job).footprint
            job = _Job(job.first_id, job.batch, result.unfinished, predicted, footprint)
            self._keep(job)
            return _remaining(job)
        if job.first_id in self._started:
            for series_id in job.ids:
                self.release(series_id)
        return _assemble(job.batch, predicted)

    def _priced(self, job: _Job) -> _Job:
        if job.footprint:
            return job
        footprint = self._price(job.first_id, job.batch)
        return _Job(job.first_id, job.batch, job.unfinished, job.predicted, footprint)

    def _keep(self, job: _Job) -> None:
        self._started.update(dict.fromkeys(job.ids, job))


class ExecutorPipeline:
    """Stands in for the pipeline on a host that has none for the model."""

    def __init__(self, facts: ModelFacts, executor: Executor) -> None:
        self._facts = packable(facts)
        self._executor = executor

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        packer = Packer(self._executor, lambda index, _: self._facts.footprint(requests[index]))
        running = dict(enumerate(map(Batch.from_request, requests)))
        answers = {}
        while running:
            for index, outcome in zip(list(running), packer.step(running, math.inf), strict=True):
                if not isinstance(outcome, Footprint):
                    answers[index] = outcome
                    del running[index]
        return [answers[index] for index in range(len(requests))]


def _remaining(job: _Job) -> Footprint:
    assert job.footprint
    if not job.predicted:
        return job.footprint
    return replace(job.footprint, passes=job.footprint.passes[len(job.predicted) :])


def _assemble(batch: Batch, predicted: Sequence[Ragged]) -> Series:
    """Put the results of all passes end to end, for each series."""
    if len(predicted) == 1:
        return predicted[0].values
    answer = np.empty(batch.answer_shape)
    filled = np.array(batch.future.offsets[:-1])
    ends = np.array(batch.future.offsets[1:])
    for part in predicted:
        running = filled < ends
        lengths = np.array(part.lengths, np.int64)
        answer[:, spans(filled[running], lengths)] = part.values
        filled[running] += lengths
    return answer
