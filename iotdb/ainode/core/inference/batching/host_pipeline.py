"""Calls a pipeline of AINode's kind: preprocess, forecast, postprocess, on float32 tensors."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..api import ModelFacts, Request, Series


class HostPipeline:
    def __init__(self, facts: ModelFacts, native: Any) -> None:
        self._facts, self._native = facts, native
        self._patch = facts._pipeline_patch and pkgutil.resolve_name(facts._pipeline_patch)

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        if not self._facts.ignores_level(requests[0].options):
            return self._call(requests)
        # float32 would round away the detail of a series that lies far from zero.
        centred, levels = zip(*map(_centre, requests), strict=True)
        return [answer + level for answer, level in zip(self._call(centred), levels, strict=True)]

    def reference(self, request: Request) -> Series:
        """Not centred."""
        return self._call([request])[0]

    def _call(self, requests: Sequence[Request]) -> list[Series]:
        native, first = self._native, requests[0]
        arguments = {"output_length": first.horizon, **first.options}
        items = [_item(request) for request in requests]
        with torch.no_grad():
            prepared = native.preprocess(items, **arguments)
            if self._patch and len(requests) > 1:
                outputs = self._patch(native, prepared, arguments, [r.seed for r in requests])
            else:
                outputs = _task(native)(prepared, **arguments)
            points = native.postprocess(outputs, **arguments)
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
        covariate_level = _level(past)
        past = past - covariate_level
        future = None if future is None else future - covariate_level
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
