"""Calls a pipeline of AINode's kind: preprocess, forecast, postprocess, on float32 tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..api import ModelFacts, Request, Series
from .models.classic import ClassicFacts
from .models.declared import DeclaredFacts
from .models.sundial import SundialFacts
from .models.toto import TotoFacts
from .pipeline_patches import draw_per_request, forecast_stacked


class HostPipeline:
    def __init__(self, facts: ModelFacts, open_native: Callable[[str], Any], model_id: str) -> None:
        self._facts = facts
        self._open_native = open_native
        # A classic model is fitted by each request, so each gets a new one.
        self._native = None if isinstance(facts, ClassicFacts) else open_native(model_id)

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        # float32 would round away the detail of a series that lies far from zero.
        centre = self._facts.ignores_level(requests[0].options)
        levels = [np.nanmean(r.series, axis=1, keepdims=True) if centre else 0.0 for r in requests]
        inputs = [r.series - level for r, level in zip(requests, levels, strict=True)]
        answers = self._call(requests, inputs)
        if len(answers) != len(requests):
            raise ValueError(f"the model gave {len(answers)} answers to {len(requests)} requests")
        return [answer + level for answer, level in zip(answers, levels, strict=True)]

    def reference(self, request: Request) -> Series:
        """The answer exactly as the host would give it: alone, and with no help from us."""
        return self._call([request], [request.series])[0]

    def _call(self, requests: Sequence[Request], inputs: Sequence[Series]) -> list[Series]:
        first, shared = requests[0], len(requests) > 1
        native = self._native or self._open_native(first.model_id)
        arguments = {"output_length": first.horizon, **first.options}
        items = [{"targets": torch.from_numpy(series.astype(np.float32))} for series in inputs]
        _seed(first.seed)
        watch = shared and isinstance(self._facts, DeclaredFacts)
        untouched = _random_state() if watch else None
        with torch.no_grad():
            prepared = native.preprocess(items, **arguments)
            if shared and isinstance(self._facts, TotoFacts):
                outputs = forecast_stacked(native, prepared, arguments)
            elif shared and isinstance(self._facts, SundialFacts):
                with draw_per_request(native.model.flow_loss, [r.seed for r in requests]):
                    outputs = native.forecast(prepared, **arguments)
            else:
                outputs = _task(native)(prepared, **arguments)
            outputs = native.postprocess(outputs, **arguments)
        if watch and _random_state() != untouched:
            # An option that the self-check never tried has turned sampling on.
            return [self._call([r], [x])[0] for r, x in zip(requests, inputs, strict=True)]
        return [np.atleast_2d(output.to("cpu", torch.float64).numpy()) for output in outputs]


def _task(native: Any) -> Any:
    for name in ("forecast", "classify", "chat"):
        if hasattr(native, name):
            return getattr(native, name)
    raise TypeError(f"{type(native).__name__} can neither forecast, classify nor chat")


def _seed(seed: int) -> None:
    # torch.manual_seed records a stack trace for each backend that is not initialised.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)


def _random_state() -> list[bytes]:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state())
    position = np.random.get_state(legacy=False)["state"]["pos"]
    return [*(state.numpy().tobytes() for state in states), str(position).encode()]
