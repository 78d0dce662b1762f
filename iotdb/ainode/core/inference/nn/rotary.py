"""Rotary position embedding as one complex multiplication."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .kernels import Kernels, Operand
from .linear import Linear


def pair_up(projection: Tensor, heads: int) -> Tensor:
    """Reorder a query or key projection's outputs so that each rotating pair is adjacent.

    The checkpoints pair feature i with i + half. Queries and keys are reordered alike, so their
    products do not change.
    """
    return projection.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def pair_up_query_and_key(projections: Sequence[Tensor], heads: int) -> list[Tensor]:
    """Return the query, key and value projections, with `pair_up` applied to the first two."""
    query, key, value = projections
    return [pair_up(query, heads), pair_up(key, heads), value]


class Rotary:
    """The rotation frequencies of a model's rotary position embedding."""

    def __init__(self, head_size: int, base: float, device: torch.device) -> None:
        exponents = torch.arange(0, head_size, 2, device=device).float() / head_size
        self.frequencies = 1.0 / base**exponents

    def phases(self, positions: Tensor) -> Tensor:
        """Return the rotation for each token's position, as complex [tokens, 1, head size / 2]."""
        angles = positions.float()[:, None, None] * self.frequencies
        return torch.complex(angles.cos(), angles.sin())


class RotaryQkv:
    """Projects a layer's queries, keys and values, and rotates the queries and keys by position.

    The last layer needs every token's key and value, but queries only for the tokens that are read.
    """

    def __init__(
        self,
        kernels: Kernels,
        heads: int,
        last: bool,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor] = (),
    ) -> None:
        """`weights` and `biases` are the query's, the key's and the value's, in that order."""
        self._kernels = kernels
        self._heads = heads
        weights = pair_up_query_and_key(weights, heads)
        if biases:
            biases = pair_up_query_and_key(biases, heads)
        self._separate_query: Linear | None = None
        if last:
            self._separate_query = kernels.linear(weights[0], biases[0] if biases else None)
            weights = weights[1:]
            biases = biases[1:]
        joint_bias = torch.cat(list(biases)) if biases else None
        self._joint = kernels.linear(torch.cat(list(weights)), joint_bias)

    def __call__(
        self, hidden: Tensor, x: Operand, phases: Tensor, read_rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the hidden states that go on, their queries, and all tokens' keys and values.

        In the last layer, only the tokens in `read_rows` go on. The shapes of the queries and of
        the keys and values are those that an `Attention` takes.
        """
        rotate = self._kernels.rotate
        heads = self._heads
        if self._separate_query is None:
            projected = rotate(self._joint, x, phases, 2 * heads)
            return hidden, projected[:, :heads], projected[:, heads:]
        keys_values = rotate(self._joint, x, phases, heads)
        queries = rotate(self._separate_query, x[read_rows], phases[read_rows], heads)
        return hidden[read_rows], queries, keys_values
