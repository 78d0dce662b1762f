from __future__ import annotations

import gc
import logging
import pkgutil
from collections.abc import Callable
from functools import partial

import torch

from ...api import ModelFacts
from ...api.errors import describe
from ...batching import Batcher, Model
from ...batching.selfcheck import first_sound
from ..messages import Calibrate, Calibrated, Load, Loaded, LoadFailed, ModelSpec, Step, Stepped
from . import libc
from .calibration import calibrate
from .isolation import IsolatedStep, release
from .memory import Meter

_log = logging.getLogger(__name__)


class Worker:
    """One model's batcher, and the answers to the node's commands."""

    _batcher: Batcher
    _meter: Meter

    def load(self, command: Load) -> Loaded | LoadFailed:
        try:
            _use_threads(command.threads)
            libc.return_freed_memory_at_once()
            open_model = model_opener(command.spec, command.device)
            self._meter = Meter(torch_device(command.device))
            strategy, self._batcher = first_sound(command.strategies, open_model)
        except Exception as error:
            _log.exception("Loading %s failed", command.spec.model_id)
            return LoadFailed(describe(error))
        gc.collect()
        # A full collection over torch's and transformers' objects would stall a step.
        gc.freeze()
        self._meter.give_back()
        libc.reuse_freed_memory()
        return Loaded(strategy, self._meter.used_bytes())

    def calibrate(self, command: Calibrate) -> Calibrated:
        _use_threads(command.threads)
        libc.reuse_freed_memory(command.working_bytes)
        return calibrate(self._batcher, command, self._meter)

    def step(self, command: Step) -> Stepped:
        _use_threads(command.threads)
        step = IsolatedStep(self._batcher, command.max_work, self._meter.give_back)
        outcomes = tuple(step.run(command.requests))
        return Stepped(outcomes, step.splits, step.out_of_memory, self._meter.used_bytes())

    def release(self, request_id: int) -> None:
        release(self._batcher, request_id)


def torch_device(device_id: str) -> str:
    return "cpu" if device_id == "cpu" else f"cuda:{device_id}"


def model_opener(spec: ModelSpec, device_id: str) -> Callable[[ModelFacts], Model]:
    device, open_pipeline = torch_device(device_id), None
    if device != "cpu":
        torch.cuda.set_device(device)
    if spec.loader:
        open_pipeline = partial(pkgutil.resolve_name(spec.loader), device=device, **spec.arguments)
    return lambda facts: Model(facts, spec.folder, device, open_pipeline, spec.model_id)


def _use_threads(threads: int) -> None:
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
