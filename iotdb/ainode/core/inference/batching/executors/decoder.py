"""The causal transformer that Timer-XL and Sundial share, with a cache per request."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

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
class Feed:
    """One request's part in a pass."""

    tokens: int
    cache: Cache
    continues: bool

    @property
    def cached(self) -> int:
        return sum(chunk.shape[1] for chunk in self.cache)


class _PassCache:
    """Joins the requests' caches with this pass's keys and values, and collects what is kept."""

    def __init__(self, feeds: Sequence[Feed], facts: DecoderFacts, checkpoint: Checkpoint) -> None:
        self._feeds = feeds
        counts = np.array([(feed.cached, feed.tokens) for feed in feeds])
        self.key_lengths = counts.sum(axis=1)
        is_new = np.repeat(np.tile([False, True], len(feeds)), counts.ravel())
        starts = np.cumsum(self.key_lengths) - self.key_lengths
        positions = np.arange(len(is_new)) - np.repeat(starts, self.key_lengths)
        self.positions = checkpoint.upload(positions[is_new])
        chunks = [chunk for feed in feeds for chunk in feed.cache]
        self._past = torch.cat(chunks, dim=1) if chunks else None
        self._past_rows = checkpoint.upload(np.flatnonzero(~is_new))
        self._new_rows = checkpoint.upload(np.flatnonzero(is_new))
        kept = np.flatnonzero(np.repeat([feed.continues for feed in feeds], counts[:, 1]))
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

    def caches(self) -> list[Cache]:
        sizes = [feed.tokens * feed.continues for feed in self._feeds]
        # A clone, so that one long request does not keep its batch-mates' memory alive.
        return [
            (*feed.cache, chunk.clone()) if feed.continues else ()
            for feed, chunk in zip(self._feeds, self._kept.split(sizes, dim=1), strict=True)
        ]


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
        """The last layer computes only each request's last token, at the rows `ends`."""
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
        self, tokens: Tensor, feeds: Sequence[Feed], share: float = 1.0
    ) -> Generator[float, None, tuple[Tensor, list[Cache]]]:
        """Each request's last state and its new cache. `share` is this part of the whole pass."""
        # Equal lengths next to each other share an attention call.
        order = sorted(range(len(feeds)), key=lambda n: (feeds[n].tokens, feeds[n].cached))
        parts = tokens.split([feed.tokens for feed in feeds])
        hidden, feeds = torch.cat([parts[n] for n in order]), [feeds[n] for n in order]

        device, lengths = self._checkpoint.device, [feed.tokens for feed in feeds]
        cache = _PassCache(feeds, self._facts, self._checkpoint)
        phases = self._rotary.phases(cache.positions)
        ends = self._checkpoint.upload(np.cumsum(lengths) - 1)
        attend = plan_attention(lengths, cache.key_lengths, True, device)
        for done, layer in enumerate(self._layers[:-1], 1):
            hidden = layer(hidden, phases, cache, attend, ends)
            yield share * done / len(self._layers)
        attend = plan_attention([1] * len(feeds), cache.key_lengths, False, device)
        hidden = self._norm(self._layers[-1](hidden, phases, cache, attend, ends))

        restore, caches = np.argsort(order), cache.caches()
        return hidden[self._checkpoint.upload(restore)], [caches[n] for n in restore]
