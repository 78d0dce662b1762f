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
from ..t5 import fold_norm_gain
from .facts import BoltFacts


class _Mlp:
    """A block's feed-forward layers, and the norm that follows the block."""

    def __init__(self, checkpoint: Checkpoint, part: str, next_norm: Norm) -> None:
        self._kernels = checkpoint.kernels
        self._next_norm = next_norm
        self._expand = self._kernels.linear(fold_norm_gain(checkpoint, part, "DenseReluDense.wi"))
        contract = checkpoint[f"{part}.DenseReluDense.wo.weight"]
        self._contract = self._kernels.linear_after_relu(contract)

    def __call__(self, hidden: Tensor, normed: Operand) -> tuple[Tensor, Operand]:
        activated = self._kernels.activate(self._expand, normed, "relu")
        return self._kernels.add_normalise(self._contract, activated, hidden, self._next_norm)


class _EncoderBlock:
    """Self-attention and an MLP. It takes and returns [tokens, width], and its norm."""

    def __init__(self, checkpoint: Checkpoint, index: int, norm: Norm, next_norm: Norm) -> None:
        prefix = f"encoder.block.{index}.layer"
        self._kernels = checkpoint.kernels
        self._heads = checkpoint.config["num_heads"]
        self._norm = norm
        qkv = [fold_norm_gain(checkpoint, f"{prefix}.0", f"SelfAttention.{name}") for name in "qkv"]
        self._qkv = self._kernels.linear(torch.cat(qkv))
        self._attention_out = checkpoint.linear(f"{prefix}.0.SelfAttention.o")
        self._mlp = _Mlp(checkpoint, f"{prefix}.1", next_norm)

    def __call__(
        self, hidden: Tensor, normed: Operand, attend: Attention
    ) -> tuple[Tensor, Operand]:
        kernels = self._kernels
        projected = kernels.project(self._qkv, normed).view(len(normed), 3 * self._heads, -1)
        queries = projected[:, : self._heads]
        keys_values = projected[:, self._heads :]
        attended = attend(queries, keys_values, 0)
        hidden, normed = kernels.add_normalise(self._attention_out, attended, hidden, self._norm)
        return self._mlp(hidden, normed)


class _DecoderBlock:
    """Self-attention, attention to the encoder's states, and an MLP, for one token in each row.

    A row has one query and many keys, so it is cheaper to apply the key and value matrices on the
    query's side. Each head then attends to the encoder's states as they are.
    """

    def __init__(self, checkpoint: Checkpoint, index: int, norm: Norm, next_norm: Norm) -> None:
        prefix = f"decoder.block.{index}.layer"
        self._norm = norm
        self._kernels = kernels = checkpoint.kernels
        value = fold_norm_gain(checkpoint, f"{prefix}.0", "SelfAttention.v")
        output = checkpoint[f"{prefix}.0.SelfAttention.o.weight"]
        # A lone token attends only to itself, which leaves one matrix.
        self._self_attention = kernels.linear((output.double() @ value.double()).float())
        self._query = kernels.linear(fold_norm_gain(checkpoint, f"{prefix}.1", "EncDecAttention.q"))
        # These two matrices are [heads, head size, width].
        by_head = checkpoint.config["num_heads"], -1
        self._key = checkpoint[f"{prefix}.1.EncDecAttention.k.weight"].unflatten(0, by_head)
        self._value = checkpoint[f"{prefix}.1.EncDecAttention.v.weight"].unflatten(0, by_head)
        self._attention_out = checkpoint.linear(f"{prefix}.1.EncDecAttention.o")
        self._mlp = _Mlp(checkpoint, f"{prefix}.2", next_norm)

    def __call__(
        self, hidden: Tensor, normed: Operand, attend: Attention, keys_values: Tensor
    ) -> tuple[Tensor, Operand]:
        kernels = self._kernels
        heads, _, width = self._key.shape
        hidden, normed = kernels.add_normalise(self._self_attention, normed, hidden, self._norm)
        queries = kernels.project(self._query, normed).view(len(normed), heads, -1)
        # The axes are the row (r), the head (h), the head's size (s) and the width (w).
        queries = torch.einsum("rhs,hsw->rhw", queries, self._key).contiguous()
        attended = attend(queries.view(-1, 1, width), keys_values, 0).view(-1, heads, width)
        values = kernels.operand(torch.einsum("rhw,hsw->rhs", attended, self._value).flatten(1))
        hidden, normed = kernels.add_normalise(self._attention_out, values, hidden, self._norm)
        return self._mlp(hidden, normed)


