"""Calls a pipeline of AINode's kind: preprocess, forecast, postprocess, on float32 tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..api import ModelFacts, Request, Series
from ..families.declared import DeclaredFacts
from ..families.sundial.facts import SundialFacts
from ..families.toto.facts import TotoFacts
from .pipeline_patches import draw_per_request, forecast_stacked


class HostPipeline:
    def __init__(self, facts: ModelFacts, native: Any) -> None:
        self._facts, self._native = facts, native

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        if not self._facts.ignores_level(requests[0].options):
            return self._call(requests)
        # float32 would round away the detail of a series that lies far from zero.
        centred, levels = zip(*map(_centre, requests), strict=True)
        return [answer + level for answer, level in zip(self._call(centred), levels, strict=True)]

    def reference(self, request: Request) -> Series:
        """The answer exactly as the host would give it: alone, and with no help from us."""
        return self._call([request])[0]

    def _call(self, requests: Sequence[Request]) -> list[Series]:
        native, first, shared = self._native, requests[0], len(requests) > 1
        arguments = {"output_length": first.horizon, **first.options}
        items = [_item(request) for request in requests]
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
            points = native.postprocess(outputs, **arguments)
        if watch and _random_state() != untouched:
            # An option that the self-check never tried has turned sampling on.
            return [self.reference(request) for request in requests]
        if len(points) != len(requests):
            raise ValueError(f"the model gave {len(points)} answers to {len(requests)} requests")
        answers = [np.atleast_2d(_array(point)) for point in points]
        for index, request in enumerate(requests):
            if request.quantiles:
                answers[index] = self._with_quantiles(request, answers[index], outputs[index])
        return answers

    def _with_quantiles(self, request: Request, point: Series, output: torch.Tensor) -> Series:
        """`output` is what the pipeline had before it reduced it to the point forecast."""
        targets, horizon = point.shape
        distribution = _array(output).reshape(targets, -1, horizon)
        quantiles = self._facts.quantiles_of(distribution, request.quantiles)
        return np.concatenate([point[:, None], quantiles], axis=1).reshape(-1, horizon)


def _centre(request: Request) -> tuple[Request, Series]:
    """The request with every column around zero, and what to add to its answer."""
    level, past, future = _level(request.series), request.past_covariates, request.future_covariates
    if past is not None:
        own = _level(past)
        past, future = past - own, None if future is None else future - own
    centred = replace(
        request, series=request.series - level, past_covariates=past, future_covariates=future
    )
    return centred, level.repeat(1 + len(request.quantiles), axis=0)


def _level(columns: Series) -> Series:
    """The mean, but exact for a constant column, and zero for an empty one."""
    lows = np.nan_to_num(np.fmin.reduce(columns, axis=1, keepdims=True))
    counts = np.maximum(1, (~np.isnan(columns)).sum(axis=1, keepdims=True))
    return lows + np.nansum(columns - lows, axis=1, keepdims=True) / counts


def _item(request: Request) -> dict[str, Any]:
    item: dict[str, Any] = {"targets": _tensor(request.series)}
    for name in ("past_covariates", "future_covariates"):
        if (columns := getattr(request, name)) is not None:
            item[name] = {f"{n:04}": _tensor(column) for n, column in enumerate(columns)}
    return item


def _tensor(values: Series) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.float32))


def _array(tensor: torch.Tensor) -> Series:
    return tensor.to("cpu", torch.float64).numpy()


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
