"""Attention over all the sequences of a pass, in one compiled call on one thread.

It works on a tile of queries at a time, with one query in each element of a vector. The tile's
scores are [keys, queries]. They stay in the cache from the first product, through the softmax, to
the second.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import torch
from numba import njit
from torch import Tensor

from ...api.ragged import Counts
from ..attention import PositionBias, plan_attention
from .compiling import compiled
from .vectors import HAS_AVX512, Floats, add, load, maximum, multiply_add, repeat, store

# The number of floats in a vector, and so of queries in a tile. A vector takes two registers.
_TILE = 32 if HAS_AVX512 else 16
_ROWS_AT_ONCE = 6
# Up to this many tokens in a sequence, calling torch takes longer than the arithmetic does.
_MAX_SHORT_TOKENS = 32
# With fewer queries on long keys, as in decoding, most of a tile is wasted and torch is quicker.
_MIN_QUERIES = 8
_NO_BIAS = np.empty((0, 0), np.float32), np.empty(0, np.int64)

# A key whose score is this far below the highest gets no weight. That avoids slow subnormal floats.
_LOWEST_SCORE = np.float32(-60)
_LOG2_E = np.float32(math.log2(math.e))
# ln 2 is split so that its first part times a small whole number is exact in float32.
_LN2_HIGH = np.float32(355 / 512)
_LN2_LOW = np.float32(math.log(2) - 355 / 512)
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
# Adding this rounds a float32 to a whole number, and leaves that number in its lowest bits.
_ROUNDER = np.float32(1.5 * 2**_MANTISSA_BITS)
_EXP_SERIES = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))


class CpuAttention:
    """An `Attention` that is compiled, except for the shapes at which torch is quicker."""

    def __init__(
        self,
        query_counts: Counts,
        key_counts: Counts,
        causal: bool,
        device: torch.device,
        bias: PositionBias | None,
    ) -> None:
        self._query_counts = query_counts
        self._key_counts = key_counts
        self._causal = causal
        self._bias = (bias.table.numpy(), bias.positions.numpy()) if bias else _NO_BIAS
        self._totals = int(query_counts.sum()), int(key_counts.sum())
        self._most_queries = max(query_counts.tolist())
        self._most_keys = max(key_counts.tolist())
        self._torch_attention = functools.cache(
            lambda: plan_attention(query_counts, key_counts, causal, device, bias)
        )

    def __call__(self, queries: Tensor, keys_values: Tensor, layer: int) -> Tensor:
        has_whole_vectors = queries.shape[2] >= _TILE and keys_values.stride(2) == 1
        if self._torch_is_quicker() or not has_whole_vectors:
            return self._torch_attention()(queries, keys_values, layer)
        # The compiled code checks no index, so nothing later would notice a mismatch.
        if (len(queries), len(keys_values)) != self._totals:
            raise ValueError(
                f"The attention expected {self._totals} queries and keys, but got "
                f"{len(queries), len(keys_values)}."
            )
        attended = np.empty(queries.shape, np.float32)
        counts = self._query_counts, self._key_counts
        _attend(queries.numpy(), keys_values.numpy(), *counts, self._causal, *self._bias, attended)
        return torch.from_numpy(attended.reshape(len(attended), -1))

    def _torch_is_quicker(self) -> bool:
        if max(self._most_queries, self._most_keys) <= _MAX_SHORT_TOKENS:
            return False
        # A lane has one thread. Outside lanes, torch spreads a long sequence over all of them.
        return torch.get_num_threads() > 1 or self._most_queries < _MIN_QUERIES


@njit(_nrt=False)
def _multiply(left: Floats, right: Floats, out: Floats) -> None:
    """Write `left @ right` to `out`, for the first vector of each row of `right` and `out`."""
    last = len(left) - 1
    for first in range(0, len(left), _ROWS_AT_ONCE):
        # Rows past the end repeat the last one. The sums are separate so they stay in registers.
        row0 = left[first]
        row1 = left[min(first + 1, last)]
        row2 = left[min(first + 2, last)]
        row3 = left[min(first + 3, last)]
        row4 = left[min(first + 4, last)]
        row5 = left[min(first + 5, last)]
        sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = repeat(0.0, _TILE)
        for k in range(left.shape[1]):
            vector = load(right[k], 0, _TILE)
            sum0 = multiply_add(row0[k], vector, sum0)
            sum1 = multiply_add(row1[k], vector, sum1)
            sum2 = multiply_add(row2[k], vector, sum2)
            sum3 = multiply_add(row3[k], vector, sum3)
            sum4 = multiply_add(row4[k], vector, sum4)
            sum5 = multiply_add(row5[k], vector, sum5)
        sums = sum0, sum1, sum2, sum3, sum4, sum5
        for row in range(_ROWS_AT_ONCE):
            store(out[min(first + row, last)], 0, sums[row])


@njit(_nrt=False)
def _add_position_bias(
    scores: Floats, table: Floats, query_positions: Counts, key_positions: Counts
) -> None:
    reach = len(table) // 2
    for key in range(len(scores)):
        for query in range(len(query_positions)):
            distance = min(max(key_positions[key] - query_positions[query], -reach), reach)
            scores[key, query] += table[reach + distance]


@njit(forceinline=True, fastmath={"contract"})
def _exp(x: np.float32) -> np.float32:
    """Return e to the power of a score that is at most 0.

    Numba's own exponential would keep the loop around it from using vector instructions.
    """
    # With x = n ln 2 + remainder, the result is 2 to the n, times a short series in the remainder.
    rounded = np.float32(x * _LOG2_E + _ROUNDER)
    n = rounded - _ROUNDER
    remainder = x - n * _LN2_HIGH - n * _LN2_LOW
    series = np.float32(0)
    for coefficient in _EXP_SERIES:
        series = series * remainder + coefficient
    power_bits = np.int32((rounded.view(np.int32) + _EXPONENT_BIAS) << _MANTISSA_BITS)
    return np.float32(0) if x < _LOWEST_SCORE else series * power_bits.view(np.float32)


@njit(fastmath={"contract"})
def _scores_to_weights(scores: Floats, weight_sums: Floats) -> None:
    """Do a softmax over the keys in place, without dividing. Write the sums to `weight_sums`."""
    highest = repeat(-np.inf, _TILE)
    for start in range(0, scores.size, _TILE):
        highest = maximum(highest, load(scores, start, _TILE))
    for start in range(0, scores.size, _TILE):
        store(scores, start, multiply_add(-1.0, highest, load(scores, start, _TILE)))
    flat = scores.ravel()
    for index in range(len(flat)):
        flat[index] = _exp(flat[index])
    total = repeat(0.0, _TILE)
    for start in range(0, scores.size, _TILE):
        total = add(total, load(scores, start, _TILE))
    store(weight_sums, 0, total)


@njit(_nrt=False)
def _write_weighted_means(
    weights: Floats, weight_sums: Floats, values: Floats, out: Floats
) -> None:
    """Write each query's mean of the values to `out`, which is [queries, head size]."""
    queries, head_size = out.shape
    for start in range(0, head_size, _TILE):
        # The last vector may overlap the one before it, but never reads another head's features.
        first = min(start, head_size - _TILE)
        _multiply(weights.T[:queries], values[:, first:], out[:, first:])
    for query in range(queries):
        factor = np.float32(1) / weight_sums[query]
        for feature in range(head_size):
            out[query, feature] *= factor


