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

# The compiled functions take an empty array in place of a missing gain or shift.
_ABSENT = np.empty(0, np.float32)


class CpuKernels(Kernels):
    """Kernels whose products, norms and attention are compiled for this processor."""

    float32_layer = PanelLinear
    attention_plan = CpuAttention

    def in_float32(self) -> Kernels:
        return CpuKernels()

    def linear_after_relu(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return SparseInputLinear(weight, bias)

    def normalise(self, hidden: Tensor, norm: Norm) -> tuple[Tensor, Operand]:
        hidden = hidden.contiguous()
        normalised = torch.empty_like(hidden)
        gain = _ABSENT if norm.gain is None else norm.gain.numpy().ravel()
        shift = _ABSENT if norm.shift is None else norm.shift.numpy().ravel()
        _normalise(hidden.numpy(), norm.centred, norm.epsilon, gain, shift, normalised.numpy())
        next_hidden = normalised if norm.replaces else hidden
        return next_hidden, normalised

    def normalise_and_rotate(self, heads: Tensor, norm: Norm, phases: Tensor) -> None:
        assert norm.gain is not None
        tokens, head_count, head_size = heads.shape
        token_stride = heads.stride(0)
        # Numba uses vector instructions only on an array that it knows to be contiguous.
        flat = heads.as_strided([(tokens - 1) * token_stride + head_count * head_size], [1])
        rotations = torch.view_as_real(phases).flatten(2)
        _normalise_and_rotate(
            flat.numpy(), token_stride, norm.epsilon, norm.gain.numpy(), rotations.numpy()
        )


@njit(forceinline=True)
def _terms_of_row(terms: Floats, row: int, rows: int, width: int) -> Floats:
    """Return the row's gain or shift. `terms` has one for each equally long run of rows."""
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
    """Write the layer norm or the RMS norm of each row of x to `out`."""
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


@compiled(
    njit,
    "void(float32[::1], int64, float32, float32[:, ::1], float32[:, :, ::1])",
    nogil=True,
    error_model="numpy",
    fastmath={"reassoc"},
)
def _normalise_and_rotate(
    flat: Floats, token_stride: int, epsilon: float, gains: Floats, rotations: Floats
) -> None:
    """Apply an RMS norm and then a rotation to each head of each token, in place.

    `rotations` is [tokens, 1 or heads, head size], and holds a cosine and a sine for each pair.
    """
    heads, head_size = gains.shape
    normalised = np.empty(head_size, np.float32)
    for token in range(len(rotations)):
        for head in range(heads):
            start = token * token_stride + head * head_size
            x = flat[start : start + head_size]
            squares = np.float32(0)
            for k in range(head_size):
                squares += x[k] * x[k]
            scale = np.float32(1) / np.sqrt(squares / np.float32(head_size) + epsilon)
            for k in range(head_size):
                normalised[k] = x[k] * scale * gains[head, k]
            rotation = rotations[token, min(head, rotations.shape[1] - 1)]
            for pair in range(head_size // 2):
                first = normalised[2 * pair]
                second = normalised[2 * pair + 1]
                x[2 * pair] = first * rotation[2 * pair] - second * rotation[2 * pair + 1]
                x[2 * pair + 1] = first * rotation[2 * pair + 1] + second * rotation[2 * pair]
