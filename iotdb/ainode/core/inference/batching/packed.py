from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from ..api import Footprint, ModelFacts, Request, Series
from ..api.batch import Batch
from ..nn.facts import packable
from .base import Batcher
from .model import Model
from .packer import Packer

if TYPE_CHECKING:
    from ..worker.acceleration import Acceleration


class PackedBatcher(Batcher):
    """Runs any lengths and horizons together with no padding, on our own executor.

    A step is one forward pass, so requests join and leave between passes. A pass too long for one
    step pauses between layers.
    """

    def __init__(self, model: Model) -> None:
        from ..nn.loading import open_executor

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


def accelerate(batcher: Batcher, precision: str) -> Acceleration | None:
    """Before it serves. Only our own executors can be."""
    if not isinstance(batcher, PackedBatcher):
        return None
    from ..nn.loading import open_executor
    from ..worker.acceleration import choose

    model, plain = batcher.model, batcher._packer.executor
    build = partial(open_executor, model.facts, model.folder, model.device)
    on_gpu, fast = model.device != "cpu", precision == "fast"
    chosen = choose(model.model_id, packable(model.facts), plain, build, on_gpu, fast)
    batcher._packer = Packer(chosen.executor)
    return chosen
