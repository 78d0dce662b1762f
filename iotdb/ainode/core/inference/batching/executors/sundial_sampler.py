"""Sundial's flow-matching head, rearranged to do each piece of arithmetic once."""

from __future__ import annotations

import math
from collections.abc import Generator

import torch
from torch import Tensor
from torch.nn import functional

from ..models.sundial import SundialFacts
from .checkpoint import Checkpoint
from .linear import make_linear

_NET = "flow_loss.net"
_EPSILON = 1e-6
_MODULATION_ROWS = 256


class Sampler:
    """Euler steps x += (out(h) - noise) / steps, where h is computed from in(x).

    The loop carries in(x) rather than x, so `out` and `in` fold into one matrix, and the last x is
    `out` of the mean h. The modulation depends on the request and the step but not on the sample,
    so it is computed for many steps at once.
    """

    def __init__(self, checkpoint: Checkpoint, facts: SundialFacts) -> None:
        self._steps, self._device = facts.sampling_steps, checkpoint.device
        self._times = self._embed_times(checkpoint)
        self._condition = checkpoint.linear(f"{_NET}.cond_embed", bias=True)
        blocks = [f"{_NET}.res_blocks.{n}" for n in range(facts.sampler_depth)]
        self._blocks = [
            [checkpoint.linear(f"{block}.mlp.{n}", bias=True) for n in (0, 2)] for block in blocks
        ]
        terms = [term for block in blocks for term in _modulation_terms(checkpoint, block, True)]
        terms += _modulation_terms(checkpoint, f"{_NET}.final_layer", False)
        modulation = torch.cat(terms)
        self._modulation = make_linear(modulation[:, :-1], modulation[:, -1].clone())

        into, out = (
            checkpoint[f"{_NET}.input_proj.weight"],
            checkpoint[f"{_NET}.final_layer.linear.weight"],
        )
        out_bias = checkpoint[f"{_NET}.final_layer.linear.bias"]
        self._in, self._in_bias = make_linear(into), checkpoint[f"{_NET}.input_proj.bias"]
        self._out = make_linear(out, out_bias)
        self._out_in = make_linear((into.double() @ out.double()).float(), into @ out_bias)

    def run(self, final: Tensor, noise: Tensor, done: float) -> Generator[float, None, Tensor]:
        """[requests, width] and [requests, samples, points] -> samples of the same shape."""
        conditions, steps = self._condition(final), self._steps
        projected_noise = self._in(noise.to(self._device))
        carried = projected_noise + self._in_bias
        total = torch.zeros_like(carried)
        step = 0
        for times in self._times.split(max(1, _MODULATION_ROWS // len(final))):
            modulations = self._modulation(functional.silu(times[:, None] + conditions))
            for modulation in modulations:
                features = self._features(carried, modulation[:, None].split(final.shape[1], -1))
                total += features
                step += 1
                if step < steps:
                    carried.add_(self._out_in(features).sub_(projected_noise), alpha=1 / steps)
                    yield done + (1 - done) * step / steps
        return self._out(total.div_(steps))

    def _features(self, hidden: Tensor, terms: tuple[Tensor, ...]) -> Tensor:
        for n, (first, second) in enumerate(self._blocks):
            shift, scale, gate = terms[3 * n : 3 * n + 3]
            hidden = torch.addcmul(
                hidden, gate, second(first.silu(_modulate(hidden, shift, scale)))
            )
        return _modulate(hidden, *terms[-2:])

    def _embed_times(self, checkpoint: Checkpoint) -> Tensor:
        half = checkpoint[f"{_NET}.time_embed.mlp.0.weight"].shape[1] // 2
        frequencies = torch.exp(-math.log(10_000) * torch.arange(half, dtype=torch.float32) / half)
        angles = (torch.arange(self._steps) / self._steps * 1000)[:, None] * frequencies
        waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(self._device)
        first, second = (checkpoint.linear(f"{_NET}.time_embed.mlp.{n}", bias=True) for n in (0, 2))
        return second(first.silu(waves))


def _modulate(hidden: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(
        shift, scale, functional.layer_norm(hidden, hidden.shape[-1:], eps=_EPSILON)
    )


def _modulation_terms(checkpoint: Checkpoint, name: str, is_block: bool) -> list[Tensor]:
    """Shift, scale and (for a block) gate, each a matrix with its bias as the last column.

    The `1 +` of the scale and the block's own norm parameters are folded in.
    """
    weight, bias = (checkpoint[f"{name}.adaLN_modulation.1.{kind}"] for kind in ("weight", "bias"))
    shift, scale, *gate = torch.cat([weight, bias[:, None]], dim=1).chunk(3 if is_block else 2)
    scale[:, -1] += 1
    if is_block:
        shift = shift + checkpoint[f"{name}.in_ln.bias"][:, None] * scale
        scale = scale * checkpoint[f"{name}.in_ln.weight"][:, None]
    return [shift, scale, *gate]
