"""Chronos-3's network.

Its attention normalises each query and key, and grows sharper with the number of keys. Half of a
head's pairs rotate with time. In the attention across columns, the other half rotate by phases that
each column gets from its own history.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...nn.checkpoint import Checkpoint
from ...nn.kernels import Norm, Operand
from ...nn.launch import Inputs
from ...nn.linear import Linear
from ...nn.patches import PatchMlp
from ...nn.rotary import Rotary, pair_up
from ..chronos_encoder.network import (
    Block,
    ColumnAttention,
    EncoderNetwork,
    TokenLayout,
    attention_weights,
    block_norms,
)
from ..chronos_encoder.rows import Variant
from ..t5 import fold_norm_gain
from .facts import Chronos3Facts
from .rows import FRAME, NO_TEXT
from .spreads import SPREADS

# The frame token reads no smaller scale, and no smaller ratio of a spread to the scale.
_MIN_SCALE = 1e-3
_MIN_SPREAD = 1e-3


class _TimePhases(NamedTuple):
    """Each token's rotation. A query's phases are also scaled by its attention's sharpness."""

    queries: Tensor
    keys: Tensor


class _ColumnPhases:
    """Works out the rotations in the attention across columns, for any block of one pass."""

    def __init__(self, inputs: Inputs, univariate: int, rotary: Rotary, usual_peers: float) -> None:
        self._inputs = inputs
        self._univariate = univariate
        self._usual_peers = usual_peers
        self._rows = inputs["rows"][univariate:]
        self._row_count = len(inputs["lengths"])
        offsets = inputs["offsets"][univariate:]
        self._is_history = (offsets < 0) & (inputs["counts"][univariate:] > 0)
        self._history_tokens = self._sum_by_row(self._is_history.float()).clamp_(min=1)
        self._waves = torch.view_as_real(rotary.phases(-offsets))[:, :, 1::2]
        self._pairs = len(rotary.frequencies)

    def __call__(
        self, hidden: Tensor, readout: Tensor, epsilon: float, layout: TokenLayout, is_last: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the phases of the queries and of the keys, in the peers' order."""
        by_row = self._row_phases(hidden[self._univariate :], readout, epsilon)
        assert layout.univariate is not None
        tokens = layout.peer_order + layout.univariate
        if is_last:
            tokens = layout.kept[tokens]
        phases = by_row[self._inputs["rows"][tokens]]
        if "prefixes" in self._inputs:
            is_prefix = self._inputs["prefixes"][tokens] > 0
            phases.masked_fill_(is_prefix[:, None, None], 1)
        return phases * _sharpness(layout.peer_counts, self._usual_peers), phases

    def _row_phases(self, hidden: Tensor, readout: Tensor, epsilon: float) -> Tensor:
        """Return each row's rotations, as [rows, heads, pairs].

        A learnt signal is read from the history's tokens. Every second pair rotates by the angle of
        1 plus that signal's Fourier transform, and the others do not rotate.
        """
        signal = functional.rms_norm(hidden, hidden.shape[1:], eps=epsilon) @ readout
        signal.masked_fill_(~self._is_history[:, None], 0)
        sums = torch.view_as_complex(self._sum_by_row(signal[:, :, None, None] * self._waves))
        pointers = sums / self._history_tokens[:, None, None] + 1
        phases = pointers.new_ones(*pointers.shape[:2], self._pairs)
        phases[:, :, 1::2] = torch.sgn(pointers).masked_fill_(pointers == 0, 1)
        return phases

    def _sum_by_row(self, terms: Tensor) -> Tensor:
        return terms.new_zeros(self._row_count, *terms.shape[1:]).index_add_(0, self._rows, terms)


def _sharpness(key_counts: Tensor, usual_count: float) -> Tensor:
    """Return the factor on the scores of queries with these many keys, as [queries, 1, 1]."""
    return (key_counts.clamp(min=1).log() / math.log(usual_count))[:, None, None]


def _head_norms(checkpoint: Checkpoint, part: str, norm: Norm) -> tuple[Norm, Norm]:
    """Return the norm of the queries and that of the keys. Their gains are [heads, head size]."""
    query_gain, key_gain = (
        pair_up(checkpoint[f"{part}.self_attention.{name}_norm.weight"], 1) for name in "qk"
    )
    head_gains = checkpoint[f"{part}.self_attention.logn_gain"]
    return (
        replace(norm, gain=torch.outer(head_gains, query_gain)),
        replace(norm, gain=key_gain.repeat(len(head_gains), 1)),
    )


class _Block:
    """One encoder block: attention along time, attention across columns, and an MLP."""

    def __init__(self, checkpoint: Checkpoint, held: Checkpoint, index: int, is_last: bool) -> None:
        prefix = f"encoder.block.{index}.layer"
        self._kernels = kernels = checkpoint.kernels
        self._heads = checkpoint.config["num_heads"]
        self._head_size = checkpoint.config["d_kv"]
        self._is_last = is_last
        self._norm, self._next_norm = block_norms(checkpoint, is_last)

        weights = attention_weights(checkpoint, f"{prefix}.0")
        # The last block needs every token's key and value, but only the output tokens' queries.
        self._output_query = kernels.linear(weights.pop(0)) if is_last else None
        self._time_qkv = kernels.linear(torch.cat(weights))
        self._time_norms = _head_norms(checkpoint, f"{prefix}.0", self._norm)
        self._time_out = checkpoint.linear(f"{prefix}.0.self_attention.o")

        self._across_columns = ColumnAttention(checkpoint, held, f"{prefix}.1", self._norm)
        self._column_norms = _head_norms(checkpoint, f"{prefix}.1", self._norm)
        self._readout = checkpoint[f"{prefix}.1.series_rope.signal"].T

        self._expand = kernels.linear(fold_norm_gain(checkpoint, f"{prefix}.2", "mlp.wi"))
        self._contract = checkpoint.linear(f"{prefix}.2.mlp.wo")

    def __call__(
        self,
        time_phases: _TimePhases,
        column_phases: _ColumnPhases | None,
        layout: TokenLayout,
        hidden: Tensor,
        normed: Operand,
    ) -> tuple[Tensor, Operand]:
        block_input = hidden
        hidden, normed = self._attend_along_time(hidden, normed, time_phases, layout)
        prepare = None
        if column_phases:
            # By now the last block has dropped the history's tokens.
            source = block_input if self._is_last else hidden
            phases = column_phases(source, self._readout, self._norm.epsilon, layout, self._is_last)
            prepare = partial(self._normalise_and_rotate, self._column_norms, phases)
        hidden, normed = self._across_columns(hidden, normed, layout, prepare)
        activated = self._kernels.activate(self._expand, normed, "silu")
        return self._kernels.add_normalise(self._contract, activated, hidden, self._next_norm)

    def _attend_along_time(
        self, hidden: Tensor, normed: Operand, phases: _TimePhases, layout: TokenLayout
    ) -> tuple[Tensor, Operand]:
        heads = self._heads
        keys_values = self._project(self._time_qkv, normed)
        if self._output_query is None:
            queries = keys_values[:, :heads]
            keys_values = keys_values[:, heads:]
        else:
            queries = self._project(self._output_query, normed[layout.kept])
            phases = phases._replace(queries=phases.queries[layout.kept])
            hidden = hidden[layout.kept]
        self._normalise_and_rotate(self._time_norms, phases, queries, keys_values[:, :heads])
        attended = layout.along_time(queries, keys_values, 0)
        return self._kernels.add_normalise(self._time_out, attended, hidden, self._norm)

    def _project(self, linear: Linear, normed: Operand) -> Tensor:
        return self._kernels.project(linear, normed).view(len(normed), -1, self._head_size)

    def _normalise_and_rotate(
        self, norms: tuple[Norm, Norm], phases: tuple[Tensor, Tensor], queries: Tensor, keys: Tensor
    ) -> None:
        self._kernels.normalise_and_rotate(queries, norms[0], phases[0])
        self._kernels.normalise_and_rotate(keys, norms[1], phases[1])


class _Prefix:
    """Embeds a row's prefix: two tokens that stand for no text, and its frame token.

    The frame token tells the model the level, the scale and the spreads that scaling took away.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._no_text = checkpoint["text.sentinel.weight"]
        self._frame = PatchMlp(checkpoint, "frame.mlp", "silu", checkpoint.float32_kernels)

    def __call__(self, hidden: Tensor, inputs: Inputs, level: Tensor, scale: Tensor) -> Tensor:
        is_flat = scale < _MIN_SCALE
        scale = scale.clamp(min=_MIN_SCALE)
        features = [
            (level / scale).asinh(),
            level.sign() * level.abs().log1p(),
            scale.log(),
            is_flat.double(),
            (inputs["spreads"].view(-1, SPREADS) / scale).clamp(min=_MIN_SPREAD).log(),
        ]
        frames = self._frame(torch.cat(features, dim=1).float())
        prefixes = inputs["prefixes"][:, None]
        hidden = torch.where(prefixes == NO_TEXT, self._no_text, hidden)
        return torch.where(prefixes == FRAME, frames[inputs["rows"]], hidden)


class _Head:
    """Predicts the median, and the distance from each other level to its inner neighbour."""

    def __init__(self, facts: Chronos3Facts, checkpoint: Checkpoint) -> None:
        name = "output_patch_embedding"
        self._hidden = checkpoint.float32_linear(f"{name}.hidden_layer", bias=True)
        output, output_bias = checkpoint.layer(f"{name}.output_layer", bias=True)
        residual, residual_bias = checkpoint.layer(f"{name}.residual_layer", bias=True)
        assert output_bias is not None and residual_bias is not None
        weight = torch.cat([output, residual], dim=1)
        bias = output_bias + residual_bias

        self._levels_below = facts.quantiles.index(0.5)
        is_median = torch.arange(len(bias)) // facts.patch_points == self._levels_below
        # The rounding of this one sum goes straight into every answer.
        self._median = Linear(weight[is_median].double(), bias[is_median].double())
        self._distances = checkpoint.float32_kernels.linear(weight[~is_median], bias[~is_median])
        # Where the network gives 0, the levels lie as a standard normal distribution's do.
        levels = torch.tensor(facts.quantiles, dtype=torch.float64, device=checkpoint.device)
        self._distance_units = torch.special.ndtri(levels).diff()[:, None] / math.log(2)

    def __call__(self, states: Tensor, median_only: bool) -> Tensor:
        """Map [output tokens, width] to [output tokens, levels x patch], or to the median alone."""
        features = torch.cat([functional.silu(self._hidden(states)), states], dim=1)
        median = self._median(features.double())
        if median_only:
            return median
        median = median[:, None]
        distances = functional.softplus(self._distances(features))
        distances = distances.view(len(states), -1, median.shape[2]) * self._distance_units
        below = distances[:, : self._levels_below].flip(1).cumsum(1).flip(1)
        above = distances[:, self._levels_below :].cumsum(1)
        return torch.cat([median - below, median, median + above], dim=1).flatten(1)


class Chronos3Network(EncoderNetwork):
    """Chronos-3's layers. It takes `PrefixedRows`, whose variant may ask for the median alone."""

    def __init__(self, facts: Chronos3Facts, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        super().__init__(facts, checkpoint, config["chronos_config"].get("use_arcsinh", True))
        self._embedding = PatchMlp(checkpoint, "input_patch_embedding", "silu", self._kernels)
        self._prefix = _Prefix(checkpoint) if facts.has_prefix else None
        held = checkpoint.with_open_file()
        self._blocks = [
            _Block(checkpoint, held, index, is_last=index == facts.layers - 1)
            for index in range(facts.layers)
        ]
        self._rotary = Rotary(config["d_kv"], config.get("rope_theta", 1e4), checkpoint.device)
        self._usual_history = config.get("logn_ref_time", 129.0)
        self._usual_peers = config.get("logn_ref_group", 16.0)
        self._head = _Head(facts, checkpoint)

    def _embed(self, features: Tensor, inputs: Inputs, level: Tensor, scale: Tensor) -> Tensor:
        hidden = self._embedding(features)
        return self._prefix(hidden, inputs, level, scale) if self._prefix else hidden

    def _blocks_for(self, inputs: Inputs, variant: Variant) -> Sequence[Block]:
        phases = self._rotary.phases(inputs["positions"])
        phases[:, :, 1::2].fill_(1)
        history_tokens = (inputs["lengths"] - inputs["outputs"])[inputs["rows"]]
        time_phases = _TimePhases(phases * _sharpness(history_tokens, self._usual_history), phases)
        column_phases = None
        if variant.univariate is not None:
            univariate, _ = variant.univariate
            column_phases = _ColumnPhases(inputs, univariate, self._rotary, self._usual_peers)
        return [
            partial(block, time_phases, column_phases, layout)
            for block, layout in zip(self._blocks, self._layouts(inputs, variant), strict=True)
        ]

    def _predict(self, final: Tensor, variant: Variant) -> Tensor:
        return self._head(final, variant.median_only)
