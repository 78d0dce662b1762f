"""Attention for short sequences, where a call of torch's takes longer than the arithmetic in it.

All sequences of a pass share three calls: the scores, numpy's exponential, and the weighted sums.
The scores lie in tiles of [keys, 16 queries], in the order of sequence, head and tile.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from numba import njit
from torch import Tensor

from ...api.ragged import Counts
from ..attention import PositionBias, plan_attention
from .compiling import compiled
from .vectors import Floats, add, load, multiply_add, store

_TILE = 16
# Past this many tokens in a sequence, torch's matrix products are quicker.
_MOST_TOKENS = 32
_NO_BIAS = np.empty((0, 0), np.float32), np.empty(0, np.int64)


class CpuAttention:
    """An `Attention` that is compiled where all sequences are short, and otherwise torch's."""

    def __init__(
        self,
        queries: Counts,
        keys: Counts,
        causal: bool,
        device: torch.device,
        bias: PositionBias | None,
    ) -> None:
        self._query_counts = queries
        self._key_counts = keys
        self._causal = causal
        self._bias = (bias.table.numpy(), bias.positions.numpy()) if bias else _NO_BIAS
        self._score_rows = int(-(-queries // _TILE) @ keys)
        self._is_short = max(*queries.tolist(), *keys.tolist()) <= _MOST_TOKENS
        self._in_torch = functools.cache(
            lambda: plan_attention(queries, keys, causal, device, bias)
        )

    def __call__(self, queries: Tensor, known: Tensor, layer: int) -> Tensor:
        tokens, heads, size = queries.shape
        has_whole_vectors = size % _TILE == 0 and known.stride(2) == 1
        if not (self._is_short and has_whole_vectors):
            return self._in_torch()(queries, known, layer)
        counts = self._query_counts, self._key_counts
        keys_and_values = known.numpy()
        scores = np.empty((heads * self._score_rows, _TILE), np.float32)
        _score(queries.numpy(), keys_and_values, *counts, self._causal, *self._bias, scores)
        mixed = np.empty((tokens, heads * size), np.float32)
        _mix(np.exp(scores, out=scores), keys_and_values, *counts, mixed)
        return torch.from_numpy(mixed)


@njit(forceinline=True, _nrt=False)
def _dot_with_each_query(key: Floats, by_feature: Floats, zeros: Floats, out: Floats) -> None:
    """`by_feature` holds a tile's queries as [features, queries]."""
    # With a single sum, each step would wait for the one before it.
    sum0 = sum1 = sum2 = sum3 = load(zeros, 0, _TILE)
    for k in range(0, len(key), 4):
        sum0 = multiply_add(key[k], load(by_feature, k * _TILE, _TILE), sum0)
        sum1 = multiply_add(key[k + 1], load(by_feature, (k + 1) * _TILE, _TILE), sum1)
        sum2 = multiply_add(key[k + 2], load(by_feature, (k + 2) * _TILE, _TILE), sum2)
        sum3 = multiply_add(key[k + 3], load(by_feature, (k + 3) * _TILE, _TILE), sum3)
    store(out, 0, add(add(sum0, sum1), add(sum2, sum3)))


@njit(_nrt=False)
def _add_position_bias(tile: Floats, table: Floats, of_queries: Counts, of_keys: Counts) -> None:
    reach = len(table) // 2
    for key in range(len(of_keys)):
        for query in range(len(of_queries)):
            distance = min(max(of_keys[key] - of_queries[query], -reach), reach)
            tile[key, query] += table[reach + distance]


@njit(_nrt=False)
def _subtract_highest(tile: Floats, highest: Floats) -> None:
    """Makes each query's highest score 0, so that no exponential overflows."""
    highest[:] = -np.inf
    for key in range(len(tile)):
        for query in range(_TILE):
            highest[query] = max(highest[query], tile[key, query])
    for key in range(len(tile)):
        for query in range(_TILE):
            tile[key, query] -= highest[query]


@compiled(
    njit,
    "void(f4[:, :, :], f4[:, :, :], i8[:], i8[:], boolean, f4[:, :], i8[:], f4[:, ::1])",
    nogil=True,
)
def _score(
    queries: Floats,
    known: Floats,
    query_counts: Counts,
    key_counts: Counts,
    causal: bool,
    bias_table: Floats,
    positions: Counts,
    scores: Floats,
) -> None:
    """Writes each query's product with each key of its sequence, less the highest of them."""
    _, heads, size = queries.shape
    by_feature = np.empty((size, _TILE), np.float32)
    zeros = np.zeros(_TILE, np.float32)
    highest = np.empty(_TILE, np.float32)
    first_query = first_key = first_row = 0
    for sequence in range(len(query_counts)):
        end_query = first_query + query_counts[sequence]
        keys = key_counts[sequence]
        for head in range(heads):
            for top in range(first_query, end_query, _TILE):
                width = min(_TILE, end_query - top)
                # A tile that is not full repeats its last query, and reads no other sequence.
                for query in range(_TILE):
                    features = queries[top + min(query, width - 1), head]
                    for feature in range(size):
                        by_feature[feature, query] = features[feature]
                tile = scores[first_row : first_row + keys]
                for key in range(keys):
                    _dot_with_each_query(known[first_key + key, head], by_feature, zeros, tile[key])
                if len(bias_table):
                    of_keys = positions[first_key : first_key + keys]
                    _add_position_bias(
                        tile, bias_table[head], positions[top : top + width], of_keys
                    )
                if causal:
                    # The queries are the sequence's last tokens, and none sees past itself.
                    for query in range(width):
                        own_key = keys - (end_query - (top + query))
                        tile[own_key + 1 :, query] = -np.inf
                _subtract_highest(tile, highest)
                first_row += keys
        first_query = end_query
        first_key += keys


@compiled(
    njit, "void(f4[:, ::1], f4[:, :, :], i8[:], i8[:], f4[:, ::1])", nogil=True, error_model="numpy"
)
def _mix(
    weights: Floats, known: Floats, query_counts: Counts, key_counts: Counts, mixed: Floats
) -> None:
    """Gives each query the mean of its sequence's values under its weights."""
    heads = known.shape[1] // 2
    size = known.shape[2]
    zeros = np.zeros(_TILE, np.float32)
    first_query = first_key = first_row = 0
    for sequence in range(len(query_counts)):
        end_query = first_query + query_counts[sequence]
        keys = key_counts[sequence]
        for head in range(heads):
            values = known[first_key : first_key + keys, heads + head]
            for top in range(first_query, end_query, _TILE):
                tile = weights[first_row : first_row + keys]
                for query in range(min(_TILE, end_query - top)):
                    weight_sum = np.float32(0)
                    for key in range(keys):
                        weight_sum += tile[key, query]
                    for start in range(0, size, _TILE):
                        total = zero = load(zeros, 0, _TILE)
                        for key in range(keys):
                            value = load(values[key], start, _TILE)
                            total = multiply_add(tile[key, query], value, total)
                        mean = multiply_add(np.float32(1) / weight_sum, total, zero)
                        store(mixed[top + query], head * size + start, mean)
                first_row += keys
        first_query = end_query
        first_key += keys
