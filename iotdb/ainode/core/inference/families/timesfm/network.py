"""TimesFM's network. Its inputs and its outputs are both scaled."""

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
    """Attention and an MLP, each with a norm before it and one after it.

    The gain of the norm before is folded into the weights.
    """

    def __init__(self, checkpoint: Checkpoint, facts: TimesFmFacts, index: int) -> None:
        def tensor(name: str) -> Tensor:
            return checkpoint[f"stacked_xf.{index}.{name}"]

        self._kernels = kernels = checkpoint.kernels
        self._index = index
        self._heads = facts.heads
        qkv = tensor("attn.qkv_proj.weight").mul_(tensor("pre_attn_ln.scale")).chunk(3)
        is_last = index == facts.layers - 1
        self._qkv = RotaryQkv(kernels, facts.heads, is_last, qkv)
        # A score is a sum of products, so the queries can carry the keys' gain too.
        gain = functional.softplus(tensor("attn.per_dim_scale.per_dim_scale")) / math.log(2)
        gain *= tensor("attn.query_ln.scale") * tensor("attn.key_ln.scale") / len(gain) ** 0.5
        self._query_norm = replace(_NORM, gain=pair_up(gain, 1))
        self._attention_out = kernels.linear(tensor("attn.out.weight"))
        self._expand = kernels.linear(tensor("ff0.weight").mul_(tensor("pre_ff_ln.scale")))
        self._contract = kernels.linear(tensor("ff1.weight"))
        self._after_attention = replace(_NORM, branch_gain=tensor("post_attn_ln.scale"))
        self._after_mlp = replace(_NORM, branch_gain=tensor("post_ff_ln.scale"))

    def __call__(
        self, hidden: Tensor, normed: Operand, phases: Tensor, attend: Attention, last_rows: Tensor
    ) -> tuple[Tensor, Operand]:
        """Return the next hidden states and their norm.

        The last layer computes only each sequence's last token, whose indices are `last_rows`.
        """
        kernels = self._kernels
        hidden, queries, keys_values = self._qkv(hidden, normed, phases, last_rows)
        kernels.normalise_heads(queries, self._query_norm)
        kernels.normalise_heads(keys_values[:, : self._heads], _NORM)
        attended = attend(queries, keys_values, self._index)
        hidden, normed = kernels.add_normalise(
            self._attention_out, attended, hidden, self._after_attention
        )
        activated = kernels.activate(self._expand, normed, "silu")
        return kernels.add_normalise(self._contract, activated, hidden, self._after_mlp)


class Head:
    """Maps last states, [sequences, width], to [sequences, levels, the points of one pass].

    `kind` is "point" or "quantiles", and `levels` selects the levels to compute. The quantile head
    reaches several passes ahead, so its last layer is split into one part for each pass.
    """

    def __init__(
        self, checkpoint: Checkpoint, facts: TimesFmFacts, kind: str, levels: slice
    ) -> None:
        name = f"output_projection_{kind}"
        self._step = facts.pass_points
        self._hidden = checkpoint.float32_linear(f"{name}.hidden_layer")
        weights = [checkpoint[f"{name}.{part}_layer.weight"] for part in ("output", "residual")]
        # The output layer and the residual layer become one product. Its outputs are
        # [passes, points, the mean and then the levels].
        outputs_shape = -1, self._step, 1 + len(facts.quantiles)
        by_pass = torch.cat(weights, dim=1).unflatten(0, outputs_shape)
        chosen = by_pass[:, :, 1:][:, :, levels].transpose(1, 2)
        linear = checkpoint.float32_kernels.linear
        self._layer_by_pass = [linear(weight.flatten(0, 1).clone()) for weight in chosen]

    def __call__(self, states: Tensor, pass_index: int = 0) -> Tensor:
        """Predict the points of the pass that lies `pass_index` passes after these states."""
        features = torch.cat([functional.silu(self._hidden(states)), states], dim=1)
        return self._layer_by_pass[pass_index](features).view(len(states), -1, self._step)


class TimesFmNetwork:
    """Maps `DecoderInputs` to medians, [sequences, points], and last states, [sequences, width]."""

    def __init__(self, facts: TimesFmFacts, checkpoint: Checkpoint) -> None:
        self._patch = facts.patch_points
        self._kernels = checkpoint.kernels
        self._embed = PatchMlp(checkpoint, "tokenizer", "silu", self._kernels)
        self._layers = [_Layer(checkpoint, facts, index) for index in range(facts.layers)]
        self._rotary = Rotary(facts.width // facts.heads, _ROTARY_BASE, checkpoint.device)
        middle = len(facts.quantiles) // 2
        self._median_head = Head(checkpoint, facts, "point", slice(middle, middle + 1))

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        patches = cut_patches(inputs, self._patch).float()
        is_padding = patches.isnan()
        hidden = self._embed(torch.cat([patches.masked_fill_(is_padding, 0), is_padding], dim=1))
        kernels = self._kernels
        embedded = kernels.normalise(hidden, _NORM)
        states = yield from run_layers(self._layers, kernels, self._rotary, embedded, inputs, work)
        return [self._median_head(states)[:, 0], states]
