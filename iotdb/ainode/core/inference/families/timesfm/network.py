"""TimesFM's network. It sees scaled values only, and gives them too."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ...nn.attention import Attention
from ...nn.checkpoint import Checkpoint
from ...nn.decoder_layers import run_layers
from ...nn.kernels import Norm, Operand
from ...nn.launch import Forward, Inputs, Work
from ...nn.patches import PatchMlp, cut_patches
from ...nn.rotary import Rotary, RotaryQkv, pair_up
from .facts import TimesFmFacts

_ROTARY_BASE = 10_000
_NORM = Norm(1e-6, centred=False)


class _Layer:
    """Each branch has a norm before it, whose gain is in the weights, and one after it."""

    def __init__(self, checkpoint: Checkpoint, facts: TimesFmFacts, index: int) -> None:
        def own(name: str) -> Tensor:
            return checkpoint[f"stacked_xf.{index}.{name}"]

        self._kernels = kernels = checkpoint.kernels
        self._index, self._heads = index, facts.heads
        into = own("attn.qkv_proj.weight").mul_(own("pre_attn_ln.scale")).chunk(3)
        self._qkv = RotaryQkv(kernels, facts.heads, index == facts.layers - 1, into)
        # A score is a sum of products, so the queries can carry the keys' gain too.
        gain = functional.softplus(own("attn.per_dim_scale.per_dim_scale")) / math.log(2)
        gain *= own("attn.query_ln.scale") * own("attn.key_ln.scale") / len(gain) ** 0.5
        self._query_norm = replace(_NORM, gain=pair_up(gain, 1))
        self._out = kernels.linear(own("attn.out.weight"))
        self._expand = kernels.linear(own("ff0.weight").mul_(own("pre_ff_ln.scale")))
        self._contract = kernels.linear(own("ff1.weight"))
        self._after_attention = replace(_NORM, branch_gain=own("post_attn_ln.scale"))
        self._after_mlp = replace(_NORM, branch_gain=own("post_ff_ln.scale"))

    def __call__(
        self, hidden: Tensor, x: Operand, phases: Tensor, attend: Attention, ends: Tensor
    ) -> tuple[Tensor, Operand]:
        """The last layer computes only each sequence's last token, at the rows `ends`."""
        kernels = self._kernels
        hidden, queries, known = self._qkv(hidden, x, phases, ends)
        kernels.normalise_heads(queries, self._query_norm)
        kernels.normalise_heads(known[:, : self._heads], _NORM)
        mixed = attend(queries, known, self._index)
        hidden, x = kernels.add_normalise(self._out, mixed, hidden, self._after_attention)
        active = kernels.activate(self._expand, x, "silu")
        return kernels.add_normalise(self._contract, active, hidden, self._after_mlp)


class Head:
    """From last states to [sequences, levels, the points of one pass], for a choice of levels."""

    def __init__(
        self, checkpoint: Checkpoint, facts: TimesFmFacts, kind: str, levels: slice
    ) -> None:
        name, self._step = f"output_projection_{kind}", facts.step_points
        self._hidden = checkpoint.float32_linear(f"{name}.hidden_layer")
        both = [checkpoint[f"{name}.{part}_layer.weight"] for part in ("output", "residual")]
        # Each point has a mean, and then its quantiles.
        by_pass = torch.cat(both, dim=1).unflatten(0, (-1, self._step, 1 + len(facts.quantiles)))
        chosen = by_pass[:, :, 1:][:, :, levels].transpose(1, 2)
        linear = checkpoint.float32_kernels.linear
        self._passes = [linear(weight.flatten(0, 1).clone()) for weight in chosen]

    def __call__(self, states: Tensor, nth_pass: int = 0) -> Tensor:
        features = torch.cat([functional.silu(self._hidden(states)), states], dim=1)
        return self._passes[nth_pass](features).view(len(states), -1, self._step)


class TimesFmNetwork:
    """From `DecoderInputs` to each sequence's next medians and its last state."""

    def __init__(self, facts: TimesFmFacts, checkpoint: Checkpoint) -> None:
        self._patch, self._kernels = facts.patch_points, checkpoint.kernels
        self._embed = PatchMlp(checkpoint, "tokenizer", "silu", self._kernels)
        self._layers = [_Layer(checkpoint, facts, n) for n in range(facts.layers)]
        self._rotary = Rotary(facts.width // facts.heads, _ROTARY_BASE, checkpoint.device)
        middle = len(facts.quantiles) // 2
        self._median = Head(checkpoint, facts, "point", slice(middle, middle + 1))

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        patches = cut_patches(inputs, self._patch).float()
        padding = patches.isnan()
        hidden = self._embed(torch.cat([patches.masked_fill_(padding, 0), padding], dim=1))
        kernels, embedded = self._kernels, self._kernels.normalise(hidden, _NORM)
        states = yield from run_layers(self._layers, kernels, self._rotary, embedded, inputs, work)
        return [self._median(states)[:, 0], states]