def _bias_by_distance(checkpoint: Checkpoint) -> Tensor:
    """Return T5's position bias, as [heads, the distances from -max_distance to max_distance].

    Each direction has half of the buckets. Half of those stand for one distance each, and the rest
    grow logarithmically.
    """
    by_bucket = checkpoint["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
    max_distance = checkpoint.config.get("relative_attention_max_distance", 128)
    per_direction = len(by_bucket) // 2
    exact = per_direction // 2
    signed_distance = torch.arange(-max_distance, max_distance + 1)
    distance = signed_distance.abs()
    log_share = (distance.clamp(min=exact) / exact).log() / math.log(max_distance / exact)
    far_bucket = (exact + (log_share * (per_direction - exact)).long()).clamp(max=per_direction - 1)
    bucket = torch.where(distance < exact, distance, far_bucket)
    return by_bucket[torch.where(signed_distance > 0, bucket + per_direction, bucket)].t()


class BoltNetwork:
    """Scales, encodes and decodes each row, and returns its quantiles in the input's units.

    A row is one path of one series. Its tokens are its patches and then the register, a learnt
    token with no values. The inputs are the flat `values`, the `TOKEN_ARRAYS` with an entry for
    each token, and `lengths`, which counts each row's tokens.
    """

    def __init__(self, facts: BoltFacts, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        self._facts = facts
        self._kernels = checkpoint.kernels
        self._norm = Norm(config.get("layer_norm_epsilon", 1e-6), centred=False)
        self._embed = PatchMlp(
            checkpoint, "input_patch_embedding", "relu", self._kernels, sparse=True
        )
        special_tokens = checkpoint["shared.weight"]
        self._decoder_start = special_tokens[config.get("decoder_start_token_id", 0)]
        self._register = special_tokens[1]
        self._bias = _bias_by_distance(checkpoint).contiguous()
        encoder_norms = self._norms_after_blocks(checkpoint, "encoder", facts.layers)
        self._encoder = [
            _EncoderBlock(checkpoint, index, self._norm, next_norm)
            for index, next_norm in enumerate(encoder_norms)
        ]
        decoder_layers = config.get("num_decoder_layers") or facts.layers
        decoder_norms = self._norms_after_blocks(checkpoint, "decoder", decoder_layers)
        self._decoder = [
            _DecoderBlock(checkpoint, index, self._norm, next_norm)
            for index, next_norm in enumerate(decoder_norms)
        ]
        self._head = PatchMlp(
            checkpoint, "output_patch_embedding", "relu", checkpoint.float32_kernels
        )

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        """Yield the share done after each encoder block, and return [rows, levels, points]."""
        rows = inputs["rows"]
        lengths = inputs["lengths"]
        # The patches are [tokens, patch] in float64. The level and the scale are [rows, 1].
        patches = cut_patches(inputs, self._facts.patch_points)
        level, scale = standard_scaling(patches, rows, len(lengths))
        missing = patches.isnan()
        scaled = ((patches - level[rows]) / scale[rows]).float()
        hidden = self._embed(torch.cat([scaled.masked_fill_(missing, 0), ~missing], dim=1))
        is_register = inputs["counts"][:, None] == 0
        hidden = torch.where(is_register, self._register, hidden)

        bias = PositionBias(self._bias, inputs["positions"])
        attend = self._kernels.attention(lengths, lengths, bias=bias)
        hidden, normed = self._kernels.normalise(hidden, self._norm)
        for blocks_done, block in enumerate(self._encoder, 1):
            hidden, normed = block(hidden, normed, attend)
            if blocks_done < len(self._encoder):
                yield blocks_done / len(self._encoder)

        decoded = self._decode(hidden, lengths)
        predicted = self._head(decoded).double().mul_(scale).add_(level)
        return [predicted.view(len(lengths), -1, self._facts.pass_points)]

    def _norms_after_blocks(self, checkpoint: Checkpoint, stack: str, layers: int) -> list[Norm]:
        """Return the norm after each block. All gains but the last are folded into matrices."""
        gain = checkpoint[f"{stack}.final_layer_norm.weight"]
        return [self._norm] * (layers - 1) + [replace(self._norm, gain=gain, replaces=True)]

    def _decode(self, encoded: Tensor, lengths: Tensor) -> Tensor:
        """Return the decoder's state, [rows, width], from the encoder's, [tokens, width]."""
        # Each head counts as a query. A row that only fills up a recorded graph has none.
        query_counts = lengths.clamp(max=1) * self._facts.heads
        attend = self._kernels.in_float32().attention(query_counts, lengths)
        keys_values = torch.stack([encoded, encoded], dim=1)
        hidden = self._decoder_start.repeat(len(lengths), 1)
        hidden, normed = self._kernels.normalise(hidden, self._norm)
        for block in self._decoder:
            hidden, normed = block(hidden, normed, attend, keys_values)
        return hidden
