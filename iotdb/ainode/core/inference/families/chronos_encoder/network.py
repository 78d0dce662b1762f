"""The encoder's outline. A block attends along time, then across columns, and ends in an MLP."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from ...nn.checkpoint import Checkpoint
from ...nn.kernels import Kernels, Norm, Operand
from ...nn.launch import Forward, Inputs, Work
from ...nn.linear import Linear
from ...nn.patches import cut_patches, standard_scaling
from ...nn.rotary import pair_up_query_and_key
from ..t5 import fold_norm_gain
from .facts import EncoderFacts
from .rows import Variant


class TokenLayout:
    """The attention plans for a layer that computes all tokens, or only the output tokens.

    `kept` holds the indices of the output tokens. `rows._peer_arrays` explains the peers' arrays.
    """

    def __init__(
        self, inputs: Inputs, variant: Variant, outputs_only: bool, kernels: Kernels
    ) -> None:
        self.kept = inputs["kept"]
        queries = inputs["outputs" if outputs_only else "lengths"]
        self.along_time = kernels.attention(queries, inputs["lengths"])
        self.univariate: int | None = None
        """How many leading tokens belong to one-column series, or None if all of them do."""
        if variant.univariate is not None:
            prefix = "kept_" if outputs_only else ""
            all_tokens, output_tokens = variant.univariate
            self.univariate = output_tokens if outputs_only else all_tokens
            self.peer_order = inputs[f"{prefix}order"]
            self.peer_places = inputs[f"{prefix}places"]
            self.peer_counts = inputs[f"{prefix}peer_counts"]
            sizes = inputs[f"{prefix}sizes"]
            self.across_columns = kernels.attention(sizes, sizes)


class ColumnAttention:
    """The attention across a series' columns, and the norm after it.

    `part` is the prefix of its tensors' names. `held` is a checkpoint that can still be read after
    loading, from which the weights for several columns are read on first use.
    """

    def __init__(self, checkpoint: Checkpoint, held: Checkpoint, part: str, norm: Norm) -> None:
        self._kernels = checkpoint.kernels
        self._heads = checkpoint.config["num_heads"]
        self._head_size = checkpoint.config["d_kv"]
        self._norm = norm
        value = fold_norm_gain(checkpoint, part, "self_attention.v")
        output = checkpoint[f"{part}.self_attention.o.weight"]
        # A token with no peers attends only to itself, which leaves one matrix.
        self._lone_column = self._kernels.linear((output.double() @ value.double()).float())
        self._part = part
        self._peer_source: Checkpoint | tuple[Linear, Linear] = held
        self._lock = threading.Lock()

    def __call__(
        self,
        hidden: Tensor,
        normed: Operand,
        layout: TokenLayout,
        prepare: Callable[[Tensor, Tensor], None] | None = None,
    ) -> tuple[Tensor, Operand]:
        """Return the new hidden states and their norm.

        `prepare` may change the queries and the keys in place. Both are [tokens, heads, head size],
        in the peers' order.
        """
        kernels = self._kernels
        heads = self._heads
        univariate = layout.univariate
        if univariate is None:
            return kernels.add_normalise(self._lone_column, normed, hidden, self._norm)
        peer_qkv, peer_output = self._load_peer_layers()
        projected = kernels.project(peer_qkv, normed[univariate:][layout.peer_order])
        projected = projected.view(-1, 3 * heads, self._head_size)
        if prepare:
            prepare(projected[:, :heads], projected[:, heads : 2 * heads])
        attended = layout.across_columns(projected[:, :heads], projected[:, heads:], 0)
        attended = attended[layout.peer_places]
        peer_hidden, peer_normed = kernels.add_normalise(
            peer_output, attended, hidden[univariate:], self._norm
        )
        if not univariate:
            return peer_hidden, peer_normed
        lone_hidden, lone_normed = kernels.add_normalise(
            self._lone_column, normed[:univariate], hidden[:univariate], self._norm
        )
        return torch.cat([lone_hidden, peer_hidden]), torch.cat([lone_normed, peer_normed])

    def _load_peer_layers(self) -> tuple[Linear, Linear]:
        """Return the projections before and after the attention, reading them on first use.

        They are a quarter of the model's weights, and series of one column never need them.
        """
        with self._lock:
            checkpoint = self._peer_source
            if isinstance(checkpoint, Checkpoint):
                qkv = torch.cat(attention_weights(checkpoint, self._part))
                output = checkpoint.linear(f"{self._part}.self_attention.o")
                self._peer_source = checkpoint.kernels.linear(qkv), output
            return cast(tuple[Linear, Linear], self._peer_source)


def attention_weights(checkpoint: Checkpoint, part: str) -> list[Tensor]:
    """Return the query, key and value matrices, with each rotary pair of rows side by side."""
    weights = [fold_norm_gain(checkpoint, part, f"self_attention.{name}") for name in "qkv"]
    return pair_up_query_and_key(weights, checkpoint.config["num_heads"])


def block_norms(checkpoint: Checkpoint, is_last: bool) -> tuple[Norm, Norm]:
    """Return the norm within a block, and the one after it.

    Only the encoder's final norm has a gain. The others' gains are folded into the next matrices.
    """
    norm = Norm(checkpoint.config.get("layer_norm_epsilon", 1e-6), centred=False)
    if not is_last:
        return norm, norm
    return norm, replace(norm, gain=checkpoint["encoder.final_layer_norm.weight"], replaces=True)


Block = Callable[[Tensor, Operand], tuple[Tensor, Operand]]
"""Takes the hidden states and their norm, and returns the next ones."""


class EncoderNetwork(ABC):
    """Maps the arrays of `Rows` to [output tokens, the model's levels, patch].

    It scales each row by its history, and returns predictions in the input's units. A subclass
    supplies the embedding, the blocks and the head.
    """

    def __init__(self, facts: EncoderFacts, checkpoint: Checkpoint, uses_arcsinh: bool) -> None:
        forecasting = checkpoint.config["chronos_config"]
        self._kernels = checkpoint.kernels
        self._layers = facts.layers
        self._patch = facts.patch_points
        self._time_scale = forecasting.get("time_encoding_scale") or facts.context_points
        self._uses_arcsinh = uses_arcsinh
        self._register = checkpoint["shared.weight"][1:2]
        self._first_norm, _ = block_norms(checkpoint, is_last=False)

    def __call__(self, inputs: Inputs, work: Work) -> Forward:
        variant = cast(Variant, work.variant)
        rows = inputs["rows"]
        offsets = inputs["offsets"][:, None]
        patches = cut_patches(inputs, self._patch)
        # A covariate's known future has no part in its scaling.
        context = patches.masked_fill(offsets >= 0, torch.nan)
        level, scale = standard_scaling(context, rows, len(inputs["lengths"]))

        features = self._features((patches - level[rows]) / scale[rows], patches.isnan(), offsets)
        hidden = self._embed(features, inputs, level, scale)
        hidden = torch.where(offsets == 0, self._register, hidden)
        hidden, normed = self._kernels.normalise(hidden, self._first_norm)
        *blocks, last_block = self._blocks_for(inputs, variant)
        for blocks_done, block in enumerate(blocks, 1):
            hidden, normed = block(hidden, normed)
            yield blocks_done / self._layers
        final, _ = last_block(hidden, normed)

        predicted = self._predict(final, variant)
        if self._uses_arcsinh:
            predicted.sinh_()
        output_rows = rows[inputs["kept"]]
        predicted.mul_(scale[output_rows]).add_(level[output_rows])
        return [predicted.view(len(output_rows), -1, self._patch)]

    @abstractmethod
    def _embed(self, features: Tensor, inputs: Inputs, level: Tensor, scale: Tensor) -> Tensor:
        """Return the first hidden states, [tokens, width]. `level` and `scale` are [rows, 1]."""

    @abstractmethod
    def _blocks_for(self, inputs: Inputs, variant: Variant) -> Sequence[Block]:
        """Return the blocks, set up for this pass. The last one gives only the output tokens."""

    @abstractmethod
    def _predict(self, final: Tensor, variant: Variant) -> Tensor:
        """Return [output tokens, levels x patch] in float64, still scaled."""

    def _layouts(self, inputs: Inputs, variant: Variant) -> list[TokenLayout]:
        """Return a layout for each block."""
        all_tokens = TokenLayout(inputs, variant, outputs_only=False, kernels=self._kernels)
        output_tokens = TokenLayout(inputs, variant, outputs_only=True, kernels=self._kernels)
        return [all_tokens] * (self._layers - 1) + [output_tokens]

    def _features(self, scaled: Tensor, missing: Tensor, offsets: Tensor) -> Tensor:
        """Return [tokens, 3 x patch]: each token's times, values, and mask of present values."""
        # Time 0 is the first step to forecast. The register, at offset 0, takes up no time.
        first_steps = (offsets - (offsets > 0).long()) * self._patch
        times = (
            first_steps + torch.arange(self._patch, device=first_steps.device)
        ) / self._time_scale
        if self._uses_arcsinh:
            scaled.asinh_()
        values = scaled.float().masked_fill_(missing, 0)
        return torch.cat([times, values, (~missing).float()], dim=1)
