import contextlib
import struct

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from iotdb.ainode.core.inference.api import InvalidRequest
from iotdb.ainode.core.inference.wire import tsblock
from iotdb.tsfile.utils.tsblock_serde import deserialize

# Data type: (encoding, struct code)
TYPES = {1: (1, "i"), 2: (2, "q"), 3: (1, "f"), 4: (2, "d")}
TIMES_AS_A_RUN = bytes([2, 0]) + bytes(8)


def bits(flags):
    text = "".join("1" if flag else "0" for flag in flags)
    return bytes(int(text[n : n + 8].ljust(8, "0"), 2) for n in range(0, len(text), 8))


def column(code, values):
    nulls = [value is None for value in values]
    body = b"".join(struct.pack(f">{code}", value) for value in values if value is not None)
    return (b"\1" + bits(nulls) if any(nulls) else b"\0") + body


def block(rows, *columns):
    """Each column is (data type, encoding, bytes)."""
    types, encodings, bodies = zip(*columns, strict=True)
    header = struct.pack(">i", len(columns)) + bytes(types) + struct.pack(">i", rows)
    return header + bytes([4, *encodings]) + TIMES_AS_A_RUN + b"".join(bodies)


@given(
    st.sampled_from(list(TYPES)), st.lists(st.none() | st.integers(-(2**20), 2**20), max_size=40)
)
def test_nulls_keep_their_place_in_every_numeric_type(data_type, values):
    encoding, code = TYPES[data_type]
    decoded = tsblock.decode(block(len(values), *[(data_type, encoding, column(code, values))] * 2))
    np.testing.assert_array_equal(decoded, [np.array(values, float)] * 2)


@pytest.mark.parametrize("value", [2.5, None])
def test_a_run_stands_for_every_row(value):
    decoded = tsblock.decode(block(5, (4, 4, b"\2" + column("d", [value]))))
    np.testing.assert_array_equal(decoded, np.array([[value] * 5], float))


def test_booleans_are_packed_with_their_null_rows():
    decoded = tsblock.decode(block(3, (0, 0, b"\1" + bits([0, 1, 0]) + bits([1, 0, 0]))))
    np.testing.assert_array_equal(decoded, [[1, np.nan, 0]])


@given(
    arrays.arrays(
        float, arrays.array_shapes(min_dims=2, max_dims=2), elements=st.floats(allow_nan=False)
    )
)
def test_iotdbs_own_client_reads_what_we_write(series):
    _, columns, _, rows = deserialize(tsblock.encode(series))
    assert rows == series.shape[1]
    np.testing.assert_array_equal(columns, series)
    np.testing.assert_array_equal(tsblock.decode(tsblock.encode(series)), series)


@given(st.permutations(range(9)), st.sampled_from([1, 2]), st.sampled_from([0, 2**62, -(2**62)]))
def test_rows_are_put_in_time_order(order, columns, epoch):
    header = struct.pack(f">i{columns}si", columns, b"\4" * columns, 9) + b"\2" * (1 + columns)
    raw = header + column("q", [epoch + n for n in order]) + column("d", order) * columns
    np.testing.assert_array_equal(tsblock.decode(raw), [range(9)] * columns)


def test_every_cut_is_refused_plainly():
    whole = block(3, (4, 2, column("d", [1, None, 3])))
    for length in range(len(whole)):
        with pytest.raises(InvalidRequest, match="ends too early"):
            tsblock.decode(whole[:length])


RUN = (4, 4, b"\2" + column("d", [1]))


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (block(2**31 - 1, RUN), "2147483647 rows; the limit is 1000000"),
        (block(-1, RUN), "-1 rows"),
        (block(1, *[RUN] * 513), "513 columns; the limit is 512"),
        (block(1_000_000, *[RUN] * 5), "5000000 values; the limit is 4000000"),
        (block(1, (5, 3, b"")), "column 1 is not numeric"),
        (block(1, (4, 1, bytes(9))), "unsupported encoding 1"),
        (block(1, (4, 4, b"\4" * 5000)), "unsupported encoding 4"),
    ],
    ids=["rows", "negative", "columns", "values", "text", "wrong-width", "nested-runs"],
)
def test_limits_are_checked_before_memory_is_spent(raw, message):
    with pytest.raises(InvalidRequest, match=message):
        tsblock.decode(raw)


@pytest.mark.filterwarnings("error")
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4))
@example([(26, 0x7F), (27, 0x81)])
def test_a_damaged_block_is_decoded_or_refused(damage):
    raw = bytearray(block(3, (3, 1, column("f", [1, None, 3])), RUN))
    for position, value in damage:
        raw[position % len(raw)] = value
    with contextlib.suppress(InvalidRequest):
        assert tsblock.decode(bytes(raw)).ndim == 2
