from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from ..api import Footprint, ModelFacts, Request, Series
from .packer import ExecutorPipeline
from .sampling import SeededPipeline


class Batcher(ABC):
    """Runs requests together so that each gets the answer it would get alone.

    `footprint` is called in the node, to group and price requests. The instance lives in a pool.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    @classmethod
    @abstractmethod
    def footprint(cls, facts: ModelFacts, request: Request) -> Footprint:
        """Who may share a step with this request, and what it costs."""

    @abstractmethod
    def step(self, requests: Sequence[Request], max_work: int) -> Sequence[Series | Footprint]:
        """Advance every request: return its answer, or the footprint of what remains.

        Keep state only if the step succeeds, since one that raises is retried in halves. The work
        is above `max_work` only for a lone request; stop part-way then, if you can.
        """

    def release(self, request_id: int) -> None:  # noqa: B027
        """Drop any state kept for a request that will not be stepped again."""


class Pipeline(Protocol):
    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        """Run requests of one horizon and one set of options to the end, in one call."""


@dataclass(eq=False)
class Model:
    """One model on one device, as a batcher sees it."""

    facts: ModelFacts
    folder: Path
    device: str = "cpu"
    open_host_pipeline: Callable[[str], Any] | None = None
    model_id: str = ""

    @cached_property
    def pipeline(self) -> SeededPipeline:
        """The host's pipeline, loaded on first use. Where it has none, our own executor."""
        return SeededPipeline(self._open())

    def free_pipeline(self) -> None:
        vars(self).pop("pipeline", None)
        # Modules refer to one another, so the weights outlive the last reference.
        gc.collect()

    def _open(self) -> Pipeline:
        if self.open_host_pipeline is None:
            from ..nn.checkpoint import open_executor

            return ExecutorPipeline(self.facts, open_executor(self.facts, self.folder, self.device))
        native = self.open_host_pipeline(self.model_id)
        if getattr(native, "takes_requests", False):
            return native
        from .host_pipeline import HostPipeline

        return HostPipeline(self.facts, native)
