"""How jobs reach a batcher: as ranges of series under the packed strategy, or else as requests."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from ..api import Footprint, Series
from ..api.batch import Batch
from .base import Batcher
from .packed import PackedBatcher


def takes_ranges(kind: type[Batcher]) -> bool:
    """A subclass may have its own `step`, which expects requests."""
    return kind is PackedBatcher


def step_jobs(
    batcher: Batcher, jobs: Mapping[int, Batch], footprints: Mapping[int, Footprint], max_work: int
) -> Sequence[Series | Footprint]:
    """Both mappings are by job id. See `Packer.step` for who needs a footprint."""
    if takes_ranges(type(batcher)):
        return cast(PackedBatcher, batcher)._packer.step(jobs, footprints, max_work)
    # With values of their own, since a job's lie among other callers'.
    requests = [replace(job, values=job.values.copy()).request(n) for n, job in jobs.items()]
    return batcher.step(requests, max_work)
