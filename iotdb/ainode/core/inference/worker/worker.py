"""Carries out the node's commands in a pool: loading a model, calibrating, and running steps."""

from __future__ import annotations

import contextlib
import gc
import logging
import math
import time
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..api import Batch
from ..api.errors import describe
from ..api.facts import FittedFacts
from ..batching import Batcher, PackedBatcher
from ..nn.executor import CaptureFailed
from ..nn.facts import packable
from . import libc
from .calibration import calibrate
from .cores import Cores
from .isolation import Isolation
from .loading import ModelLoader, ReferenceFailed, model_opener, torch_device
from .memory import MemoryMeter
from .messages import (
    GRAPHS,
    Broken,
    Calibrate,
    Calibrated,
    Command,
    Failure,
    Limit,
    Load,
    Loaded,
    LoadFailed,
    Outcome,
    ReferenceRan,
    Release,
    Report,
    RunReference,
    Step,
    Stepped,
)
from .probes import typical_requests
from .reference import ReferenceDied
from .running import run_together
from .selfcheck import CheckedStrategy, compute_expected

if TYPE_CHECKING:
    from .acceleration import Acceleration

_log = logging.getLogger(__name__)


class Worker:
    """Holds one model's batcher, and handles the node's commands.

    `Load` must come before any other command but `RunReference`.
    """

    _batcher: Batcher
    _meter: MemoryMeter
    _isolation: Isolation

    def __init__(self) -> None:
        self._cores = Cores()
        self._memory_budget_bytes = math.inf
        self._canary: Batch | None = None
        """The quickest request that was answered here. If it fails later, the process is broken."""
        self._canary_s = math.inf

    def handle_command(self, command: Command) -> Report | None:
        """Carry out a command, and return its report if it has one."""
        match command:
            case Step():
                return self.step(command)
            case Release():
                for job_id in command.ids:
                    self._isolation.release(job_id)
                return None
            case Limit():
                self._meter.limit(command.memory_bytes)
                return None
            case Load():
                return self.load(command)
            case RunReference():
                return self.run_reference(command)
            case Calibrate():
                return self.calibrate(command)

    def run_reference(self, command: RunReference) -> ReferenceRan | LoadFailed:
        """Load the model's own pipeline, and compute its answers for the self-check."""
        try:
            self._cores.watch()
            model = model_opener(command.spec, command.device)(command.facts)
            self._cores.use(command.threads)
            return ReferenceRan(compute_expected(model))
        except Exception as error:
            _log.exception("Loading %s failed", command.spec.model_id)
            return LoadFailed(describe(error))

    def load(self, command: Load) -> Loaded | LoadFailed | Broken:
        """Load the model, check its strategy, and choose its accelerations."""
        try:
            checked = self._load_batcher(command)
        except ReferenceDied as error:
            return Broken(str(error))
        except ReferenceFailed as error:
            return LoadFailed(str(error))
        except Exception as error:
            _log.exception("Loading %s failed", command.spec.model_id)
            return LoadFailed(describe(error))
        self._batcher = checked.batcher

        try:
            self._meter.limit(command.memory_bytes)
            chosen = accelerate(self._batcher, command.precision, command.without)
        except Exception as error:
            culprit = GRAPHS if isinstance(error, CaptureFailed) else None
            return Broken(f"broke while trying an acceleration ({describe(error)})", culprit)

        self._weight_bytes = command.spec.weight_bytes
        self._on_cpu = command.device == "cpu"
        self._accelerations = chosen.kinds if chosen else ()
        arithmetic = str(chosen or "")
        if not chosen and command.precision == "fast":
            arithmetic = "exact, as fast precision does not apply"
        self._isolation = Isolation(self._batcher, self._meter.free_unused)
        self._prepare_memory_for_serving()
        return Loaded(
            checked.strategy,
            self._meter.used_bytes(),
            checked.takes_extras,
            arithmetic,
            self._accelerations,
        )

    def _load_batcher(self, command: Load) -> CheckedStrategy:
        libc.return_freed_memory_at_once()
        is_classic = isinstance(command.spec.candidate_facts[0], FittedFacts)
        if command.device == "cpu" and not is_classic:
            self._cores.watch()
        with _without_garbage_collection():
            loader = ModelLoader(command)
        self._cores.use(command.threads)
        # The meter starts after the imports, so that they do not count as the model's memory.
        self._meter = MemoryMeter(torch_device(command.device))
        return loader.load_checked()

    def _prepare_memory_for_serving(self) -> None:
        gc.collect()
        # A full collection over torch's and transformers' objects would stall a step.
        gc.freeze()
        self._meter.free_unused()
        libc.reuse_freed_memory()

    def calibrate(self, command: Calibrate) -> Calibrated:
        """Time a few steps, and take note of the memory that the pool may keep."""
        self._cores.use(command.threads)
        libc.reuse_freed_memory(command.activation_bytes)
        if self._on_cpu:
            # State that is kept between steps may take as much as a step's activations.
            self._memory_budget_bytes = self._weight_bytes + 2 * command.activation_bytes
        calibrated = calibrate(self._batcher, command, self._meter)
        if calibrated.timings:
            model = self._batcher.model
            (request,) = typical_requests(model.facts, 1, model.model_id)
            _, seconds = calibrated.timings[0]
            self._offer_canary(Batch.from_request(request), seconds)
        return calibrated

    def step(self, command: Step) -> Stepped | Broken:
        """Run one step, and report its outcomes, or that it showed the process to be broken."""
        began_s = time.perf_counter()
        self._cores.use(command.threads)
        new_jobs: dict[int, Batch] = {}
        for batch, counts_by_id in command.batches:
            parts = batch.split(list(counts_by_id.values()))
            new_jobs.update(zip(counts_by_id, parts, strict=True))
        self._isolation.add(new_jobs)
        step = self._isolation.run(command.ids, command.max_work)
        seconds = time.perf_counter() - began_s

        # Our executors never raise because of their input, so the acceleration is at fault.
        if step.error and self._accelerations and self._came_from_executor(step.error):
            return Broken(f"failed in an accelerated step ({step.error})")
        first_id = command.ids[0]
        if first_id in new_jobs and isinstance(step.outcomes[0], np.ndarray):
            # This job was answered in a single step, so the step's time bounds its own.
            self._offer_canary(new_jobs[first_id], seconds)
        elif fault := self._find_process_fault(step.outcomes):
            return Broken(f"fails on any input ({fault})")

        outcomes, answers = Stepped.pack(step.outcomes)
        return Stepped(
            outcomes,
            answers,
            seconds,
            splits=step.splits,
            out_of_memory=step.out_of_memory,
            memory_bytes=self._trim_and_measure_memory(),
            contended=self._cores.contended,
        )

    def _came_from_executor(self, error: str) -> bool:
        return isinstance(self._batcher, PackedBatcher) and error == self._batcher.last_pass_error

    def _trim_and_measure_memory(self) -> int:
        """Return the memory in use, after trimming the heap if it is over budget.

        The heap does not shrink by itself, since objects that libraries cache lie between the freed
        arrays.
        """
        used_bytes = self._meter.used_bytes()
        if used_bytes <= self._memory_budget_bytes:
            return used_bytes
        self._meter.free_unused()
        return self._meter.used_bytes()

    def _offer_canary(self, batch: Batch, seconds: float) -> None:
        """Keep an answered request as the canary, if it is one series and the quickest so far."""
        if seconds < self._canary_s and len(batch) == 1:
            self._canary = batch.copy()
            self._canary_s = seconds

    def _find_process_fault(self, outcomes: Sequence[Outcome]) -> str | None:
        """If every job failed, run the canary, and return why it fails too, or None.

        This tells bad requests from a broken process, such as one after a sticky CUDA error.
        """
        if not (self._canary and all(isinstance(outcome, Failure) for outcome in outcomes)):
            return None
        try:
            (answer,) = run_together(self._batcher, [self._canary.request(-1)])
            return None if np.isfinite(answer).all() else "its answers hold NaN or infinity"
        except Exception as error:
            return describe(error)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector, and exempt from it for good all objects that exist at the end.

    Imports would otherwise spend a fifth of their time looking for garbage among their objects.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def accelerate(
    batcher: Batcher, precision: str, without: Collection[str] = ()
) -> Acceleration | None:
    """Give the batcher the quickest executor that passes its trials, and return the choice.

    Call this before the batcher serves. It returns None for a batcher that is not packed.
    """
    if not isinstance(batcher, PackedBatcher):
        return None
    # These import torch, which a classic model's worker does without.
    from ..nn.checkpoint import open_executor
    from .acceleration import choose_acceleration

    model = batcher.model
    build = partial(open_executor, model.facts, model.folder, model.device)
    on_gpu = model.device != "cpu"
    fast = precision == "fast"
    facts = packable(model.facts)
    chosen = choose_acceleration(
        model.model_id, facts, batcher.executor, build, on_gpu, fast, without
    )
    batcher.executor = chosen.executor
    return chosen
