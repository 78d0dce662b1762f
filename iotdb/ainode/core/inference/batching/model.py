from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from ..api import ModelFacts, Request, Series
from .packer import ExecutorPipeline
from .sampling import SeededPipeline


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
