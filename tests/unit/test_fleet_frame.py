"""The fleet call's bytes."""

import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotdb.ainode.core.inference.api import InvalidRequest
from iotdb.ainode.core.inference.fleet import limits
from iotdb.ainode.core.inference.wire import frame
from support.fleets import fleet_of, run
from support.nodes import ROOT

FLEET = fleet_of(
    (range(10, 90, 10), [range(8), [0, 1] * 4]),
    ([], [[], []]),
    ([7, 5, 6, 9], [[1, np.nan, 3, 4], [1, 1, 1, 1]]),
    covariates=1,
    quantiles=(0.1, 0.9),
    backtest=1,
    zone="Europe/Berlin",
)
REQUEST = frame.encode_request(FLEET)
REPLY = frame.encode_reply(run(FLEET, 2).forecasts)


def test_a_request_is_laid_out_as_documented():
    block = b"\xffFLT" + struct.pack("<7I3q2I", 1, 2, 3, 1, 1, 1, 4, 10**6, 60, -9, 0, 6)
    block += struct.pack("<d3q6d3i", 0.25, 5, 6, 7, 1, 2, 3, 4, 5, 6, 0, 1, 3) + b"+08:00"
    fleet = frame.decode_request(block)
    assert fleet.arguments == frame.Arguments(1, 1, (0.25,), 4, 10**6, 60, 0, -9, "+08:00")
    assert (fleet.times.tolist(), fleet.offsets.tolist()) == ([5, 6, 7], [0, 1, 3])
    assert fleet.values.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert frame.encode_request(fleet) == block


def test_a_reply_is_laid_out_as_documented():
    block = b"\xffFLT" + struct.pack("<5I", 1, 3, 2, 2, 1)
    block += struct.pack("<4q4d6iI", 8, 9, 7, 7, 1, 2, 3, 4, 0, 2, 0, 1, 0, 1, 3) + "né".encode()
    forecasts = frame.decode_reply(block, with_origins=True)
    assert (forecasts.times.tolist(), forecasts.origins.tolist()) == ([8, 9], [7, 7])
    assert forecasts.values.tolist() == [[1, 2], [3, 4]]
    assert forecasts.failures == {0: "né", 2: "né"}
    assert frame.encode_reply(forecasts) == block


def test_no_series_get_a_reply_with_no_series():
    fleet = frame.decode_request(frame.encode_request(fleet_of(quantiles=(0.5,))))
    assert frame.encode_reply(run(fleet).forecasts) == b"\xffFLT" + struct.pack(
        "<5I", 1, 0, 0, 2, 0
    )


@pytest.mark.parametrize(
    ("at", "layout", "value", "message"),
    [
        (4, "I", 2, "version 2, but this side reads version 1.*install-sql"),
        (8, "I", 4097, "4,097 series in one frame; the limit is 4,096"),
        (12, "I", 1_000_001, "rows in one frame; the limit is 1,000,000"),
        (16, "I", 400_000, "input values in one frame; the limit is 4,000,000"),
        (24, "I", 33, "33 quantiles; the limit is 32"),
        (28, "I", 1001, "backtest windows; the limit is 1,000"),
        (32, "q", 1, "ms, us or ns"),
        (40, "q", -1, "output_interval must be positive"),
        (48, "q", 2**63 - 1, "output_start_time must lie within"),
        (64, "d", 1.0, "between 0 and 1"),
        (64, "d", np.nan, "between 0 and 1"),
        (64, "d", 0.9, "0.9 is given twice"),
        (60, "I", 12, "1 bytes follow its end"),
        (60, "I", 14, "ends too early"),
        (len(REQUEST) - 21, "i", 3, "offsets do not rise"),
    ],
)
def test_a_wrong_field_is_named(at, layout, value, message):
    block = bytearray(REQUEST)
    struct.pack_into(f"<{layout}", block, at, value)
    with pytest.raises(InvalidRequest, match=message):
        frame.decode_request(bytes(block))


@pytest.mark.parametrize(("targets", "message"), [(0, "at least one"), (513, "the limit is 512")])
def test_the_number_of_columns_is_checked(targets, message):
    with pytest.raises(InvalidRequest, match=message):
        frame.Arguments(targets)


@st.composite
def damaged(draw, block):
    block = bytearray(block)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(block) - 1))
        patch = draw(st.binary(min_size=1, max_size=8))
        block[at : at + draw(st.sampled_from([len(patch)] * 8 + [0, len(block)]))] = patch
    return bytes(block)


@settings(max_examples=600)
@given(damaged(REQUEST))
def test_a_damaged_request_is_served_or_plainly_refused(block):
    try:
        fleet = frame.decode_request(block)
        reply = frame.encode_reply(run(fleet, 2).forecasts)
    except InvalidRequest as refusal:
        assert str(refusal).endswith(".") and str(refusal).isprintable()
    else:
        assert (
            len(frame.decode_reply(reply, fleet.arguments.backtest > 0).row_counts) == fleet.series
        )


@settings(max_examples=300)
@given(damaged(REPLY))
def test_a_damaged_reply_is_consistent_or_refused(block):
    with contextlib.suppress(InvalidRequest):
        forecasts = frame.decode_reply(block, with_origins=True)
        assert forecasts.row_counts.sum() == len(forecasts.times) == forecasts.values.shape[1]


@pytest.mark.parametrize(
    ("what", "name"),
    [
        ("Series in a frame", "MAX_SERIES"),
        ("Rows in a frame", "MAX_ROWS"),
        ("Input values in a frame", "MAX_INPUT_VALUES"),
        ("Reply values in a frame", "MAX_REPLY_VALUES"),
        ("Values of one series on its grid", "MAX_GRID_VALUES"),
        ("Targets and covariates", "MAX_COLUMNS"),
        ("Quantiles", "MAX_QUANTILES"),
        ("`backtest`", "MAX_BACKTEST"),
        ("Memory for all open frames; further ones wait", "MAX_OPEN_BYTES"),
        ("Steps read before a forecast", "CONTEXT_STEPS"),
        ("Ticks from 1970, either way", "MAX_TIME"),
        ("Ticks in `output_interval`", "MAX_STEP"),
    ],
)
def test_the_manual_gives_each_limit(what, name):
    limit = getattr(limits, name)
    text = f"{limit:,}" if limit < 10**9 else f"{limit:.0e}".replace("+", "")
    text = f"{limit / 1024**3:g} GiB" if name.endswith("BYTES") else text
    assert f"| {what} | {text} |" in (ROOT / "docs/user-guide/fleet-reference.md").read_text()
