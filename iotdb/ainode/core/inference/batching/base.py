from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

from ..api import Batch, Footprint, ModelFacts, Request, Series
from .ranges import DividedRanges
from .sampling import SeededPipeline


class Batcher(ABC):
    """Runs requests together so that each gets the answer it would get alone.

    `footprint` is called in the node, to group and price requests. The instance lives in a pool,
    which calls `step_batches` and `release_batch`. By default, those call `step` and `release`.
    """

    takes_ranges: ClassVar[bool] = False
    """Whether a job may hold many consecutive series of one call, if their keys are equal."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @classmethod
    @abstractmethod
    def footprint(cls, facts: ModelFacts, request: Request) -> Footprint:
        """Say who may share a step with this request, and what it costs.

        If this reads only shapes and options, it is asked once for all requests that have them.
        """

    @abstractmethod
    def step(self, requests: Sequence[Request], max_work: int) -> Sequence[Series | Footprint]:
        """Advance every request: return its answer, or the footprint of what remains.

        Keep state only if the step succeeds, since one that raises is retried in halves. The work
        is above `max_work` only for a lone request; stop part-way then, if you can.
        """

    def release(self, request_id: int) -> None:  # noqa: B027
        """Drop any state kept for a request that will not be stepped again."""

    def step_batches(
        self, batches: Mapping[int, Batch], max_work: int
    ) -> Sequence[Series | Footprint]:
        """Advance every job: return its answers side by side, or the footprint of what remains.

        A job is one batch. Its key is the request id of its first series, and the other series
        have the ids that follow. The rules of `step` apply, and the batches must not be changed.
        """
        requests = self._divided_ranges.requests(batches)
        outcomes = self.step(requests if self.takes_ranges else list(requests), max_work)
        return self._divided_ranges.gather(batches, requests, outcomes)

    def release_batch(self, first_id: int, batch: Batch) -> None:
        """Drop any state kept for a job that will not be stepped again."""
        self._divided_ranges.release(first_id)
        for request_id in range(first_id, first_id + len(batch)):
            self.release(request_id)

    @cached_property
    def _divided_ranges(self) -> DividedRanges:
        return DividedRanges()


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
            from ..nn.packer import ExecutorPipeline

            return ExecutorPipeline(self.facts, open_executor(self.facts, self.folder, self.device))
        native = self.open_host_pipeline(self.model_id)
        if getattr(native, "takes_requests", False):
            return native
        from .host_pipeline import HostPipeline

        return HostPipeline(self.facts, native)
