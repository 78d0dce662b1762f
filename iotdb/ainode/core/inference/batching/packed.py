from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from ..api import Footprint, ModelFacts, Request, Series
from ..api.batch import Batch, Piece
from ..nn.facts import PackableFacts
from .base import Batcher
from .model import Model
from .packer import Packer

if TYPE_CHECKING:
    from ..worker.acceleration import Chosen


class PackedBatcher(Batcher):
    """Runs any lengths and horizons together with no padding, on our own executor.

    A step is one forward pass, so requests join and leave between passes. A pass too long for one
    step pauses between layers.
    """

    def __init__(self, model: Model) -> None:
        from .open_executor import open_executor

        super().__init__(model)
        self._executor = open_executor(model.facts, model.folder, model.device)
        self._packer = Packer(self._executor)

    @classmethod
    def footprint(cls, facts: ModelFacts, request: Request) -> Footprint:
        if not isinstance(facts, PackableFacts):
            raise TypeError("this model has no packed executor")
        return facts.footprint(request)

    def step(self, requests: Sequence[Request], max_work: int) -> Sequence[Series | Footprint]:
        facts = self.model.facts
        pieces = [Piece(r.id, Batch.of(r), self.footprint(facts, r)) for r in requests]
        return self._packer.step(pieces, max_work)

    def release(self, request_id: int) -> None:
        self._packer.release(request_id)


def accelerate(batcher: Batcher, precision: str) -> Chosen | None:
    """Before it serves. Only our own executors can be."""
    model = batcher.model
    if not (isinstance(batcher, PackedBatcher) and isinstance(model.facts, PackableFacts)):
        return None
    from ..worker.acceleration import choose
    from .open_executor import open_executor

    build = partial(open_executor, model.facts, model.folder, model.device)
    on_gpu, fast = model.device != "cpu", precision == "fast"
    chosen = choose(model.model_id, model.facts, batcher._executor, build, on_gpu, fast)
    batcher._executor, batcher._packer = chosen.executor, Packer(chosen.executor)
    return chosen
