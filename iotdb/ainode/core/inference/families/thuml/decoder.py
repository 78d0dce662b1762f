"""The decoder's layers: causal rotary attention with a cache, and a gated MLP."""

from __future__ import annotations

from collections.abc import Callable, Generator

import torch
from torch import Tensor

from ...nn.attention import Attention
from ...nn.checkpoint import Checkpoint
from ...nn.decoder_layers import run_layers
from ...nn.kernels import Norm, Operand
from ...nn.launch import Inputs, Work
from ...nn.patches import cut_patches, moments
from ...nn.rotary import Rotary, RotaryQkv
from .facts import ThumlFacts

# The models ignore the rope_theta in their config.
_ROTARY_BASE = 10_000
_EPSILON = 1e-5


class _Layer:
    """One layer. Of its two `norms`, the first follows the attention and the second the MLP."""

    def __init__(
        self, checkpoint: Checkpoint, facts: ThumlFacts, index: int, norms: list[Norm]
    ) -> None:
        prefix = f"model.layers.{index}"
        self._kernels = kernels = checkpoint.kernels
        self._index = index
        self._after_attention, self._after_mlp = norms

        def projections(kind: str) -> list[Tensor]:
            query, key, value = (
                checkpoint[f"{prefix}.self_attn.{name}_proj.{kind}"] for name in "qkv"
            )
            # The queries carry the scale of the attention scores.
            return [query * (facts.width // facts.heads) ** -0.5, key, value]

        is_last = index == facts.layers - 1
        self._qkv = RotaryQkv(
            kernels, facts.heads, is_last, projections("weight"), projections("bias")
        )
        self._attention_out = checkpoint.linear(f"{prefix}.self_attn.o_proj")
        gate_up = [checkpoint[f"{prefix}.ffn_layer.{name}_proj.weight"] for name in ("gate", "up")]
        self._gate_up = kernels.linear(torch.cat(gate_up))
        self._down = checkpoint.linear(f"{prefix}.ffn_layer.down_proj")

    def __call__(
        self, hidden: Tensor, normed: Operand, phases: Tensor, attend: Attention, last_rows: Tensor
    ) -> tuple[Tensor, Operand]:
        """Return the next hidden states and their norm.

        The last layer computes only each series' last token, whose indices are `last_rows`.
        """
        kernels = self._kernels
        hidden, queries, keys_values = self._qkv(hidden, normed, phases, last_rows)
        attended = attend(queries, keys_values, self._index)
        hidden, normed = kernels.add_normalise(
            self._attention_out, attended, hidden, self._after_attention
        )
        activated = kernels.activate(self._gate_up, normed, "gated silu")
        return kernels.add_normalise(self._down, activated, hidden, self._after_mlp)


class Decoder:
    """The stack of layers.

    With `pre_norm`, a norm comes before each attention and each MLP. Without it, a norm comes after
    each and replaces the hidden state.
    """

    def __init__(self, checkpoint: Checkpoint, facts: ThumlFacts, pre_norm: bool) -> None:
        def read_norm(name: str, replaces: bool) -> Norm:
            gain, shift = checkpoint.layer(name, bias=True)
            return Norm(_EPSILON, centred=True, gain=gain, shift=shift, replaces=replaces)

        norms = []
        for index in range(facts.layers):
            norms.append(read_norm(f"model.layers.{index}.norm1", replaces=not pre_norm))
            norms.append(read_norm(f"model.layers.{index}.norm2", replaces=not pre_norm))
        norms.append(read_norm("model.norm", replaces=True))
        # The kernels fuse each residual sum with the norm that follows it. That leaves one norm
        # over: the first with `pre_norm`, and otherwise the last.
        self._first_norm = norms.pop(0) if pre_norm else None
        self._last_norm = None if pre_norm else norms.pop()
        self._layers = [
            _Layer(checkpoint, facts, index, norms[2 * index : 2 * index + 2])
            for index in range(facts.layers)
        ]
        self._kernels = checkpoint.kernels
        self._rotary = Rotary(facts.width // facts.heads, _ROTARY_BASE, checkpoint.device)

    def run(self, hidden: Tensor, inputs: Inputs, work: Work) -> Generator[float, None, Tensor]:
        """Map [tokens, width] to each series' last state, [series, width], and extend its cache."""
        kernels = self._kernels
        if self._first_norm:
            embedded = kernels.normalise(hidden, self._first_norm)
        else:
            embedded = hidden, kernels.operand(hidden)
        hidden = yield from run_layers(self._layers, kernels, self._rotary, embedded, inputs, work)
        if self._last_norm:
            hidden, _ = kernels.normalise(hidden, self._last_norm)
        return hidden


def patches_and_scaling(
    inputs: Inputs, patch: int, deviation: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the patches, [tokens, patch], and each series' level and scale.

    A series that is not to be normalised gets 0 and 1. `deviation` computes the scale from the sum
    of the squared distances from the mean, and the number of points.
    """
    stays_raw = inputs["normalised"] == 0
    patches = cut_patches(inputs, patch)
    count, level, squares = moments(patches, inputs["rows"], len(stays_raw))
    level.masked_fill_(stays_raw, 0)
    scale = deviation(squares, count).masked_fill_(stays_raw, 1)
    return patches, level, scale
