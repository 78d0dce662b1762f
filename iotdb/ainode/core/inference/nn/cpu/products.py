"""Multiplies x by a matrix of weights, where x is dense or mostly zeros.

The weights lie in panels: [panels, inputs, one panel's outputs]. When x has a few rows, a product
takes as long to read its weights from memory as to multiply them. Library kernels do first one and
then the other. The dense product here fetches the next panel while it multiplies the current one.

Each output is summed in the order of its inputs, so it does not depend on the other rows of x.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numba import carray, cfunc, from_dtype, njit, types

from ...api.ragged import Counts
from .compiling import compiled
from .threads import fetch_and_increment, pointer
from .vectors import HAS_AVX512, Floats, load, maximum, multiply_add, prefetch, repeat, store

# A tile's sums fill most of the vector registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
_TILE_ROWS = 6
DENSE_PANEL = 64 if HAS_AVX512 else 16
# A sparse row has one sum only, which must be wide enough to keep the multipliers busy.
SPARSE_PANEL = 128 if HAS_AVX512 else 64
# This many rows of x stay in the second-level cache beside two panels.
_DENSE_BLOCK_ROWS = 120
_SPARSE_BLOCK_ROWS = 512
_CACHE_LINE_FLOATS = 16


class Product(ctypes.Structure):
    """The arguments that the threads of one product share. Arrays are given by their addresses."""

    _fields_ = (
        # The threads count this up to claim their parts. It must be the first field.
        ("next_part", ctypes.c_int64),
        ("parts", ctypes.c_int64),
        ("rows", ctypes.c_int64),
        ("inputs", ctypes.c_int64),
        ("panels", ctypes.c_int64),
        ("weights", ctypes.c_int64),
        ("bias", ctypes.c_int64),
        ("out", ctypes.c_int64),
        # The least value of an output: 0 for a ReLU, and otherwise minus infinity.
        ("floor", ctypes.c_double),
        # All of a dense x, or the values of a sparse one that are not zero.
        ("x", ctypes.c_int64),
        # The rest of a sparse x, as `compress` gives it. Both are 0 for a dense one.
        ("row_offsets", ctypes.c_int64),
        ("columns", ctypes.c_int64),
    )


class _Block(NamedTuple):
    """A range of the result's rows within a range of its panels. The ends are exclusive."""

    first_row: int
    end_row: int
    first_panel: int
    end_panel: int


@compiled(njit, "void(float32[:, ::1], int64[::1], int32[::1], float32[::1])", nogil=True)
def compress(x: Floats, row_offsets: Counts, columns: Counts, values: Floats) -> None:
    """Write x in compressed sparse row form. `columns` and `values` need room for all of x."""
    count = np.uint64(0)
    row_offsets[0] = 0
    for row in range(x.shape[0]):
        for column in range(x.shape[1]):
            # A zero is written and then overwritten, since a branch here would be unpredictable.
            value = x[row, column]
            columns[count] = column
            values[count] = value
            count += np.uint64(value != 0)
        row_offsets[row + 1] = count


@njit(forceinline=True)
def _floats_at(address: int, count: int) -> Floats:
    return carray(pointer(address, np.float32), count)


@njit(forceinline=True)
def _multiply_tile(
    product: Any, panel: int, first_row: int, height: int, fetch_from: int, fetch_step: int
) -> None:
    """Compute `height` rows of one panel, from `first_row` on.

    With each input, it also prefetches the next `fetch_step` weights, starting at `fetch_from`.
    """
    inputs = product.inputs
    outputs = product.panels * DENSE_PANEL
    weights = _floats_at(product.weights, inputs * outputs)
    x = carray(pointer(product.x, np.float32), (product.rows, inputs))[first_row:]
    bias = load(_floats_at(product.bias, outputs), panel * DENSE_PANEL, DENSE_PANEL)
    # The sums are separate variables, because the compiler would keep a list in memory.
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = bias
    for k in range(inputs):
        prefetch(weights, fetch_from + k * fetch_step)
        for line in range(_CACHE_LINE_FLOATS, DENSE_PANEL, _CACHE_LINE_FLOATS):
            if line < fetch_step:
                prefetch(weights, fetch_from + k * fetch_step + line)
        weight = load(weights, (panel * inputs + k) * DENSE_PANEL, DENSE_PANEL)
        sum0 = multiply_add(x[0, k], weight, sum0)
        if height > 1:
            sum1 = multiply_add(x[1, k], weight, sum1)
        if height > 2:
            sum2 = multiply_add(x[2, k], weight, sum2)
        if height > 3:
            sum3 = multiply_add(x[3, k], weight, sum3)
        if height > 4:
            sum4 = multiply_add(x[4, k], weight, sum4)
        if height > 5:
            sum5 = multiply_add(x[5, k], weight, sum5)
    sums = sum0, sum1, sum2, sum3, sum4, sum5
    out = _floats_at(product.out, product.rows * outputs)
    for row in range(height):
        start = (first_row + row) * outputs + panel * DENSE_PANEL
        store(out, start, maximum(sums[row], repeat(product.floor, DENSE_PANEL)))


