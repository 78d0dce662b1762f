"""Runs a pool's own requests to the end, by the path that a caller's would take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ..api import Batch, Footprint, Ragged, Request, Series
from ..api.plan import sum_footprints
from ..batching import Batcher

UNLIMITED_WORK = 2**62


def run_together(
    batcher: Batcher, requests: Sequence[Request], max_work: int = UNLIMITED_WORK
) -> list[Series]:
    """Run requests to the end as single calls, in the largest steps that the strategy allows."""
    facts = batcher.model.facts
    numbered = _numbered(requests).items()
    batches = {job_id: Batch.from_request(request) for job_id, request in numbered}
    footprints = {job_id: batcher.footprint(facts, request) for job_id, request in numbered}
    return list(run_jobs(batcher, batches, footprints, max_work).values())


def run_as_fleet(batcher: Batcher, requests: Sequence[Request]) -> list[Series]:
    """Like `run_together`, but in ranges if the batcher takes them."""
    batches, footprints = as_fleet_jobs(batcher, requests)
    answers = run_jobs(batcher, batches, footprints)
    by_series: list[Series] = []
    for first_id, batch in batches.items():
        answer = answers[first_id]
        if len(batch) == 1:
            by_series.append(answer)
        elif answer.shape == batch.answer_shape:
            by_series += Ragged(answer, batch.future.offsets)
        else:
            raise ValueError(f"an answer has the shape {answer.shape}, not {batch.answer_shape}")
    return by_series


def as_fleet_jobs(
    batcher: Batcher, requests: Sequence[Request]
) -> tuple[dict[int, Batch], dict[int, Footprint]]:
    """The jobs that the node would make of a fleet."""
    runs: dict[int, list[tuple[Batch, Footprint]]] = {}
    last_key = None
    for series_id, request in _numbered(requests).items():
        batch = Batch.from_request(request)
        footprint = batcher.footprint(batcher.model.facts, request)
        key = batch.params.key, footprint.key
        if not (batcher.takes_ranges and footprint.may_join_range and key == last_key):
            run = runs[series_id] = []
        run.append((batch, footprint))
        last_key = key
    batches = {first: Batch.concat([batch for batch, _ in run]) for first, run in runs.items()}
    footprints = {first: sum_footprints([cost for _, cost in run]) for first, run in runs.items()}
    return batches, footprints


def run_jobs(
    batcher: Batcher,
    batches: Mapping[int, Batch],
    footprints: Mapping[int, Footprint],
    max_work: int = UNLIMITED_WORK,
) -> dict[int, Series]:
    """Step the jobs until each has its answers. All three mappings are by job id."""
    outcomes: dict[int, Series | Footprint] = dict(footprints)
    while True:
        steps: defaultdict[Hashable, dict[int, Batch]] = defaultdict(dict)
        for job_id, outcome in outcomes.items():
            if isinstance(outcome, Footprint):
                key = object() if outcome.key is None else outcome.key
                steps[key][job_id] = batches[job_id]
        if not steps:
            return {job_id: np.asarray(outcome) for job_id, outcome in outcomes.items()}
        for jobs in steps.values():
            outcomes.update(zip(jobs, batcher.step_batches(jobs, max_work), strict=True))


def _numbered(requests: Sequence[Request]) -> dict[int, Request]:
    """The ids are consecutive, as in a range, and negative, so that they meet no caller's."""
    return dict(enumerate(requests, start=-len(requests)))
