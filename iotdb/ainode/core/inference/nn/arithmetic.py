"""Linear layers that multiply in fewer bits. No scale is ever shared between rows."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from .linear import Linear

_LARGEST_LIFTED_WEIGHT = 2**14
_SAMPLE_ROWS = 32
_BYTE_ZERO = 128
_LEAST_CUBLAS_ROWS = 17


class Float16Linear(Linear):
    operand_type = torch.float16

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self.late_bias = weight.to(self.operand_type).contiguous(), bias

    def product(self, operand: Tensor) -> Tensor:
        return functional.linear(operand, self._weight)

    def __call__(self, x: Tensor) -> Tensor:
        product = self.product(x.to(self.operand_type)).float()
        return product if self.late_bias is None else product.add_(self.late_bias)


class Bfloat16Linear(Float16Linear):
    operand_type = torch.bfloat16


class SplitLinear(Linear):
    """float32's accuracy from float16 products: each matrix is a high half plus a low one.

    Three of the four products matter, and they are one call. The two small ones come first, so
    that the accumulator does not round them away.
    """

    operand_type = torch.float16
    parts = 3

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        # A power of two lifts the low half out of the subnormal range, and loses nothing.
        lift = _LARGEST_LIFTED_WEIGHT / 2.0 ** math.frexp(weight.abs().max().item())[1]
        high, low = _halves(weight * lift)
        self._weight = torch.cat([high, low, high], dim=1)
        self.late_scale, self.late_bias = 1 / lift, None
        self.late_scale, self.late_bias = self.late_scale * self._shortfall(weight), bias

    def _shortfall(self, weight: Tensor) -> float:
        """Tensor cores round each sum toward zero, so products come out a little small."""
        draw = torch.Generator().manual_seed(0)
        x = torch.randn(_SAMPLE_ROWS, weight.shape[1], generator=draw).to(weight.device)
        right, found = x.double() @ weight.double().t(), self(x).double()
        return (right.square().sum() / (right * found).sum()).nan_to_num(1).item()

    def product(self, operand: Tensor) -> Tensor:
        if operand.is_cuda:
            return torch.mm(operand, self._weight.t(), out_dtype=torch.float32)
        return functional.linear(operand.float(), self._weight.float())

    def __call__(self, x: Tensor) -> Tensor:
        high, low = _halves(x)
        product = self.product(torch.cat([low, high, high], dim=1)).mul_(self.late_scale)
        return product if self.late_bias is None else product.add_(self.late_bias)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    high = x.half()
    return high, (x - high).half()


class Int8Linear(Linear):
    """Bytes, with a scale for each row of the input and of the weights."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._steps = _steps(weight, 127 if weight.is_cuda else _largest_safe_weight())
        self._weight = (weight / self._steps).round_().to(torch.int8).contiguous()
        self._steps, self._bias = self._steps.flatten(), bias
        self._on_cpu = None if weight.is_cuda else _OneDnnBytes(self._weight, self._steps)
        if self._on_cpu:
            del self._weight

    def __call__(self, x: Tensor) -> Tensor:
        steps = _steps(x, 127)
        if self._on_cpu:
            # The cast truncates, so the half rounds.
            product = self._on_cpu((x * steps.reciprocal()).add_(_BYTE_ZERO + 0.5).byte())
        else:
            padding = 0, 0, 0, max(0, _LEAST_CUBLAS_ROWS - len(x))
            signed = functional.pad((x / steps).round_().to(torch.int8), padding)
            product = torch._int_mm(signed, self._weight.t())[: len(x)] * self._steps
        product.mul_(steps)
        return product if self._bias is None else product.add_(self._bias)


def _steps(x: Tensor, largest: int) -> Tensor:
    return x.abs().amax(dim=1, keepdim=True).div_(largest).clamp_(min=1e-30)


class _OneDnnBytes:
    """Unsigned bytes times signed ones, which is the form that the CPU's instructions take."""

    def __init__(self, weight: Tensor, steps: Tensor) -> None:
        self._weight = torch.ops.onednn.qlinear_prepack(weight, [256, weight.shape[1]])
        self._steps, self._zeros = steps, torch.zeros(len(steps), dtype=torch.int64)

    def __call__(self, x: Tensor) -> Tensor:
        weights = self._weight, self._steps, self._zeros
        return torch.ops.onednn.qlinear_pointwise.default(
            x, 1.0, _BYTE_ZERO, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )


@functools.cache
def _largest_safe_weight() -> int:
    """Without VNNI, the CPU adds pairs of products in 16 bits, which full bytes would overflow."""
    size = 64
    layer = _OneDnnBytes(torch.full((size, size), 127, dtype=torch.int8), torch.ones(size))
    product = layer(torch.full((size, size), _BYTE_ZERO + 127, dtype=torch.uint8))
    return 127 if (product == size * 127**2).all() else 63


ARITHMETICS: dict[str, type[Linear]] = {
    "split float16": SplitLinear,
    "float16": Float16Linear,
    "bfloat16": Bfloat16Linear,
    "int8": Int8Linear,
}
