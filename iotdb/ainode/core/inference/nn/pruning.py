"""Finds the ReLU neurons that the weights alone prove dead, whatever the input."""

from __future__ import annotations

import torch
from torch import Tensor

# Matrix kernels work in blocks of 24 or 64, and each other size of layer needs kernels of its own.
_BLOCK = 192


def live_neurons(into: Tensor, bias: Tensor | None, out_of: Tensor, tolerance: float) -> Tensor:
    """The neurons to keep, in order. `into` follows an RMS norm, and holds its gain.

    That norm's result is no longer than the root of its width, which bounds what a neuron can add
    to the output. The dropped ones' bounds, as one vector, are within `tolerance` of the bound of
    one strong neuron. So the choice does not depend on the weights' scale.
    """
    highest = into.norm(dim=1) * into.shape[1] ** 0.5 + (0 if bias is None else bias)
    reach = highest.clamp(min=0) * out_of.square().sum(0).sqrt_()
    ascending, order = reach.double().cpu().sort(stable=True)
    strong = ascending[len(order) * 3 // 4]
    # With a weight that is not finite, nothing is proven.
    dead = int((ascending.square().cumsum(0).sqrt() < tolerance * strong).sum())
    dead = dead // _BLOCK * _BLOCK if torch.isfinite(ascending[-1]) else 0
    return order[dead:].sort().values.to(into.device)
