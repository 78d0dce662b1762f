"""The linear layer in plain torch, from which those with other kernels derive."""

from __future__ import annotations

import functools
import timeit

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


def seconds_per_row(kernel: type[Linear]) -> float:
    layer, total = kernel(torch.ones(1536, 768), None), 0.0
    for rows in (16, _TYPICAL_ROWS):
        product = functools.partial(layer, torch.ones(rows, 768))
        total += min(timeit.repeat(product, number=1, repeat=7)) / rows
    return total
