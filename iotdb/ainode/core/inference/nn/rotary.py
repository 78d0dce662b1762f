"""Rotary position embedding as one complex multiplication."""

from __future__ import annotations

import torch
from torch import Tensor


def pair_up(projection: Tensor, heads: int) -> Tensor:
    """Reorder a query or key projection's outputs so that each rotating pair is adjacent.

    The checkpoints pair feature i with i + half. Queries and keys are reordered alike, so their
    products do not change.
    """
    return projection.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


class Rotary:
    def __init__(self, head_size: int, base: float, device: torch.device) -> None:
        exponents = torch.arange(0, head_size, 2, device=device).float() / head_size
        self._frequencies = 1.0 / base**exponents

    def phases(self, positions: Tensor) -> Tensor:
        """[tokens, 1, head size / 2], complex."""
        angles = positions.float()[:, None, None] * self._frequencies
        return torch.complex(angles.cos(), angles.sin())


def rotate_(features: Tensor, phases: Tensor) -> Tensor:
    """Rotate [tokens, heads, head size] in place."""
    torch.view_as_complex(features.unflatten(-1, (-1, 2))).mul_(phases)
    return features
