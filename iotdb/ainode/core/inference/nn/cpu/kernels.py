"""The CPU's kernels: compiled products, attention and norms. The rest is torch's."""

from __future__ import annotations

import numpy as np
import torch
from numba import njit
from torch import Tensor

from ..kernels import Kernels, Norm, Operand
from ..linear import Linear
from .attention import CpuAttention
from .compiling import compiled
from .linear import PanelLinear, SparseInputLinear
from .vectors import Floats

_ABSENT = np.empty(0, np.float32)


class CpuKernels(Kernels):
    float32_layer = PanelLinear
    attention_plan = CpuAttention

    def in_float32(self) -> Kernels:
        return CpuKernels()

    def linear_after_relu(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return SparseInputLinear(weight, bias)

    def normalise(self, hidden: Tensor, norm: Norm) -> tuple[Tensor, Operand]:
        hidden = hidden.contiguous()
        normal = torch.empty_like(hidden)
        gain = _ABSENT if norm.gain is None else norm.gain.numpy().ravel()
        shift = _ABSENT if norm.shift is None else norm.shift.numpy().ravel()
        _normalise(hidden.numpy(), norm.centred, norm.epsilon, gain, shift, normal.numpy())
        return normal if norm.replaces else hidden, normal


@njit(forceinline=True)
def _terms_of_row(terms: Floats, row: int, rows: int, width: int) -> Floats:
    """The row's gain or shift. `terms` holds one for each of several equal runs of rows."""
    run = row * (len(terms) // width) // rows
    return terms[run * width : (run + 1) * width]


@compiled(
    njit,
    "void(float32[:, ::1], boolean, float32, float32[::1], float32[::1], float32[:, ::1])",
    nogil=True,
    error_model="numpy",
    # Sums may be taken in any order, which lets them use vector instructions.
    fastmath={"reassoc"},
)
def _normalise(
    x: Floats, centred: bool, epsilon: float, gains: Floats, shifts: Floats, out: Floats
) -> None:
    rows, width = x.shape
    for row in range(rows):
        mean = np.float32(0)
        if centred:
            for k in range(width):
                mean += x[row, k]
            mean /= np.float32(width)
        squares = np.float32(0)
        for k in range(width):
            squares += (x[row, k] - mean) * (x[row, k] - mean)
        scale = np.float32(1) / np.sqrt(squares / np.float32(width) + epsilon)
        for k in range(width):
            out[row, k] = (x[row, k] - mean) * scale
        gain = _terms_of_row(gains, row, rows, width)
        for k in range(len(gain)):
            out[row, k] *= gain[k]
        shift = _terms_of_row(shifts, row, rows, width)
        for k in range(len(shift)):
            out[row, k] += shift[k]
