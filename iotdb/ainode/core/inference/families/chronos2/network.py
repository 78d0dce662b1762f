"""Chronos-2's network. A block attends along time, then across columns, and ends in an MLP."""

from __future__ import annotations

import threading
from collections.abc import Generator
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ...nn.checkpoint import Checkpoint
from ...nn.kernels import Kernels, Norm, Operand
from ...nn.launch import Forward, Inputs, Work
from ...nn.linear import Linear
from ...nn.patches import PatchMlp, cut_patches, standard_scaling
from ...nn.pruning import live_neurons
from ...nn.rotary import Rotary, RotaryQkv
from ..t5 import after_norm
from .facts import Chronos2Facts

# A covariate that was constant and then changes is the most sensitive input found. A block's
# tolerance moves its answers by under 0.1 of the bound; 1e-3 passes it. What the head adds is
# the answer itself.
_BLOCK_TOLERANCE, _HEAD_TOLERANCE = 1e-4, 1e-8
_KINDS = "weight", "bias"

UnivariateTokens = tuple[int, int] | None
"""(tokens, output tokens) of the one-column series, which come first. None if there is no other."""


class _Layout:
    """The attention plans for a layer that computes all tokens, or only the output tokens."""

    def __init__(
        self, inputs: Inputs, univariate: UnivariateTokens, outputs_only: bool, kernels: Kernels
    ) -> None:
        self.kept, prefix = inputs["kept"], "kept_" if outputs_only else ""
        queries = inputs["outputs" if outputs_only else "lengths"]
        self.along_time = kernels.attention(queries, inputs["lengths"])
        self.univariate = None if univariate is None else univariate[outputs_only]
        if univariate is not None:
            self.peer_order, self.peer_places = inputs[f"{prefix}order"], inputs[f"{prefix}places"]
            sizes = inputs[f"{prefix}sizes"]
            self.across_targets = kernels.attention(sizes, sizes)


class _Peers:
    """The attention across columns. It is a quarter of the weights, and many never need it."""

    def __init__(self, checkpoint: Checkpoint, part: str) -> None:
        self._source: Checkpoint | tuple[Linear, Linear] = checkpoint
        self._part, self._lock = part, threading.Lock()

    def layers(self) -> tuple[Linear, Linear]:
        """In and out."""
        with self._lock:
            if isinstance(checkpoint := self._source, Checkpoint):
                into = [after_norm(checkpoint, self._part, f"self_attention.{n}") for n in "qkv"]
                out = checkpoint.linear(f"{self._part}.self_attention.o")
                self._source = checkpoint.kernels.linear(torch.cat(into)), out
            return cast(tuple[Linear, Linear], self._source)


class _Block:
    def __init__(self, checkpoint: Checkpoint, held: Checkpoint, index: int, last: bool) -> None:
        prefix, config = f"encoder.block.{index}.layer", checkpoint.config
        self._kernels = kernels = checkpoint.kernels
        self._heads = heads = config["num_heads"]
        self._head_size = config["d_kv"]
        self.norm = self._next_norm = Norm(config.get("layer_norm_epsilon", 1e-6), centred=False)
        if last:
            gain = checkpoint["encoder.final_layer_norm.weight"]
            self._next_norm = replace(self.norm, gain=gain, replaces=True)

        weights = [after_norm(checkpoint, f"{prefix}.0", f"self_attention.{n}") for n in "qkv"]
        self._time_in = RotaryQkv(kernels, heads, last, weights)
        self._time_out = checkpoint.linear(f"{prefix}.0.self_attention.o")

        value = after_norm(checkpoint, f"{prefix}.1", "self_attention.v")
        output = checkpoint[f"{prefix}.1.self_attention.o.weight"]
        # A token with no peers attends only to itself, which leaves one matrix.
        self._univariate = kernels.linear((output.double() @ value.double()).float())
        self._peers = _Peers(held, f"{prefix}.1")

        expand = after_norm(checkpoint, f"{prefix}.2", "mlp.wi")
        contract = checkpoint[f"{prefix}.2.mlp.wo.weight"]
        live = live_neurons(expand, None, contract, _BLOCK_TOLERANCE)
        self._expand = kernels.linear(expand.index_select(0, live))
        self._contract = kernels.linear_after_relu(
            contract.gather(1, live.expand(len(contract), -1))
        )

    def __call__(
        self, hidden: Tensor, normal: Operand, phases: Tensor, layout: _Layout
    ) -> tuple[Tensor, Operand]:
        kernels = self._kernels
        hidden, queries, known = self._time_in(hidden, normal, phases, layout.kept)
        mixed = layout.along_time(queries, known, 0)
        hidden, normal = kernels.add_normalise(self._time_out, mixed, hidden, self.norm)
        hidden, normal = self._attend_across_targets(hidden, normal, layout)
        active = kernels.activate(self._expand, normal, "relu")
        return kernels.add_normalise(self._contract, active, hidden, self._next_norm)

    def _attend_across_targets(
        self, hidden: Tensor, normal: Operand, layout: _Layout
    ) -> tuple[Tensor, Operand]:
        kernels, heads, univariate = self._kernels, self._heads, layout.univariate
        if univariate is None:
            return kernels.add_normalise(self._univariate, normal, hidden, self.norm)
        peers_in, peers_out = self._peers.layers()
        projected = kernels.project(peers_in, normal[univariate:][layout.peer_order])
        projected = projected.view(-1, 3 * heads, self._head_size)
        mixed = layout.across_targets(projected[:, :heads], projected[:, heads:], 0)
        mixed = mixed[layout.peer_places]
        peers = kernels.add_normalise(peers_out, mixed, hidden[univariate:], self.norm)
        if not univariate:
            return peers
        alone = kernels.add_normalise(
            self._univariate, normal[:univariate], hidden[:univariate], self.norm
        )
        return torch.cat([alone[0], peers[0]]), torch.cat([alone[1], peers[1]])