@compiled(
    njit,
    "void(f4[:, :, :], f4[:, :, :], i8[:], i8[:], boolean, f4[:, :], i8[:], f4[:, :, ::1])",
    nogil=True,
    error_model="numpy",
)
def _attend(
    queries: Floats,
    keys_values: Floats,
    query_counts: Counts,
    key_counts: Counts,
    causal: bool,
    bias_table: Floats,
    positions: Counts,
    attended: Floats,
) -> None:
    """Write the result for each query and head to `attended`."""
    _, heads, head_size = queries.shape
    by_feature = np.zeros((head_size, _TILE), np.float32)
    all_scores = np.empty((key_counts.max(), _TILE), np.float32)
    weight_sums = np.empty(_TILE, np.float32)
    first_query = first_key = 0
    for sequence in range(len(query_counts)):
        end_query = first_query + query_counts[sequence]
        end_key = first_key + key_counts[sequence]
        for head in range(heads):
            for tile_start in range(first_query, end_query, _TILE):
                # A tile that is not full also computes on stale elements, but discards the results.
                tile = slice(tile_start, min(tile_start + _TILE, end_query))
                tile_queries = tile.stop - tile.start
                for query in range(tile_queries):
                    for feature in range(head_size):
                        by_feature[feature, query] = queries[tile_start + query, head, feature]
                # Causal queries are their sequence's last tokens, and none sees past itself.
                later_queries = end_query - tile.stop
                visible = slice(first_key, end_key - later_queries if causal else end_key)
                scores = all_scores[: visible.stop - visible.start]
                _multiply(keys_values[visible, head], by_feature, scores)
                if len(bias_table):
                    _add_position_bias(
                        scores, bias_table[head], positions[tile], positions[visible]
                    )
                if causal:
                    for query in range(tile_queries):
                        scores[len(scores) - tile_queries + query + 1 :, query] = -np.inf
                _scores_to_weights(scores, weight_sums)
                values = keys_values[visible, heads + head]
                _write_weighted_means(scores, weight_sums, values, attended[tile, head])
        first_query = end_query
        first_key = end_key
