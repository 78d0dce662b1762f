"""Decides whether a start resumes an unfinished run, and which of its slices still count.

A start resumes a run of the same statement, --table, --where and time zone. It repeats the slices
that were open, those in which a device has come or gone, and those whose rows the target table has
lost. It begins a new run instead, and says why, if the old one cannot be trusted (`_why_invalid`),
is out of date (`_why_unwanted`), or had its target table emptied.
"""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from iotdb.ainode.core.inference.fleet.model_versions import MODEL_VERSIONS

from .job import FleetJob
from .progress import UnfinishedRun
from .slices import EndedSlice, find_shortfalls, was_emptied

_RESUME_WITHIN = pd.Timedelta(hours=12)
# An instant that lies further ahead than this comes from a clock that was wrong.
_CLOCK_TOLERANCE = pd.Timedelta(seconds=5)
# A job has a period once this many of the intervals between its runs are nearly the same.
_REGULAR_INTERVALS = 3
_PERIOD_TOLERANCE = 0.1
_SHORTEST_PERIOD = pd.Timedelta(seconds=50)


@dataclass(frozen=True)
class RunPlan:
    """The run that a start works on."""

    now: str
    number: int
    """The turn of the run's first start."""
    slices: list[EndedSlice] = field(default_factory=list)
    """Those that earlier starts have ended, and that need not be repeated."""
    notice: str = ""
    """Tells the user why earlier work is repeated."""

    def as_json(self) -> dict[str, Any]:
        """Return what marks a row of the progress table as this run's."""
        return {"now": self.now, "run": self.number}


def plan_run(
    job: FleetJob,
    unfinished: UnfinishedRun | None,
    turn: int,
    as_of: str | None = None,
    period_s: float | None = None,
) -> RunPlan:
    """Resume the unfinished run if it is still wanted and valid, or else begin a new one.

    A new run has the instant `as_of`, if that is given. `period_s` is how often the job runs.
    Without it, that is inferred from the earlier runs. Raises SqlFailure.
    """
    new_instant = as_of or job.now
    if not unfinished:
        return RunPlan(new_instant, turn)
    start = unfinished.start.detail
    reason = _why_invalid(job, unfinished) or _why_unwanted(job, unfinished, as_of, period_s)
    slices = [] if reason else _slices_with_the_same_devices(job, unfinished)
    if was_emptied(slices, job.target):
        reason = f"{job.target.name} has been emptied"
    if reason:
        notice = f"The unfinished run as of {start['now']} is not resumed: {reason}."
        return RunPlan(new_instant, turn, notice=notice)
    shortfalls = find_shortfalls(slices, job.devices, job.target)
    short = {shortfall.slice.devices for shortfall in shortfalls}
    notice = ""
    if short:
        count = sum(map(len, short))
        notice = f"{job.target.name} has lost rows of this run, so {count:,} devices are repeated."
    intact = [ended for ended in slices if ended.devices not in short]
    return RunPlan(start["now"], start["run"], intact, notice)


def _why_invalid(job: FleetJob, run: UnfinishedRun) -> str | None:
    start = run.start.detail
    if max(pd.Timestamp(start["now"]), run.start.time) > job.clock() + _CLOCK_TOLERANCE:
        return "IoTDB's clock was ahead at the time"
    if MODEL_VERSIONS not in start:
        return "an earlier release began it, and did not note the model's version"
    if start[MODEL_VERSIONS] != job.model_versions:
        return "a model has been replaced"
    if not job.target.is_readable:
        return f"its rows cannot be checked without the right to SELECT from {job.target.name}"
    return None


def _why_unwanted(
    job: FleetJob, run: UnfinishedRun, as_of: str | None, period_s: float | None
) -> str | None:
    instant = pd.Timestamp(run.start.detail["now"])
    if job.is_alert:
        return "a job that looks for anomalies always runs as of the present"
    if as_of and instant > pd.Timestamp(as_of):
        return f"the run as of {as_of} comes first"
    last_progress = max([instant, *(row.time for row in run.slices)])
    if job.clock() - last_progress > _RESUME_WITHIN:
        return f"it has made no progress for {_RESUME_WITHIN // pd.Timedelta(hours=1)} hours"
    period = pd.Timedelta(seconds=period_s) if period_s else _usual_period(run.recent_instants)
    if period and period <= _RESUME_WITHIN and job.clock() - instant > period / 2:
        return f"the job runs every {period.total_seconds():,.0f} s, so a newer run is due"
    return None


def _usual_period(instants: list[pd.Timestamp]) -> pd.Timedelta | None:
    """Return the interval at which a timer starts the job. Starts by hand have none."""
    intervals = [later - earlier for earlier, later in itertools.pairwise(instants)]
    if not intervals:
        return None
    period = statistics.median_low(intervals)
    regular = sum(abs(interval - period) <= _PERIOD_TOLERANCE * period for interval in intervals)
    return period if regular >= _REGULAR_INTERVALS and period >= _SHORTEST_PERIOD else None


def _slices_with_the_same_devices(job: FleetJob, run: UnfinishedRun) -> list[EndedSlice]:
    """Return the slices in which no device has come or gone. Of two that overlap, the later."""
    slices = []
    covered = set[int]()
    for row in run.slices:
        ended = EndedSlice.from_json(row.detail, job.devices)
        if ended and covered.isdisjoint(ended.devices):
            slices.append(ended)
            covered.update(ended.devices)
    return slices