class _Head:
    """Its last sum is float64. In float32, that sum's rounding was most of an answer's error."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        (into, bias), (out_of, out_bias), (skip, skip_bias) = (
            [checkpoint[f"output_patch_embedding.{part}_layer.{kind}"] for kind in _KINDS]
            for part in ("hidden", "output", "residual")
        )
        gain = checkpoint["encoder.final_layer_norm.weight"]
        live = live_neurons(into * gain, bias, out_of, _HEAD_TOLERANCE)
        self._hidden = checkpoint.float32_kernels.linear(into[live], bias[live])
        weight = torch.cat([out_of[:, live], skip], dim=1)
        self._output = Linear(weight.double(), out_bias.double() + skip_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._output(torch.cat([self._hidden.relu(x), x], dim=1).double())


class Chronos2Network:
    """From `Rows` to [output tokens, the model's levels, patch], in the inputs' own units."""

    def __init__(self, facts: Chronos2Facts, checkpoint: Checkpoint) -> None:
        config, self._kernels = checkpoint.config, checkpoint.kernels
        own, self._patch = config["chronos_config"], facts.patch_points
        self._time_scale = own.get("time_encoding_scale") or own["context_length"]
        self._arcsinh = own.get("use_arcsinh", False)
        self._embed = PatchMlp(
            checkpoint, "input_patch_embedding", "relu", self._kernels, sparse=True
        )
        self._register = checkpoint["shared.weight"][1:2]
        held, last = checkpoint.held(), facts.layers - 1
        self._blocks = [_Block(checkpoint, held, n, n == last) for n in range(facts.layers)]
        self._rotary = Rotary(config["d_kv"], config.get("rope_theta", 1e4), checkpoint.device)
        self._head = _Head(checkpoint)

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        rows, offsets = inputs["rows"], inputs["offsets"][:, None]
        patches = cut_patches(inputs, self._patch)
        context = patches.masked_fill(offsets >= 0, torch.nan)
        level, scale = (e[rows] for e in standard_scaling(context, rows, len(inputs["lengths"])))

        hidden = self._embed(self._features((patches - level) / scale, patches.isnan(), offsets))
        hidden = torch.where(offsets == 0, self._register, hidden)
        final = yield from self._encode(hidden, inputs, cast(UnivariateTokens, work.variant))

        predicted, kept = self._head(final), inputs["kept"]
        predicted = predicted.sinh_() if self._arcsinh else predicted
        return [predicted.mul_(scale[kept]).add_(level[kept]).view(len(kept), -1, self._patch)]

    def _features(self, scaled: Tensor, missing: Tensor, offsets: Tensor) -> Tensor:
        """Each token's times, values and mask."""
        firsts = (offsets - (offsets > 0).long()) * self._patch
        times = (firsts + torch.arange(self._patch, device=firsts.device)) / self._time_scale
        values = (scaled.asinh_() if self._arcsinh else scaled).float().masked_fill_(missing, 0)
        return torch.cat([times, values, (~missing).float()], dim=1)

    def _encode(
        self, hidden: Tensor, inputs: Inputs, univariate: UnivariateTokens
    ) -> Generator[float, None, Tensor]:
        """The final states of the output tokens."""
        phases = self._rotary.phases(inputs["positions"])
        layout = _Layout(inputs, univariate, False, self._kernels)
        hidden, normal = self._kernels.normalise(hidden, self._blocks[0].norm)
        for done, block in enumerate(self._blocks[:-1], 1):
            hidden, normal = block(hidden, normal, phases, layout)
            yield done / len(self._blocks)
        layout = _Layout(inputs, univariate, True, self._kernels)
        return self._blocks[-1](hidden, normal, phases, layout)[0]
