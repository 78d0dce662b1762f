"""Linear layers in float32, on whichever matrix kernel is fastest here."""

from __future__ import annotations

import functools
import timeit

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_TYPICAL_ROWS = 256


class Linear:
    """The portable kernel. Every kind takes and gives float32, whatever it multiplies in.

    A fused kernel saves those conversions. It writes `parts` matrices of `operand_type` side by
    side, calls `product`, and applies `late_scale` and `late_bias` to what it reads.
    """

    operand_type = torch.float32
    parts = 1
    late_scale = 1.0
    late_bias: Tensor | None = None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = weight.contiguous()
        self._bias = bias

    def product(self, operand: Tensor) -> Tensor:
        return self(operand)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight, self._bias)

    def relu(self, x: Tensor) -> Tensor:
        return self(x).relu_()


class OneDnnLinear(Linear):
    """Keeps the weights in oneDNN's blocked layout, which `F.linear` rebuilds on every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self._bias = bias
        self._run = torch.ops.mkldnn._linear_pointwise.default

    def __call__(self, x: Tensor) -> Tensor:
        return self._run(x, self._weight, self._bias, "none", [], "")

    def relu(self, x: Tensor) -> Tensor:
        return self._run(x, self._weight, self._bias, "relu", [], "")


class SparseInputLinear(Linear):
    """On the CPU after a ReLU, a layer that reads only the weights of inputs that are not zero.

    A trained network's activations can be 90% zeros, so this is the same sum for a fraction of
    the work.
    """

    _DENSE_ABOVE = 0.3
    # A strip of this many outputs stays in the cache while every row reads it.
    _STRIP = 96

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._strips = [strip.t().contiguous() for strip in weight.split(self._STRIP)]
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        flat = x.numpy().reshape(-1)
        active = np.flatnonzero(flat != 0)
        if len(active) > self._DENSE_ABOVE * len(flat):
            parts = [x @ strip for strip in self._strips]
        else:
            firsts = np.arange(rows + 1) * inputs
            bounds = np.searchsorted(active, firsts)
            columns = active - firsts[:-1].repeat(np.diff(bounds))
            which, starts, values = map(torch.from_numpy, (columns, bounds[:-1], flat[active]))
            parts = [
                torch.embedding_bag(strip, which, starts, per_sample_weights=values)[0]
                for strip in self._strips
            ]
        product = torch.cat(parts, dim=1)
        return product if self._bias is None else product.add_(self._bias)


def make_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    kernel = fastest_cpu_kernel() if weight.device.type == "cpu" else Linear
    return kernel(weight, bias)


@functools.cache
def fastest_cpu_kernel() -> type[Linear]:
    """Chosen by timing: the gap depends on the CPU, and oneDNN's operators are private."""
    try:
        return min(OneDnnLinear, Linear, key=seconds_per_row)
    except (AttributeError, RuntimeError):
        return Linear


def seconds_per_row(kernel: type[Linear]) -> float:
    layer, total = kernel(torch.ones(1536, 768), None), 0.0
    for rows in (16, _TYPICAL_ROWS):
        product = functools.partial(layer, torch.ones(rows, 768))
        total += min(timeit.repeat(product, number=1, repeat=7)) / rows
    return total
