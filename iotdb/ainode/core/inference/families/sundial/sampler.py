"""Sundial's flow-matching head, rearranged to do each piece of arithmetic once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from ...nn.checkpoint import Checkpoint
from ...nn.kernels import Norm, Operand
from ...nn.launch import Forward, Inputs, Work, zeros
from .facts import SundialFacts

_NET = "flow_loss.net"
_EPSILON = 1e-6
_MODULATION_ROWS = 256
_SERIES_BUCKETS = 1, 4, 8, 16, 32, 64, 96, 128, 192, 256
_DRAWS_IN_A_GRAPH = 4


class Sampler:
    """Euler steps x += (out(h) - noise) / steps, where h is computed from in(x).

    The loop carries in(x) rather than x, so `out` and `in` fold into one matrix, and the last x is
    `out` of the mean h. The modulation depends on the request and the step but not on the sample,
    so it is computed for many steps at once.

    The arrays are each series' `states` and `draws`, which says whose `noise` it starts from. The
    variant is the number of samples, and the result is [series, samples, points].
    """

    def __init__(self, checkpoint: Checkpoint, facts: SundialFacts) -> None:
        self._facts, self._kernels = facts, checkpoint.kernels
        self._steps, self._device = facts.sampling_steps, checkpoint.device
        self._times = self._embed_times(checkpoint)
        self._condition = checkpoint.float32_linear(f"{_NET}.cond_embed", bias=True)
        blocks = [f"{_NET}.res_blocks.{n}" for n in range(facts.sampler_depth)]
        self._blocks = [
            [checkpoint.linear(f"{block}.mlp.{n}", bias=True) for n in (0, 2)] for block in blocks
        ]
        terms = [term for block in blocks for term in _modulation_terms(checkpoint, block, True)]
        terms += _modulation_terms(checkpoint, f"{_NET}.final_layer", False)
        modulation = torch.cat(terms)
        self._modulation = self._kernels.linear(modulation[:, :-1], modulation[:, -1].clone())

        into, self._in_bias = (checkpoint[f"{_NET}.input_proj.{n}"] for n in ("weight", "bias"))
        out, out_bias = (checkpoint[f"{_NET}.final_layer.linear.{n}"] for n in ("weight", "bias"))
        self._in = checkpoint.float32_kernels.linear(into)
        self._out = checkpoint.float32_kernels.linear(out, out_bias)
        out_in = (into.double() @ out.double() / self._steps).float()
        self._euler_step = self._kernels.linear(out_in, into @ out_bias / self._steps)

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        kernels, width, steps = self._kernels, self._facts.width, self._steps
        samples, points = cast(int, work.variant), self._facts.step_points
        conditions = self._condition(inputs["states"].view(-1, width).float())
        noise = self._in(inputs["noise"].view(-1, points).float()).view(-1, samples, width)
        noise = noise[inputs["draws"]].view(-1, width)
        carried, total = noise + self._in_bias, torch.zeros_like(noise)
        features: Operand | None = None
        for step, (norms, gates) in enumerate(self._modulations(conditions)):
            if features is None:
                carried, x = kernels.normalise(carried, norms[0])
            else:
                yield step / steps
                carried = carried.sub(noise, alpha=1 / steps)
                carried, x = kernels.add_normalise(self._euler_step, features, carried, norms[0])
            hidden = carried
            for (first, second), norm, gate in zip(self._blocks, norms[1:], gates, strict=True):
                active = kernels.activate(first, x, "silu")
                hidden, x = kernels.add_normalise(second, active, hidden, norm, gate)
            total, features = total.add_(hidden), x
        return [self._out(total.div_(steps)).view(-1, samples, points)]

    def dummy_inputs(self) -> Iterator[Work]:
        samples = self._facts.samples({})
        for series in _SERIES_BUCKETS:
            noise = min(series, _DRAWS_IN_A_GRAPH) * samples * self._facts.step_points
            arrays = zeros({"draws": series}, states=series * self._facts.width, noise=noise)
            yield Work(arrays, variant=samples)

    def _modulations(self, conditions: Tensor) -> Iterator[tuple[list[Norm], tuple[Tensor, ...]]]:
        """For each step, the norm before each block and after the last, and each block's gate."""
        kernels, (series, width) = self._kernels, conditions.shape
        for times in self._times.split(max(1, _MODULATION_ROWS // series)):
            x = kernels.operand(functional.silu(times[:, None] + conditions).view(-1, width))
            for modulation in kernels.project(self._modulation, x).split(series):
                terms = modulation.split(width, dim=1)
                norms = [
                    Norm(_EPSILON, True, terms[n + 1], terms[n], replaces=n == len(terms) - 2)
                    for n in range(0, len(terms), 3)
                ]
                yield norms, terms[2::3]

    def _embed_times(self, checkpoint: Checkpoint) -> Tensor:
        half = checkpoint[f"{_NET}.time_embed.mlp.0.weight"].shape[1] // 2
        frequencies = torch.exp(-math.log(10_000) * torch.arange(half, dtype=torch.float32) / half)
        angles = (torch.arange(self._steps) / self._steps * 1000)[:, None] * frequencies
        waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(self._device)
        names = (f"{_NET}.time_embed.mlp.{n}" for n in (0, 2))
        first, second = (checkpoint.float32_linear(name, bias=True) for name in names)
        return second(functional.silu(first(waves)))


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
