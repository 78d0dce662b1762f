from __future__ import annotations

from dataclasses import replace
from typing import TypeAlias, cast

import numpy as np

from ...api import Batch, Footprint, InferenceError, Job, Ragged, Series
from ...api.call import Answer, Call, Reply
from ...api.plan import sum_footprints
from ..options import Options

Verdict: TypeAlias = Footprint | InferenceError | None
"""What a series costs, or why it fails, or None if its answer is already known."""


class Ticket:
    """One call, from its arrival to its one reply. Each of its series is settled once.

    A job is a range of its series, and has the number of the first.
    """

    options: Options
    batch: Batch
    """Cut to what the model reads."""

    def __init__(self, first_id: int, call: Call, reply: Reply, arrival_s: float) -> None:
        self.id = first_id
        self.call = call
        self.reply = reply
        self.arrival_s = arrival_s
        self.bulk = len(call.batch) > 1
        self.device: str | None = None
        """Where it last ran."""
        self.compute_s = 0.0

    def begin(
        self, options: Options, batch: Batch, verdicts: list[Verdict], known: dict[int, Series]
    ) -> None:
        """Start afresh. `known` has answers by series, with NaN where the model is needed."""
        self.options = options
        self.batch = batch
        self.verdicts = verdicts
        self._known = known
        self.jobs: dict[int, Job] = {}
        """Those that are queued or running."""
        self.unsettled = len(verdicts)
        self._batches: dict[int, Batch] = {}
        self._crashes: dict[int, int] = {}
        self._forecasts: Ragged | None = None
        self._failures: dict[int, InferenceError] = {}
        # Usually every series needs the model, which this finds out sooner than the loop.
        if self.bulk and set(map(type, verdicts)) == {Footprint}:
            return
        for index, verdict in enumerate(verdicts):
            if not isinstance(verdict, Footprint):
                self.unsettled -= 1
                if verdict is not None:
                    self._failures[index] = verdict

    def refuse(self, errors: dict[int, InferenceError]) -> None:
        """Begin again without these series."""
        verdicts = [errors.get(index, verdict) for index, verdict in enumerate(self.verdicts)]
        self.begin(self.options, self.batch, verdicts, self._known)

    def whole_work(self) -> int:
        return sum([cost.total_work for cost in self.verdicts if isinstance(cost, Footprint)])

    def new_job(self, start: int, stop: int, since_s: float) -> Job:
        """At its first pass. One that has seen a pool die runs alone, so that the culprit shows."""
        job_id = self.id + start
        footprints = cast("list[Footprint]", self.verdicts)
        if not self.bulk:
            self._batches[job_id] = self.batch
            return self._job(job_id, since_s, footprints[0], None)
        self._batches[job_id] = self.batch.slice(start, stop)
        return self._job(job_id, since_s, sum_footprints(footprints[start:stop]), None)

    def continued(self, job: Job, footprint: Footprint, pool: int, now_s: float) -> Job:
        return self._job(job.id, now_s, footprint, pool)

    def again(self, job: Job, size: int | None = None) -> list[Job]:
        """Its series from their first pass and in their old place, this many to a job."""
        series = self._series_of(job)
        starts = series[:: size or len(series)]
        since_s = min(job.arrival_s, self.arrival_s)
        if self._crashes.get(job.id):
            self._crashes |= {self.id + start: 1 for start in starts}
        return [self.new_job(n, min(n + starts.step, series.stop), since_s) for n in starts]

    def count_crash(self, job: Job) -> int:
        """How often a pool has now died under it."""
        self._crashes[job.id] = self._crashes.get(job.id, 0) + 1
        return self._crashes[job.id]

    def batch_of(self, job: Job) -> Batch:
        return self._batches[job.id]

    def ran(self, device: str, seconds: float) -> None:
        self.device = device
        self.compute_s += seconds

    def answered(self, job: Job, values: Series) -> None:
        if not self.bulk:
            self._forecasts = Ragged.single(values)
        elif values.shape == (columns := self._columns(self._series_of(job))).shape:
            columns[:] = values
        else:
            reason = f"{self.call.model_id} gave {values.shape} values, not {columns.shape}."
            self.failed(job, InferenceError(reason))
            return
        self._settle(job)

    def failed(self, job: Job, error: InferenceError) -> None:
        self._failures.update(dict.fromkeys(self._series_of(job), error))
        self._settle(job)

    def answer(self) -> Answer:
        """Once every series is settled."""
        for index, known in self._known.items():
            if not self.bulk and self.verdicts[0] is None:
                self._forecasts = Ragged.single(known)
            elif index not in self._failures:
                np.copyto(self._table()[index], known, where=~np.isnan(known))
        return Answer(self._table(), self._failures)

    def _job(self, job_id: int, since_s: float, footprint: Footprint, pool: int | None) -> Job:
        if job_id in self._crashes:
            footprint = replace(footprint, key=None)
        self.jobs[job_id] = Job(job_id, since_s, footprint, self.options.priority, pool)
        return self.jobs[job_id]

    def _series_of(self, job: Job) -> range:
        return range(start := job.id - self.id, start + len(self._batches[job.id]))

    def _settle(self, job: Job) -> None:
        del self.jobs[job.id]
        self.unsettled -= len(self._batches.pop(job.id))

    def _table(self) -> Ragged:
        if self._forecasts is None:
            values = np.full(self.batch.answer_shape, np.nan)
            self._forecasts = Ragged(values, self.batch.future.offsets)
        return self._forecasts

    def _columns(self, series: range) -> Series:
        table = self._table()
        return table.values[:, table.offsets[series.start] : table.offsets[series.stop]]
