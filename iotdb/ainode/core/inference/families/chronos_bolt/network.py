"""Chronos-Bolt's network, from rows of tokens to [rows, the model's levels, one pass's points]."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...nn.attention import Attention, PositionBias
from ...nn.checkpoint import Checkpoint
from ...nn.kernels import Norm, Operand
from ...nn.launch import Forward, Inputs, Work
from ...nn.patches import PatchMlp, cut_patches, standard_scaling
from ..t5 import after_norm
from .facts import BoltFacts


class _Mlp:
    def __init__(self, checkpoint: Checkpoint, part: str, next_norm: Norm) -> None:
        self._kernels, self._next_norm = checkpoint.kernels, next_norm
        self._expand = self._kernels.linear(after_norm(checkpoint, part, "DenseReluDense.wi"))
        contract = checkpoint[f"{part}.DenseReluDense.wo.weight"]
        self._contract = self._kernels.linear_after_relu(contract)

    def __call__(self, hidden: Tensor, normal: Operand) -> tuple[Tensor, Operand]:
        active = self._kernels.activate(self._expand, normal, "relu")
        return self._kernels.add_normalise(self._contract, active, hidden, self._next_norm)


class _EncoderBlock:
    def __init__(self, checkpoint: Checkpoint, index: int, norm: Norm, next_norm: Norm) -> None:
        prefix, self._kernels = f"encoder.block.{index}.layer", checkpoint.kernels
        self._heads, self._norm = checkpoint.config["num_heads"], norm
        into = [after_norm(checkpoint, f"{prefix}.0", f"SelfAttention.{n}") for n in "qkv"]
        self._into = self._kernels.linear(torch.cat(into))
        self._out = checkpoint.linear(f"{prefix}.0.SelfAttention.o")
        self._mlp = _Mlp(checkpoint, f"{prefix}.1", next_norm)

    def __call__(self, hidden: Tensor, x: Operand, attend: Attention) -> tuple[Tensor, Operand]:
        kernels, heads = self._kernels, self._heads
        projected = kernels.project(self._into, x).view(len(x), 3 * heads, -1)
        mixed = attend(projected[:, :heads], projected[:, heads:], 0)
        return self._mlp(*kernels.add_normalise(self._out, mixed, hidden, self._norm))


class _DecoderBlock:
    """A row has one query and many keys, so the key and value matrices move to the query's side.

    Each head then attends to the encoder's states as they are.
    """

    def __init__(self, checkpoint: Checkpoint, index: int, norm: Norm, next_norm: Norm) -> None:
        prefix, self._norm = f"decoder.block.{index}.layer", norm
        self._kernels = kernels = checkpoint.kernels
        value = after_norm(checkpoint, f"{prefix}.0", "SelfAttention.v")
        output = checkpoint[f"{prefix}.0.SelfAttention.o.weight"]
        # A lone token attends only to itself, which leaves one matrix.
        self._itself = kernels.linear((output.double() @ value.double()).float())
        self._query = kernels.linear(after_norm(checkpoint, f"{prefix}.1", "EncDecAttention.q"))
        by_head = checkpoint.config["num_heads"], -1
        self._keys, self._values = (
            checkpoint[f"{prefix}.1.EncDecAttention.{n}.weight"].unflatten(0, by_head) for n in "kv"
        )
        self._out = checkpoint.linear(f"{prefix}.1.EncDecAttention.o")
        self._mlp = _Mlp(checkpoint, f"{prefix}.2", next_norm)

    def __call__(
        self, hidden: Tensor, x: Operand, attend: Attention, encoded: Tensor
    ) -> tuple[Tensor, Operand]:
        kernels, (heads, _, width) = self._kernels, self._keys.shape
        hidden, x = kernels.add_normalise(self._itself, x, hidden, self._norm)
        queries = kernels.project(self._query, x).view(len(x), heads, -1)
        queries = torch.einsum("rhs,hsw->rhw", queries, self._keys).contiguous()
        mixed = attend(queries.view(-1, 1, width), encoded, 0).view(-1, heads, width)
        values = torch.einsum("rhw,hsw->rhs", mixed, self._values).flatten(1)
        x = kernels.operand(values)
        return self._mlp(*kernels.add_normalise(self._out, x, hidden, self._norm))


def _bias_by_distance(checkpoint: Checkpoint) -> Tensor:
    """T5's buckets: half for each direction, of which half are exact and the rest logarithmic."""
    by_bucket = checkpoint["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
    reach, half = checkpoint.config.get("relative_attention_max_distance", 128), len(by_bucket) // 2
    signed, exact = torch.arange(-reach, reach + 1), half // 2
    distance = signed.abs()
    share = (distance.clamp(min=exact) / exact).log() / math.log(reach / exact)
    far = (exact + (share * (half - exact)).long()).clamp(max=half - 1)
    return by_bucket[torch.where(distance < exact, distance, far) + half * (signed > 0)].t()


class BoltNetwork:
    """A row's last token is the register, which has no values."""

    def __init__(self, facts: BoltFacts, checkpoint: Checkpoint) -> None:
        config, self._facts, self._kernels = checkpoint.config, facts, checkpoint.kernels
        self._norm = norm = Norm(config.get("layer_norm_epsilon", 1e-6), centred=False)

        def next_norms(stack: str, layers: int) -> list[Norm]:
            gain = checkpoint[f"{stack}.final_layer_norm.weight"]
            return [*[norm] * (layers - 1), replace(norm, gain=gain, replaces=True)]

        self._embed = PatchMlp(checkpoint, "input_patch_embedding", "relu", self._kernels, True)
        tokens = checkpoint["shared.weight"]
        self._start, self._register = tokens[config.get("decoder_start_token_id", 0)], tokens[1]
        self._bias = _bias_by_distance(checkpoint).contiguous()
        norms = next_norms("encoder", facts.layers)
        self._encoder = [_EncoderBlock(checkpoint, n, norm, own) for n, own in enumerate(norms)]
        norms = next_norms("decoder", config.get("num_decoder_layers") or facts.layers)
        self._decoder = [_DecoderBlock(checkpoint, n, norm, own) for n, own in enumerate(norms)]
        self._head = PatchMlp(
            checkpoint, "output_patch_embedding", "relu", checkpoint.float32_kernels
        )

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        rows, lengths, kernels = inputs["rows"], inputs["lengths"], self._kernels
        patches = cut_patches(inputs, self._facts.patch_points)
        level, scale = standard_scaling(patches, rows, len(lengths))
        missing, scaled = patches.isnan(), ((patches - level[rows]) / scale[rows]).float()
        hidden = self._embed(torch.cat([scaled.masked_fill_(missing, 0), ~missing], dim=1))
        hidden = torch.where(inputs["counts"][:, None] == 0, self._register, hidden)

        bias = PositionBias(self._bias, inputs["positions"])
        attend = kernels.attention(lengths, lengths, bias=bias)
        hidden, x = kernels.normalise(hidden, self._norm)
        for done, block in enumerate(self._encoder, 1):
            hidden, x = block(hidden, x, attend)
            if done < len(self._encoder):
                yield done / len(self._encoder)

        predicted = self._head(self._decode(hidden, lengths)).double().mul_(scale).add_(level)
        return [predicted.view(len(lengths), -1, self._facts.step_points)]

    def _decode(self, encoded: Tensor, lengths: Tensor) -> Tensor:
        queries = lengths.clamp(max=1) * self._facts.heads
        attend = self._kernels.in_float32().attention(queries, lengths)
        known = torch.stack([encoded, encoded], dim=1)
        hidden, x = self._kernels.normalise(self._start.repeat(len(lengths), 1), self._norm)
        for block in self._decoder:
            hidden, x = block(hidden, x, attend, known)
        return hidden
