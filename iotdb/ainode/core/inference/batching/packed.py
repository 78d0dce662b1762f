from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from ..api import Footprint, ModelFacts, Request, Series
from ..api.batch import Batch
from ..nn.facts import packable
from .base import Batcher, Model
from .packer import Packer


class PackedBatcher(Batcher):
    """Runs any lengths and horizons together with no padding, on our own executor.

    A step is one forward pass, so requests join and leave between passes. A pass too long for one
    step pauses between layers.
    """

    def __init__(self, model: Model) -> None:
        from ..nn.checkpoint import open_executor

        super().__init__(model)
        self._packer = Packer(open_executor(model.facts, model.folder, model.device))

    @classmethod
    def footprint(cls, facts: ModelFacts, request: Request) -> Footprint:
        return packable(facts).footprint(request)

    def step(self, requests: Sequence[Request], max_work: int) -> Sequence[Series | Footprint]:
        footprints = {each.id: self.footprint(self.model.facts, each) for each in requests}
        return self._packer.step({r.id: Batch.of(r) for r in requests}, footprints, max_work)

    def release(self, request_id: int) -> None:
        self._packer.release(request_id)


def takes_ranges(kind: type[Batcher]) -> bool:
    """A subclass may have its own `step`, which expects requests."""
    return kind is PackedBatcher


def step_jobs(
    batcher: Batcher, jobs: Mapping[int, Batch], footprints: Mapping[int, Footprint], max_work: int
) -> Sequence[Series | Footprint]:
    """Jobs reach the packed strategy as ranges of series, and any other as requests.

    Both mappings are by job id. See `Packer.step` for who needs a footprint.
    """
    if takes_ranges(type(batcher)):
        return cast(PackedBatcher, batcher)._packer.step(jobs, footprints, max_work)
    # With values of their own, since a job's lie among other callers'.
    requests = [replace(job, values=job.values.copy()).request(n) for n, job in jobs.items()]
    return batcher.step(requests, max_work)
