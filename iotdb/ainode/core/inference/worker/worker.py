from __future__ import annotations

import gc
import logging
import math
import pkgutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ..api import ModelFacts
from ..api.batch import Batch
from ..api.errors import describe
from ..batching import Batcher, Model, PackedBatcher
from ..batching.packer import Packer
from ..nn.facts import PackableFacts, packable
from ..store.spec import ModelSpec
from . import libc
from .calibration import calibrate
from .isolation import Isolation
from .memory import MemoryMeter
from .messages import (
    Broken,
    Calibrate,
    Calibrated,
    Command,
    Failure,
    Load,
    Loaded,
    LoadFailed,
    Outcome,
    Release,
    Report,
    Step,
    Stepped,
)
from .probes import typical_requests
from .selfcheck import first_correct, run_together

if TYPE_CHECKING:
    from .acceleration import Acceleration

_log = logging.getLogger(__name__)

_HEALTH_CHECK_ID = -1


class Worker:
    """One model's batcher, and the answers to the node's commands."""

    _batcher: Batcher
    _meter: MemoryMeter

    def obey(self, command: Command) -> Report | None:
        match command:
            case Step():
                return self.step(command)
            case Release():
                for job_id in command.ids:
                    self._isolation.release(job_id)
                return None
            case Load():
                return self.load(command)
            case Calibrate():
                return self.calibrate(command)

    def load(self, command: Load) -> Loaded | LoadFailed | Broken:
        try:
            libc.return_freed_memory_at_once()
            open_model = model_opener(command.spec, command.device)
            _use_threads(command.threads)
            self._meter = MemoryMeter(torch_device(command.device))
            strategy, self._batcher, extras = first_correct(command.strategies, open_model)
        except Exception as error:
            _log.exception("Loading %s failed", command.spec.model_id)
            return LoadFailed(describe(error))
        try:
            chosen = accelerate(self._batcher, command.precision) if command.accelerate else None
        except Exception as error:
            return Broken(f"after trying an acceleration: {describe(error)}")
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
        return Loaded(strategy, self._meter.used_bytes(), extras, arithmetic)

    def calibrate(self, command: Calibrate) -> Calibrated:
        _use_threads(command.threads)
        libc.reuse_freed_memory(command.working_bytes)
        calibrated = calibrate(self._batcher, command, self._meter)
        if calibrated.timings:
            model = self._batcher.model
            (request,) = typical_requests(model.facts, 1, model.model_id)
            self._keep_if_quickest(Batch.of(request), calibrated.timings[0][1])
        return calibrated

    def step(self, command: Step) -> Stepped | Broken:
        began_s = time.perf_counter()
        _use_threads(command.threads)
        new: dict[int, Batch] = {}
        for batch, counts in command.batches:
            new.update(zip(counts, batch.split([*counts.values()]), strict=True))
        self._isolation.add(new, command.footprints)
        step = self._isolation.run(command.ids, command.max_work)
        seconds, first = time.perf_counter() - began_s, command.ids[0]
        if first in new and isinstance(step.outcomes[0], np.ndarray):
            self._keep_if_quickest(new[first], seconds)
        elif fault := self._fault_after(step.outcomes):
            return Broken(fault)
        shapes, answers = Stepped.pack(step.outcomes)
        used = self._meter.used_bytes()
        return Stepped(shapes, answers, seconds, step.splits, step.out_of_memory, used)

    def _keep_if_quickest(self, batch: Batch, seconds: float) -> None:
        if seconds < self._quickest_s and len(batch) == 1:
            self._quickest, self._quickest_s = replace(batch, values=batch.values.copy()), seconds

    def _fault_after(self, outcomes: Sequence[Outcome]) -> str | None:
        """Tells a bad request from a broken process, such as one after a sticky CUDA error.

        When a step answers nobody, it runs the quickest request that was answered here before.
        """
        if not (self._quickest and all(isinstance(outcome, Failure) for outcome in outcomes)):
            return None
        batch = replace(self._quickest, values=self._quickest.values.copy())
        try:
            (answer,) = run_together(self._batcher, [batch.request(_HEALTH_CHECK_ID)])
            return None if np.isfinite(answer).all() else "its answers hold NaN or infinity"
        except Exception as error:
            return describe(error)


def accelerate(batcher: Batcher, precision: str) -> Acceleration | None:
    """Before it serves. Only our own executors can be."""
    if not isinstance(batcher, PackedBatcher):
        return None
    from ..nn.checkpoint import open_executor
    from .acceleration import choose

    model, plain = batcher.model, batcher._packer.executor
    build = partial(open_executor, model.facts, model.folder, model.device)
    on_gpu, fast = model.device != "cpu", precision == "fast"
    chosen = choose(model.model_id, packable(model.facts), plain, build, on_gpu, fast)
    batcher._packer = Packer(chosen.executor)
    return chosen


def torch_device(device_id: str) -> str:
    return "cpu" if device_id == "cpu" else f"cuda:{device_id}"


def model_opener(spec: ModelSpec, device_id: str) -> Callable[[ModelFacts], Model]:
    """Imports the model's libraries now, so that they are not counted as its memory."""
    device, open_pipeline = torch_device(device_id), None
    if device != "cpu" or any(isinstance(facts, PackableFacts) for facts in spec.readings):
        import torch

        if device != "cpu":
            torch.cuda.set_device(device)
    if spec.origin:
        spec.origin.copy_to(spec.folder)
    if spec.loader:
        open_pipeline = partial(pkgutil.resolve_name(spec.loader), device=device, **spec.arguments)
    return lambda facts: Model(facts, spec.folder, device, open_pipeline, spec.model_id)


def _use_threads(threads: int) -> None:
    # A classic model's worker does without torch, and its several hundred megabytes.
    if (torch := sys.modules.get("torch")) and threads != torch.get_num_threads():
        torch.set_num_threads(threads)
