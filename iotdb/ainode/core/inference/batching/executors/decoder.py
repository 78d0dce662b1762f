"""The causal transformer that Timer-XL and Sundial share, with a cache per series."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from ...api.ragged import Counts, spans, starts_of
from ..models.packable import DecoderFacts
from .attention import Attention, plan_attention
from .checkpoint import Checkpoint
from .linear import make_linear
from .rotary import Rotary, pair_up, rotate_

Cache: TypeAlias = tuple[Tensor, ...]
"""For each earlier pass, its keys and values: [layers, tokens, 2 x heads, head size]."""

# Both models ignore the rope_theta in their config.
_ROTARY_BASE = 10_000


@dataclass(frozen=True)
class Feeds:
    """Each series' part in a pass."""

    tokens: Counts
    cached: Counts
    continues: npt.NDArray[np.bool_]
    caches: Mapping[int, Cache]
    """By series, for those that have had a pass."""

    @classmethod
    def of(
        cls, tokens: Counts, continues: npt.NDArray[np.bool_], caches: Mapping[int, Cache]
    ) -> Feeds:
        cached = np.zeros_like(tokens)
        cached[list(caches)] = [sum(each.shape[1] for each in cache) for cache in caches.values()]
        return cls(tokens, cached, continues, caches)


class _PassCache:
    """Joins the series' caches with this pass's keys and values, and collects what is kept."""

    def __init__(
        self, feeds: Feeds, order: Counts, facts: DecoderFacts, checkpoint: Checkpoint
    ) -> None:
        self._feeds, self._continuing = feeds, order[feeds.continues[order]]
        tokens, cached = feeds.tokens[order], feeds.cached[order]
        self.key_lengths = cached + tokens
        self.positions = checkpoint.upload(spans(cached, tokens))
        chunks = [chunk for series in order[cached > 0].tolist() for chunk in feeds.caches[series]]
        self._past = torch.cat(chunks, dim=1) if chunks else None
        if chunks:
            starts = starts_of(self.key_lengths)
            self._past_rows = checkpoint.upload(spans(starts, cached))
            self._new_rows = checkpoint.upload(spans(starts + cached, tokens))
        kept = np.flatnonzero(np.repeat(feeds.continues[order], tokens))
        self._kept_rows = checkpoint.upload(kept)
        shape = facts.layers, len(kept), 2 * facts.heads, facts.width // facts.heads
        self._kept = torch.empty(shape, device=checkpoint.device)

    def join(self, layer: int, new: Tensor) -> Tensor:
        if len(self._kept_rows):
            torch.index_select(new, 0, self._kept_rows, out=self._kept[layer])
        if self._past is None:
            return new
        joined = new.new_empty(len(self._past_rows) + len(new), *new.shape[1:])
        joined.index_copy_(0, self._past_rows, self._past[layer])
        return joined.index_copy_(0, self._new_rows, new)

    def caches(self) -> dict[int, Cache]:
        """By series, for those that continue."""
        if not len(self._continuing):
            return {}
        chunks = self._kept.split(self._feeds.tokens[self._continuing].tolist(), dim=1)
        # A clone, so that one long request does not keep its batch-mates' memory alive.
        return {
            series: (*self._feeds.caches.get(series, ()), chunk.clone())
            for series, chunk in zip(self._continuing.tolist(), chunks, strict=True)
        }


class _LayerNorm:
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._weight, self._bias = checkpoint[f"{name}.weight"], checkpoint[f"{name}.bias"]

    def __call__(self, hidden: Tensor) -> Tensor:
        return functional.layer_norm(hidden, self._weight.shape, self._weight, self._bias)


