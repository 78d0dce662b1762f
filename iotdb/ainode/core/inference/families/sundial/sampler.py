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
# One product computes the modulation for about this many pairs of a step and a series.
_MODULATION_ROWS = 256
# A GPU records graphs for these numbers of series, each with room for a few blocks of noise.
_SERIES_BUCKETS = 1, 4, 8, 16, 32, 64, 96, 128, 192, 256
_DRAWS_IN_A_GRAPH = 4
# The model was trained on times from 0 to this, which it embeds as sine and cosine waves.
_TIME_RANGE = 1000
_LONGEST_TIME_PERIOD = 10_000


class Sampler:
    """Turns noise into samples of the future, as [series, samples, points], still normalised.

    The model starts from x = noise, and takes Euler steps x += (output(h) - noise) / steps. Here h
    is what a few residual blocks make of input(x), and `input` and `output` are linear layers.

    Our loop carries input(x) rather than x, so both layers fold into one matrix, and the last x is
    `output` of the mean h. The blocks' modulation depends on the series and the step but not on the
    sample, so it is computed for many steps at once.

    The arrays are flat. `states` is [series, width], `noise` is [blocks of noise, samples, points],
    and `draws` says which block each series starts from. The variant is the number of samples.
    """

    def __init__(self, checkpoint: Checkpoint, facts: SundialFacts) -> None:
        self._facts = facts
        self._kernels = checkpoint.kernels
        self._steps = facts.sampling_steps
        self._times = _embed_times(checkpoint, self._steps)
        self._condition = checkpoint.float32_linear(f"{_NET}.cond_embed", bias=True)

        self._blocks = []
        terms = []
        for index in range(facts.sampler_depth):
            block = f"{_NET}.res_blocks.{index}"
            first_layer = checkpoint.linear(f"{block}.mlp.0", bias=True)
            second_layer = checkpoint.linear(f"{block}.mlp.2", bias=True)
            self._blocks.append((first_layer, second_layer))
            terms += _modulation_terms(checkpoint, block, is_block=True)
        terms += _modulation_terms(checkpoint, f"{_NET}.final_layer", is_block=False)
        modulation = torch.cat(terms)
        self._modulation = self._kernels.linear(modulation[:, :-1], modulation[:, -1].clone())

        input_weight = checkpoint[f"{_NET}.input_proj.weight"]
        self._input_bias = checkpoint[f"{_NET}.input_proj.bias"]
        output_weight = checkpoint[f"{_NET}.final_layer.linear.weight"]
        output_bias = checkpoint[f"{_NET}.final_layer.linear.bias"]
        self._input = checkpoint.float32_kernels.linear(input_weight)
        self._output = checkpoint.float32_kernels.linear(output_weight, output_bias)
        step_weight = (input_weight.double() @ output_weight.double() / self._steps).float()
        step_bias = input_weight @ output_bias / self._steps
        self._euler_step = self._kernels.linear(step_weight, step_bias)

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        """Yield the share done between steps, and return the samples."""
        kernels = self._kernels
        width = self._facts.width
        points = self._facts.pass_points
        steps = self._steps
        samples = cast(int, work.variant)
        conditions = self._condition(inputs["states"].view(-1, width).float())
        noise = self._input(inputs["noise"].view(-1, points).float()).view(-1, samples, width)
        # From here on, the tensors are [series x samples, width].
        noise = noise[inputs["draws"]].view(-1, width)
        carried = noise + self._input_bias
        hidden_sum = torch.zeros_like(noise)
        previous_output: Operand | None = None
        for step, (norms, gates) in enumerate(self._modulations(conditions)):
            if previous_output is None:
                carried, normed = kernels.normalise(carried, norms[0])
            else:
                yield step / steps
                carried = carried.sub(noise, alpha=1 / steps)
                carried, normed = kernels.add_normalise(
                    self._euler_step, previous_output, carried, norms[0]
                )
            hidden = carried
            for (first, second), norm, gate in zip(self._blocks, norms[1:], gates, strict=True):
                activated = kernels.activate(first, normed, "silu")
                hidden, normed = kernels.add_normalise(second, activated, hidden, norm, gate)
            hidden_sum.add_(hidden)
            previous_output = normed
        return [self._output(hidden_sum.div_(steps)).view(-1, samples, points)]

    def dummy_inputs(self) -> Iterator[Work]:
        """Yield inputs in the shapes for which a GPU records graphs, with the default samples."""
        samples = self._facts.sample_count({})
        for series in _SERIES_BUCKETS:
            noise = min(series, _DRAWS_IN_A_GRAPH) * samples * self._facts.pass_points
            arrays = zeros({"draws": series}, states=series * self._facts.width, noise=noise)
            yield Work(arrays, variant=samples)

    def _modulations(self, conditions: Tensor) -> Iterator[tuple[list[Norm], tuple[Tensor, ...]]]:
        """Yield each step's norms, one before each block and one after the last, and its gates."""
        kernels = self._kernels
        series, width = conditions.shape
        for times in self._times.split(max(1, _MODULATION_ROWS // series)):
            features = kernels.operand(functional.silu(times[:, None] + conditions).view(-1, width))
            for modulation in kernels.project(self._modulation, features).split(series):
                terms = modulation.split(width, dim=1)
                shifts = terms[0::3]
                gains = terms[1::3]
                gates = terms[2::3]
                # The norm after the last block has no gate, and replaces the hidden state.
                norms = [
                    Norm(_EPSILON, gain=gain, shift=shift, replaces=index == len(gates))
                    for index, (gain, shift) in enumerate(zip(gains, shifts, strict=True))
                ]
                yield norms, gates


def _embed_times(checkpoint: Checkpoint, steps: int) -> Tensor:
    """Return the embedding of each Euler step's time, as [steps, width]."""
    count = checkpoint[f"{_NET}.time_embed.mlp.0.weight"].shape[1] // 2
    indices = torch.arange(count, dtype=torch.float32)
    frequencies = torch.exp(-math.log(_LONGEST_TIME_PERIOD) * indices / count)
    angles = (torch.arange(steps) / steps * _TIME_RANGE)[:, None] * frequencies
    waves = torch.cat([angles.cos(), angles.sin()], dim=1).to(checkpoint.device)
    first_layer = checkpoint.float32_linear(f"{_NET}.time_embed.mlp.0", bias=True)
    second_layer = checkpoint.float32_linear(f"{_NET}.time_embed.mlp.2", bias=True)
    return second_layer(functional.silu(first_layer(waves)))


def _modulation_terms(checkpoint: Checkpoint, name: str, is_block: bool) -> list[Tensor]:
    """Return the matrices that give a shift, a scale and, for a block, a gate.

    Each has its bias as its last column. The model multiplies by 1 + scale, so that 1 is folded in,
    and so are the weight and the bias of the block's own norm.
    """
    weight = checkpoint[f"{name}.adaLN_modulation.1.weight"]
    bias = checkpoint[f"{name}.adaLN_modulation.1.bias"]
    shift, scale, *gate = torch.cat([weight, bias[:, None]], dim=1).chunk(3 if is_block else 2)
    scale[:, -1] += 1
    if is_block:
        shift = shift + checkpoint[f"{name}.in_ln.bias"][:, None] * scale
        scale = scale * checkpoint[f"{name}.in_ln.weight"][:, None]
    return [shift, scale, *gate]