@njit
def _multiply_dense(product: Any, block: _Block) -> None:
    """Compute a block of the result for a dense x, in tiles of nearly equal height."""
    rows = block.end_row - block.first_row
    tiles = -(-rows // _TILE_ROWS)
    # Each tile fetches an equal share of the next panel, so that memory is busy throughout.
    fetch_step = -(-DENSE_PANEL // tiles)
    for panel in range(block.first_panel, block.end_panel):
        next_panel = min(panel + 1, block.end_panel - 1)
        for tile in range(tiles):
            first_row = block.first_row + tile * rows // tiles
            height = block.first_row + (tile + 1) * rows // tiles - first_row
            fetch_from = (next_panel * DENSE_PANEL + tile * fetch_step) * product.inputs
            # A constant height gives the usual tiles a loop of their own, with no tests in it.
            if height == _TILE_ROWS:
                _multiply_tile(product, panel, first_row, _TILE_ROWS, fetch_from, fetch_step)
            elif height == _TILE_ROWS - 1:
                _multiply_tile(product, panel, first_row, _TILE_ROWS - 1, fetch_from, fetch_step)
            else:
                _multiply_tile(product, panel, first_row, height, fetch_from, fetch_step)


@njit
def _multiply_sparse(product: Any, block: _Block) -> None:
    """Compute a block of the result for an x in the form that `compress` writes."""
    outputs = product.panels * SPARSE_PANEL
    weights = _floats_at(product.weights, product.inputs * outputs)
    out = _floats_at(product.out, product.rows * outputs)
    row_offsets = carray(pointer(product.row_offsets, np.uint64), product.rows + 1)
    columns = carray(pointer(product.columns, np.int32), product.rows * product.inputs)
    values = _floats_at(product.x, product.rows * product.inputs)
    for panel in range(block.first_panel, block.end_panel):
        bias = load(_floats_at(product.bias, outputs), panel * SPARSE_PANEL, SPARSE_PANEL)
        panel_start = panel * product.inputs * SPARSE_PANEL
        for row in range(block.first_row, block.end_row):
            total = bias
            for entry in range(row_offsets[row], row_offsets[row + 1]):
                weight = load(weights, panel_start + columns[entry] * SPARSE_PANEL, SPARSE_PANEL)
                total = multiply_add(values[entry], weight, total)
            total = maximum(total, repeat(product.floor, SPARSE_PANEL))
            store(out, row * outputs + panel * SPARSE_PANEL, total)


@njit
def _multiply_part(product: Any, part: int) -> None:
    """Compute one of `product.parts` equal shares of the work.

    The unit of work is a pair of a block of rows and a panel.
    """
    is_sparse = product.columns != 0
    rows = product.rows
    panels = product.panels
    row_blocks = -(-rows // (_SPARSE_BLOCK_ROWS if is_sparse else _DENSE_BLOCK_ROWS))
    first_pair = part * row_blocks * panels // product.parts
    end_pair = (part + 1) * row_blocks * panels // product.parts
    for row_block in range(first_pair // panels, -(-end_pair // panels)):
        block = _Block(
            first_row=row_block * rows // row_blocks,
            end_row=(row_block + 1) * rows // row_blocks,
            first_panel=max(first_pair - row_block * panels, 0),
            end_panel=min(end_pair - row_block * panels, panels),
        )
        if is_sparse:
            _multiply_sparse(product, block)
        else:
            _multiply_dense(product, block)


@compiled(cfunc, types.void(types.CPointer(from_dtype(np.dtype(Product)))))
def multiply(address: Any) -> None:
    """Compute parts of the `Product` at this address until none is left. Each thread runs this."""
    product = carray(address, 1)[0]
    part = fetch_and_increment(address)
    while part < product.parts:
        _multiply_part(product, part)
        part = fetch_and_increment(address)