class _Layer:
    def __init__(
        self, checkpoint: Checkpoint, facts: DecoderFacts, index: int, pre_norm: bool
    ) -> None:
        prefix, heads = f"model.layers.{index}", facts.heads
        self._index, self._heads, self._pre_norm = index, heads, pre_norm
        self._head_size = facts.width // heads

        def projections(kind: str) -> list[Tensor]:
            query, key, value = (checkpoint[f"{prefix}.self_attn.{n}_proj.{kind}"] for n in "qkv")
            return [pair_up(query, heads) * self._head_size**-0.5, pair_up(key, heads), value]

        weights, biases = projections("weight"), projections("bias")
        last = index == facts.layers - 1
        self._late_query = make_linear(weights.pop(0), biases.pop(0)) if last else None
        self._attention_in = make_linear(torch.cat(weights), torch.cat(biases))
        self._attention_out = checkpoint.linear(f"{prefix}.self_attn.o_proj")
        gate_up = [checkpoint[f"{prefix}.ffn_layer.{n}_proj.weight"] for n in ("gate", "up")]
        self._gate_up = make_linear(torch.cat(gate_up))
        self._down = checkpoint.linear(f"{prefix}.ffn_layer.down_proj")
        self._norm1 = _LayerNorm(checkpoint, f"{prefix}.norm1")
        self._norm2 = _LayerNorm(checkpoint, f"{prefix}.norm2")

    def __call__(
        self, hidden: Tensor, phases: Tensor, cache: _PassCache, attend: Attention, ends: Tensor
    ) -> Tensor:
        """The last layer computes only each series' last token, at the rows `ends`."""
        heads = self._heads
        entering = self._norm1(hidden) if self._pre_norm else hidden
        projected = self._attention_in(entering).view(len(hidden), -1, self._head_size)
        rotate_(projected[:, :-heads], phases)
        if self._late_query is None:
            queries = projected[:, :heads]
        else:
            hidden = hidden[ends]
            queries = self._late_query(entering[ends]).view(len(hidden), heads, -1)
            rotate_(queries, phases[ends])
        known = cache.join(self._index, projected[:, -2 * heads :])
        hidden = self._attention_out.plus(
            attend(queries, known[:, :heads], known[:, heads:]), hidden
        )
        if self._pre_norm:
            return self._feed_forward(self._norm2(hidden), hidden)
        hidden = self._norm1(hidden)
        return self._norm2(self._feed_forward(hidden, hidden))

    def _feed_forward(self, entering: Tensor, residual: Tensor) -> Tensor:
        gate, up = self._gate_up(entering).chunk(2, dim=1)
        return self._down.plus(functional.silu(gate).mul_(up), residual)


class Decoder:
    def __init__(self, checkpoint: Checkpoint, facts: DecoderFacts, pre_norm: bool) -> None:
        self._checkpoint, self._facts = checkpoint, facts
        self._layers = [_Layer(checkpoint, facts, n, pre_norm) for n in range(facts.layers)]
        self._norm = _LayerNorm(checkpoint, "model.norm")
        self._rotary = Rotary(facts.width // facts.heads, _ROTARY_BASE, checkpoint.device)

    def run(
        self, tokens: Tensor, feeds: Feeds, share: float = 1.0
    ) -> Generator[float, None, tuple[Tensor, dict[int, Cache]]]:
        """Each series' last state, and the new caches. `share` is this part of the whole pass."""
        device, upload = self._checkpoint.device, self._checkpoint.upload
        # Equal lengths next to each other share an attention call.
        order = np.lexsort((feeds.cached, feeds.tokens))
        lengths = feeds.tokens[order]
        hidden = tokens[upload(spans(starts_of(feeds.tokens)[order], lengths))]

        cache = _PassCache(feeds, order, self._facts, self._checkpoint)
        phases = self._rotary.phases(cache.positions)
        ends = upload(np.cumsum(lengths) - 1)
        attend = plan_attention(lengths, cache.key_lengths, True, device)
        for done, layer in enumerate(self._layers[:-1], 1):
            hidden = layer(hidden, phases, cache, attend, ends)
            yield share * done / len(self._layers)
        attend = plan_attention(np.ones_like(lengths), cache.key_lengths, False, device)
        hidden = self._norm(self._layers[-1](hidden, phases, cache, attend, ends))
        return hidden[upload(np.argsort(order))], cache.caches()
