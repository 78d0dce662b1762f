from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from ..api import Footprint, Plan
from ..api.batch import Batch, Params
from ..worker.messages import Step, Stepped
from .ticket import Part


@dataclass(slots=True)
class Flight:
    """A step that a pool has been sent and has not reported on."""

    plan: Plan
    parts: list[Part]
    backlogged: bool
    """Whether it left other requests in the queue."""
    found_it_idle: bool
    at_cap: bool
    """Whether it is as large as the pool allows, and so says something about that cap."""
    series: int = field(init=False)
    work: int = field(init=False)
    held_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.series = sum([len(part.batch.points) for part in self.parts])
        self.work = sum([part.footprint.passes[0] for part in self.parts])
        self.held_bytes = sum([part.footprint.held_bytes for part in self.parts])

    def command(self, held: Container[int], max_work: int, threads: int) -> Step:
        """Series travel once. After that, a job is its id."""
        groups: defaultdict[Params, list[Part]] = defaultdict(list)
        footprints, alone = {}, len(self.parts) == 1 and self.work > max_work
        for part in self.parts:
            if part.id not in held:
                groups[part.batch.params].append(part)
                if alone or len(part.footprint.passes) > 1:
                    footprints[part.id] = part.footprint
        fresh = [
            (
                Batch.join([part.batch for part in parts]),
                {part.id: len(part.batch.points) for part in parts},
            )
            for parts in groups.values()
        ]
        return Step([part.id for part in self.parts], fresh, footprints, max_work, threads)

    def work_done(self, report: Stepped) -> list[int]:
        """By job."""
        return [
            max(1, job.footprint.total_work - outcome.total_work)
            if isinstance(outcome, Footprint)
            else sum(job.footprint.passes)
            for job, outcome in zip(self.plan.jobs, report.outcomes, strict=True)
        ]
