"""The engine's record of one open call."""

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
    """One call, from its arrival to its one reply.

    Each of its series is settled once, with an answer or an error. The series that need the model
    run as jobs. A job is a range of consecutive series, and its id is the ticket's id plus the
    index of the first.
    """

    options: Options
    batch: Batch
    """The call's series, cut to what the model reads."""

    def __init__(self, first_id: int, call: Call, reply: Reply, arrival_s: float) -> None:
        self.id = first_id
        self.call = call
        self.reply = reply
        self.arrival_s = arrival_s
        self.is_bulk = len(call.batch) > 1
        """Whether the call has more than one series."""
        self.device: str | None = None
        """The device on which it last ran."""
        self.compute_s = 0.0

    def begin(
        self,
        options: Options,
        batch: Batch,
        verdicts: list[Verdict],
        known_answers: dict[int, Series],
    ) -> None:
        """Start from these verdicts, and discard any earlier progress.

        `known_answers` holds answers by series index, with NaN in the rows that need the model.
        """
        self.options = options
        self.batch = batch
        self.verdicts = verdicts
        self._known_answers = known_answers
        self.jobs: dict[int, Job] = {}
        """The jobs that are queued or running, by id."""
        self.unsettled_count = len(verdicts)
        """The number of series that have neither an answer nor an error yet."""
        self._batches: dict[int, Batch] = {}
        self._crash_counts: dict[int, int] = {}
        self._forecasts: Ragged | None = None
        self._failures: dict[int, InferenceError] = {}
        # Usually every series needs the model, and this check is faster than the loop below.
        if self.is_bulk and set(map(type, verdicts)) == {Footprint}:
            return
        for index, verdict in enumerate(verdicts):
            if not isinstance(verdict, Footprint):
                self.unsettled_count -= 1
                if verdict is not None:
                    self._failures[index] = verdict

    def refuse_series(self, errors: dict[int, InferenceError]) -> None:
        """Fail the series at these indices, and begin the others again."""
        verdicts = [errors.get(index, verdict) for index, verdict in enumerate(self.verdicts)]
        self.begin(self.options, self.batch, verdicts, self._known_answers)

    def total_work(self) -> int:
        """Return the work of all the series that need the model, in tokens."""
        return sum([cost.total_work for cost in self.verdicts if isinstance(cost, Footprint)])

    def new_job(self, start: int, stop: int, queued_s: float) -> Job:
        """Create the job for the first pass of the series from `start` up to `stop`."""
        job_id = self.id + start
        footprints = cast("list[Footprint]", self.verdicts)
        if not self.is_bulk:
            self._batches[job_id] = self.batch
            return self._register_job(job_id, queued_s, footprints[0], None)
        self._batches[job_id] = self.batch.slice(start, stop)
        return self._register_job(job_id, queued_s, sum_footprints(footprints[start:stop]), None)

    def continue_job(self, job: Job, footprint: Footprint, pool: int, now_s: float) -> Job:
        """Create the job for the next step of one that the pool has started."""
        return self._register_job(job.id, now_s, footprint, pool)

    def restart_job(self, job: Job, series_per_job: int | None = None) -> list[Job]:
        """Replace a job with new ones that start from the first pass, and keep its queue position.

        Without `series_per_job`, its series stay together.
        """
        indices = self._series_indices(job)
        size = series_per_job or len(indices)
        starts = indices[::size]
        queued_s = min(job.arrival_s, self.arrival_s)
        if self._crash_counts.get(job.id):
            # Any part of a job that was running at a crash may be the cause.
            self._crash_counts |= {self.id + start: 1 for start in starts}
        return [self.new_job(start, min(start + size, indices.stop), queued_s) for start in starts]

    def count_crash(self, job: Job) -> int:
        """Record that a pool died while it ran this job. Return how often that has happened."""
        self._crash_counts[job.id] = self._crash_counts.get(job.id, 0) + 1
        return self._crash_counts[job.id]

    def batch_of(self, job: Job) -> Batch:
        """Return the job's series."""
        return self._batches[job.id]

    def record_step(self, device: str, seconds: float) -> None:
        """Record that the call took part in a step of this length, for the metrics."""
        self.device = device
        self.compute_s += seconds

    def record_answer(self, job: Job, values: Series) -> None:
        """Settle the job's series with these forecasts, or fail them if the shape is wrong."""
        if self.is_bulk:
            destination = self._forecast_view(self._series_indices(job))
            if values.shape != destination.shape:
                reason = (
                    f"Model {self.call.model_id} failed: its answer has the shape {values.shape}, "
                    f"not {destination.shape}."
                )
                self.record_failure(job, InferenceError(reason))
                return
            destination[:] = values
        else:
            self._forecasts = Ragged.single(values)
        self._settle(job)

    def record_failure(self, job: Job, error: InferenceError) -> None:
        """Settle the job's series with this error."""
        self._failures.update(dict.fromkeys(self._series_indices(job), error))
        self._settle(job)

    def answer(self) -> Answer:
        """Return the answer to the call. Every series must be settled."""
        for index, known in self._known_answers.items():
            if not self.is_bulk and self.verdicts[0] is None:
                self._forecasts = Ragged.single(known)
            elif index not in self._failures:
                np.copyto(self._forecast_table()[index], known, where=~np.isnan(known))
        return Answer(self._forecast_table(), self._failures)

    def _register_job(
        self, job_id: int, queued_s: float, footprint: Footprint, pool: int | None
    ) -> Job:
        if job_id in self._crash_counts:
            # A job that was running at a crash runs alone, so that a second crash names the cause.
            footprint = replace(footprint, key=None)
        self.jobs[job_id] = Job(job_id, queued_s, footprint, self.options.priority, pool)
        return self.jobs[job_id]

    def _series_indices(self, job: Job) -> range:
        start = job.id - self.id
        return range(start, start + len(self._batches[job.id]))

    def _settle(self, job: Job) -> None:
        del self.jobs[job.id]
        self.unsettled_count -= len(self._batches.pop(job.id))

    def _forecast_table(self) -> Ragged:
        """Return the forecasts of all series, which start as NaN."""
        if self._forecasts is None:
            values = np.full(self.batch.answer_shape, np.nan)
            self._forecasts = Ragged(values, self.batch.future.offsets)
        return self._forecasts

    def _forecast_view(self, series: range) -> Series:
        """Return a writable view of these series' forecasts."""
        table = self._forecast_table()
        return table.values[:, table.offsets[series.start] : table.offsets[series.stop]]
