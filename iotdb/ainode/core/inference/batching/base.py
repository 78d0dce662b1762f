"""The interface of a batching strategy, and the model that a batcher runs."""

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
    """Runs requests together so that each gets the answer that it would get alone.

    A subclass implements `footprint` and `step`. The node calls the class method `footprint` to
    group requests and estimate their cost. An instance lives in each pool, which calls
    `step_batches` and `release_batch`. By default, those call `step` and `release`.

    Before a pool serves, a self-check compares the batcher's answers with the model's own. If they
    differ, the next strategy takes its place.
    """

    takes_ranges: ClassVar[bool] = False
    """Whether a job may be a range: consecutive series of one call with equal footprint keys.

    Otherwise each job is one series.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    @classmethod
    @abstractmethod
    def footprint(cls, facts: ModelFacts, request: Request) -> Footprint:
        """Return what the request costs, and a key that says which others may share its step.

        This runs in the node's event loop, so keep it cheap. If it reads only shapes and options,
        its result is cached for all requests that have the same shapes and options. If it reads
        values or `request.id`, it is called for each series.
        """

    @abstractmethod
    def step(self, requests: Sequence[Request], max_work: int) -> Sequence[Series | Footprint]:
        """Run one step, and return one outcome for each request, in order.

        An outcome is the answer, an array of [columns, horizon]. If the request needs more steps,
        it is the `Footprint` of the work that remains.

        Let exceptions through. The pool then retries the step in halves, so that only the request
        at fault fails. For that reason, keep state only if the step succeeds.

        The work exceeds `max_work` tokens only if the step has a single request. Stop part-way
        then, if you can.
        """

    def release(self, request_id: int) -> None:  # noqa: B027
        """Drop any state kept for a request that will not be stepped again."""

    def step_batches(
        self, batches: Mapping[int, Batch], max_work: int
    ) -> Sequence[Series | Footprint]:
        """Run one step on whole batches, and return one outcome for each job, in order.

        Override this to work on many series at once. `batches` maps each job's id to its series,
        which must not be changed. That id is the request id of the job's first series, and the
        others count up from it.

        An outcome is an array of `batch.answer_shape`, or the `Footprint` of the work that remains.
        The rules of `step` apply.
        """
        requests = self._divided_ranges.requests(batches)
        # A batcher that takes ranges gets the lazy view, which it can pass on at no cost.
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
    """The code that runs a model from its input to its finished forecast.

    A family's own pipeline must also set the class attribute `takes_requests = True`.
    """

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        """Return the answer to each request. They all have the same horizon and options."""


@dataclass(eq=False)
class Model:
    """One model on one device, as a batcher sees it."""

    facts: ModelFacts
    folder: Path
    """The folder that holds the model's files."""
    device: str = "cpu"
    open_host_pipeline: Callable[[str], Any] | None = None
    """Loads the reference pipeline, given the model's id. It is None if the host has none."""
    model_id: str = ""

    @cached_property
    def pipeline(self) -> SeededPipeline:
        """The model's reference pipeline, loaded on first use.

        If the host has no pipeline for the model, our executor stands in for it.
        """
        return SeededPipeline(self._open_pipeline())

    def free_pipeline(self) -> None:
        """Free the pipeline and its weights. The next use of `pipeline` loads it again."""
        vars(self).pop("pipeline", None)
        # Torch's modules form reference cycles, so only a collection frees the weights.
        gc.collect()

    def _open_pipeline(self) -> Pipeline:
        if self.open_host_pipeline is None:
            # Both pipelines are imported late, to keep torch out of the node's process.
            from ..nn.checkpoint import open_executor
            from ..nn.packer import ExecutorPipeline

            return ExecutorPipeline(self.facts, open_executor(self.facts, self.folder, self.device))
        native = self.open_host_pipeline(self.model_id)
        if getattr(native, "takes_requests", False):
            return native
        if not hasattr(native, "preprocess"):
            raise TypeError(
                f"{type(native).__name__} must set takes_requests = True, or else have AINode's "
                "methods preprocess, forecast and postprocess."
            )
        from .host_pipeline import HostPipeline

        return HostPipeline(self.facts, native)
