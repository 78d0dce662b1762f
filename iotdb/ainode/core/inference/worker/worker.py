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
from .loading import Loading, ReferenceFailed, model_opener, torch_device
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
from .selfcheck import expected_of

if TYPE_CHECKING:
    from .acceleration import Acceleration

_log = logging.getLogger(__name__)


class Worker:
    """One model's batcher, and the answers to the node's commands."""

    _batcher: Batcher
    _meter: MemoryMeter

    def __init__(self) -> None:
        self._cores = Cores()
        self._share_bytes = math.inf

    def handle_command(self, command: Command) -> Report | None:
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
        try:
            self._cores.watch()
            model = model_opener(command.spec, command.device)(command.facts)
            self._cores.use(command.threads)
            return ReferenceRan(expected_of(model))
        except Exception as error:
            _log.exception("Loading %s failed", command.spec.model_id)
            return LoadFailed(describe(error))

    def load(self, command: Load) -> Loaded | LoadFailed | Broken:
        try:
            libc.return_freed_memory_at_once()
            if command.device == "cpu" and not isinstance(command.spec.readings[0], FittedFacts):
                self._cores.watch()
            with _kept_for_good():
                loading = Loading(command)
            self._cores.use(command.threads)
            self._meter = MemoryMeter(torch_device(command.device))
            strategy, self._batcher, extras = loading.checked()
        except ReferenceDied as error:
            return Broken(str(error))
        except ReferenceFailed as error:
            return LoadFailed(str(error))
        except Exception as error:
            _log.exception("Loading %s failed", command.spec.model_id)
            return LoadFailed(describe(error))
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
        self._isolation = Isolation(self._batcher, self._meter.give_back)
        self._quickest: Batch | None = None
        self._quickest_s = math.inf
        gc.collect()
        # A full collection over torch's and transformers' objects would stall a step.
        gc.freeze()
        self._meter.give_back()
        libc.reuse_freed_memory()
        return Loaded(strategy, self._meter.used_bytes(), extras, arithmetic, self._accelerations)

    def calibrate(self, command: Calibrate) -> Calibrated:
        self._cores.use(command.threads)
        libc.reuse_freed_memory(command.working_bytes)
        if self._on_cpu:
            # The node gives activations half of the working memory.
            self._share_bytes = self._weight_bytes + 2 * command.working_bytes
        calibrated = calibrate(self._batcher, command, self._meter)
        if calibrated.timings:
            model = self._batcher.model
            (request,) = typical_requests(model.facts, 1, model.model_id)
            self._keep_if_quickest(Batch.from_request(request), calibrated.timings[0][1])
        return calibrated

    def step(self, command: Step) -> Stepped | Broken:
        began_s = time.perf_counter()
        self._cores.use(command.threads)
        new: dict[int, Batch] = {}
        for batch, counts in command.batches:
            new.update(zip(counts, batch.split([*counts.values()]), strict=True))
        self._isolation.add(new)
        step = self._isolation.run(command.ids, command.max_work)
        seconds = time.perf_counter() - began_s
        first = command.ids[0]
        # No input makes our executors raise, so the acceleration is at fault.
        if step.error and self._accelerations and self._came_from_executor(step.error):
            return Broken(f"failed in an accelerated step ({step.error})")
        if first in new and isinstance(step.outcomes[0], np.ndarray):
            self._keep_if_quickest(new[first], seconds)
        elif fault := self._fault_after(step.outcomes):
            return Broken(f"fails on any input ({fault})")
        shapes, answers = Stepped.pack(step.outcomes)
        state = step.out_of_memory, self._kept_bytes(), self._cores.contended
        return Stepped(shapes, answers, seconds, step.splits, *state)

    def _came_from_executor(self, error: str) -> bool:
        return isinstance(self._batcher, PackedBatcher) and error == self._batcher.last_pass_error

    def _kept_bytes(self) -> int:
        """Objects that libraries cache lie between the freed arrays, so the heap cannot shrink."""
        if (used := self._meter.used_bytes()) <= self._share_bytes:
            return used
        self._meter.give_back()
        return self._meter.used_bytes()

    def _keep_if_quickest(self, batch: Batch, seconds: float) -> None:
        if seconds < self._quickest_s and len(batch) == 1:
            self._quickest = batch.copy()
            self._quickest_s = seconds

    def _fault_after(self, outcomes: Sequence[Outcome]) -> str | None:
        """Tells a bad request from a broken process, such as one after a sticky CUDA error.

        When a step answers nobody, it runs the quickest request that was answered here before.
        """
        if not (self._quickest and all(isinstance(outcome, Failure) for outcome in outcomes)):
            return None
        try:
            (answer,) = run_together(self._batcher, [self._quickest.request(-1)])
            return None if np.isfinite(answer).all() else "its answers hold NaN or infinity"
        except Exception as error:
            return describe(error)


@contextlib.contextmanager
def _kept_for_good() -> Iterator[None]:
    """For imports, a fifth of whose time would go to looking for garbage among their objects."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def accelerate(
    batcher: Batcher, precision: str, without: Collection[str] = ()
) -> Acceleration | None:
    """Before it serves. Only our own executors can be."""
    if not isinstance(batcher, PackedBatcher):
        return None
    from ..nn.checkpoint import open_executor
    from .acceleration import choose

    model = batcher.model
    build = partial(open_executor, model.facts, model.folder, model.device)
    on_gpu = model.device != "cpu"
    fast = precision == "fast"
    facts = packable(model.facts)
    chosen = choose(model.model_id, facts, batcher.executor, build, on_gpu, fast, without)
    batcher.executor = chosen.executor
    return chosen
