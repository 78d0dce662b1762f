"""Attention within each of many sequences that lie side by side, with no path between them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..api.ragged import Counts, starts_of

Attention = Callable[[Tensor, Tensor, int], Tensor]
"""(queries, keys and values, the layer's number) -> an operand for each query. Unscaled.

Queries are [tokens, heads, head size]. The keys' heads are followed by the values'.
"""


class PositionBias(NamedTuple):
    """Added to each score, by how far the key lies after the query. All tokens are both."""

    table: Tensor
    """[heads, an odd number of distances], with 0 in the middle. Its ends go on for ever."""
    positions: Tensor

    def between(self, rows: Tensor) -> Tensor:
        """[sequences, tokens] -> [sequences, heads, queries, keys]"""
        places, reach = self.positions[rows], self.table.shape[1] // 2
        distances = (places[:, None] - places[:, :, None]).clamp_(-reach, reach)
        return self.table[:, distances + reach].transpose(0, 1)


def plan_attention(
    queries: Counts, keys: Counts, causal: bool, device: torch.device, bias: PositionBias | None
) -> Attention:
    """Prepare once for a pass. Under `causal`, a sequence's queries are its last tokens."""
    kind = _RunAttention if device.type == "cpu" else _GroupedAttention
    return kind(queries, keys, causal, device, bias)


class _Run(NamedTuple):
    """Neighbouring sequences with the same numbers of queries and of keys."""

    sequences: int
    first_query: int
    queries: int
    first_key: int
    keys: int
    mask: Tensor | None
    is_causal: bool


class _RunAttention:
    """One call for each run of equally long sequences, on views. Best where calls are cheap."""

    def __init__(
        self,
        queries: Counts,
        keys: Counts,
        causal: bool,
        _: torch.device,
        bias: PositionBias | None,
    ) -> None:
        self._runs: list[_Run] = []
        first_query = first_key = 0
        for (query_count, key_count), members in groupby(
            zip(queries.tolist(), keys.tolist(), strict=True)
        ):
            sequences = len(list(members))
            end_key = first_key + sequences * key_count
            mask = None
            if causal and 1 < query_count < key_count:
                mask = torch.ones(query_count, key_count, dtype=torch.bool)
                mask = mask.tril(key_count - query_count)
            if bias:
                mask = bias.between(torch.arange(first_key, end_key).view(sequences, -1))
            is_causal = causal and query_count == key_count
            self._runs.append(
                _Run(sequences, first_query, query_count, first_key, key_count, mask, is_causal)
            )
            first_query += sequences * query_count
            first_key = end_key

    def __call__(self, queries: Tensor, known: Tensor, layer: int) -> Tensor:
        _, heads, size = queries.shape
        parts = []
        for run in self._runs:
            mixed = scaled_dot_product_attention(
                _by_head(queries, run.first_query, run.sequences, run.queries, 0, heads),
                _by_head(known, run.first_key, run.sequences, run.keys, 0, heads),
                _by_head(known, run.first_key, run.sequences, run.keys, heads, heads),
                attn_mask=run.mask,
                is_causal=run.is_causal,
                scale=1.0,
            )
            parts.append(mixed.transpose(1, 2).reshape(-1, heads * size))
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _by_head(
    tokens: Tensor, first_token: int, sequences: int, length: int, first_head: int, heads: int
) -> Tensor:
    """Views a part of [tokens, heads, head size] as [sequences, heads, length, head size].

    Slicing, reshaping and transposing would take as long as a short sequence's attention.
    """
    token_stride, head_stride, stride = tokens.stride()
    return tokens.as_strided(
        (sequences, heads, length, tokens.shape[2]),
        (length * token_stride, head_stride, token_stride, stride),
        tokens.storage_offset() + first_token * token_stride + first_head * head_stride,
    )


class _GroupedAttention:
    """One masked call for each power-of-two length class, however many sequences there are.

    A short sequence is filled up with copies of its own last token. A mask alone would let a
    neighbour's NaN through.
    """

    def __init__(
        self,
        queries: Counts,
        keys: Counts,
        causal: bool,
        device: torch.device,
        bias: PositionBias | None,
    ) -> None:
        query_starts, key_starts = starts_of(queries), starts_of(keys)
        classes = 64 * np.ceil(np.log2(queries)) + np.ceil(np.log2(keys))
        self._groups: list[tuple[Tensor, ...]] = []
        source = np.empty(queries.sum(), np.int64)
        produced = 0
        for length_class in np.unique(classes):
            members = classes == length_class
            asking, asked = queries[members, None], keys[members, None]
            query_slots, key_slots = np.arange(asking.max()), np.arange(asked.max())
            query_rows = query_starts[members, None] + np.minimum(query_slots, asking - 1)
            key_rows = key_starts[members, None] + np.minimum(key_slots, asked - 1)
            visible = np.minimum(asked - asking + query_slots + 1, asked) if causal else asked
            mask = key_slots < visible[:, None, :, None]
            real = query_slots < asking
            source[query_rows[real]] = produced + np.flatnonzero(real)
            produced += real.size
            asks, answers, allowed = (
                torch.from_numpy(each).to(device) for each in (query_rows, key_rows, mask)
            )
            if bias:
                allowed = bias.between(answers).masked_fill(~allowed, -torch.inf).contiguous()
            self._groups.append((asks, answers, allowed))
        self._source = torch.from_numpy(source).to(device)

    def __call__(self, queries: Tensor, known: Tensor, layer: int) -> Tensor:
        keys, values = known.chunk(2, dim=1)
        parts = []
        for query_rows, key_rows, mask in self._groups:
            mixed = scaled_dot_product_attention(
                queries[query_rows].transpose(1, 2),
                keys[key_rows].transpose(1, 2),
                values[key_rows].transpose(1, 2),
                attn_mask=mask,
                scale=1.0,
            )
            parts.append(mixed.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(parts).index_select(0, self._source)
