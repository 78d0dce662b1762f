"""The fleet call's bytes."""

import contextlib
import json
import struct
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotdb.ainode.core.inference.api import InvalidRequest
from iotdb.ainode.core.inference.fleet import limits
from iotdb.ainode.core.inference.wire import frame
from iotdb.ainode.core.inference.wire.structs import ForecastRequest
from support.fleets import reply_to
from support.nodes import ROOT

HEAD = {
    "function": "fleet_forecast",
    "arguments": {"model_id": "m", "output_length": "2", "quantiles": "0.1", "backtest": "1"},
    "columns": [["time", "TIMESTAMP"], ["id", "STRING"], ["kw", "DOUBLE"], ["note", "TEXT"]],
    "keys": ["id", "time"],
    "sql": True,
    "times": {"unit": "ms", "zone": "Europe/Berlin"},
}
OFFSETS, TIMES = np.array([0, 8, 8, 12]), np.array([[*range(10, 90, 10), 7, 5, 6, 9]])
NOTES = frame.Texts.from_runs(["a", None, "b"], [8, 1, 3])
ROWS = frame.Frame(OFFSETS, TIMES, np.arange(12.0)[None], [NOTES], HEAD)
REQUEST = frame.encode(ROWS)
VERSION_1 = b"\xffFLT" + struct.pack("<7I3q2I", 1, 2, 4, 1, 0, 2, 0, 10**6, 0, -(2**63), 0, 6)
VERSION_1 += struct.pack("<2d4q4d3i", 0.25, 0.5, 4, 5, 6, 7, 9, 1, 2, 3, 0, 1, 4) + b"+08:00"


def served(block):
    return reply_to(ForecastRequest("m", bytes(block), 1))


def with_argument(name, value):
    return {"arguments": HEAD["arguments"] | {name: value}}


REPLY = served(REQUEST)


def test_a_frame_is_laid_out_as_documented():
    block = b"\xffFLT" + struct.pack("<7I", 2, 2, 3, 1, 2, 1, 7)
    block += struct.pack("<3q6d3i5i", 5, 6, 7, 1, 2, 3, 4, 5, 6, 0, 1, 3, 2, 2, 1, 3, -1)
    block += 'né{"a":1}'.encode()
    read = frame.decode(block)
    assert (read.integers.tolist(), read.offsets.tolist()) == ([[5, 6, 7]], [0, 1, 3])
    assert (read.doubles.tolist(), read.head) == ([[1, 2, 3], [4, 5, 6]], {"a": 1})
    assert (read.texts[0].values(), read.texts[0].counts.tolist()) == (["né", None], [2, 1])
    assert frame.encode(read) == block


def test_the_documented_call_gets_the_documented_layout():
    page = (ROOT / "docs/fleet-format.md").read_text()
    call, layout = (json.loads(part.partition("```")[0]) for part in page.split("```json")[1:])
    reply = frame.decode(served(frame.encode(frame.empty_frame(call))))
    assert (reply.series, reply.head) == (0, layout)


def test_version_1_is_refused_with_what_to_upgrade():
    advice = "older ainode-batching.*version 1.*For SQL.*install-sql.*For Python, upgrade"
    with pytest.raises(InvalidRequest, match=advice):
        served(VERSION_1)


@pytest.mark.parametrize(
    ("at", "layout", "value", "message"),
    [
        (4, "I", 3, "version 3, but this side reads up to version 2.*install-sql"),
        (12, "I", 1000, "ends too early"),
        (24, "I", 4097, "4,097 of them are text. The limits are 1,048,576 and 4,096"),
        (28, "I", 2, "its head is not JSON"),
        (228, "i", 9, "offsets do not rise"),
        (244, "i", 9, "runs of a text column do not add up"),
        (len(REQUEST) - 1, "c", b"]", "not JSON"),
    ],
)
def test_a_wrong_field_is_named(at, layout, value, message):
    block = bytearray(REQUEST)
    struct.pack_into(f"<{layout}", block, at, value)
    with pytest.raises(InvalidRequest, match=message):
        served(block)


@pytest.mark.parametrize(
    ("series", "rows", "columns", "message"),
    [
        (4097, 0, 1, "4,097 series in one frame; the limit is 4,096"),
        (1, 1_000_001, 1, "rows in one frame; the limit is 1,000,000"),
        (1, 10_000, 401, "input values in one frame; the limit is 4,000,000"),
        (1, 1, 2, "its columns or series are not those of its call"),
    ],
)
def test_a_frame_of_the_wrong_size(series, rows, columns, message):
    sent = frame.Frame([0] * series + [rows], np.zeros((1, rows)), np.zeros((columns, rows)))
    with pytest.raises(InvalidRequest, match=message):
        served(frame.encode(replace(sent, head=HEAD)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"function": "fleet_guess"}, "This node has no function fleet_guess"),
        ({"arguments": {"model_id": "m", "luck": "7"}}, "has no argument luck"),
        ({"arguments": {}}, "model_id is required"),
        (with_argument("quantiles", ",".join(f"0.{n}" for n in range(10, 43))), "33 quantiles"),
        (with_argument("quantiles", "nan"), "between 0 and 1"),
        (with_argument("backtest", "1001"), "backtest windows; the limit is 1,000"),
        (with_argument("output_interval", "-1"), "output_interval must be a positive"),
        (with_argument("output_interval", str(2**62)), "output_interval must be at most"),
        (with_argument("output_start_time", str(2**63 - 1)), "output_start_time must lie within"),
        ({"columns": HEAD["columns"] + [[f"v{n}", "DOUBLE"] for n in range(512)]}, "limit is 512"),
        ({"arguments": {"model_id": 7}}, "does not describe a call"),
        ({"columns": [[7, "DOUBLE"]]}, "does not describe a call"),
        ({"times": {"unit": "h"}}, "does not describe a call"),
        ({"abandoned": {"3": "Why."}}, "not those of its call"),
    ],
)
def test_a_wrong_head_is_named(change, message):
    with pytest.raises(InvalidRequest, match=message):
        served(frame.encode(replace(ROWS, head=HEAD | change)))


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
        reply = served(block)
    except InvalidRequest as refusal:
        assert str(refusal).isprintable()
    else:
        assert reply[:12] == block[:12]


@settings(max_examples=300)
@given(damaged(REPLY))
def test_a_damaged_reply_is_consistent_or_refused(block):
    with contextlib.suppress(InvalidRequest):
        reply = frame.decode(block)
        assert reply.offsets[-1] == reply.integers.shape[1] == reply.doubles.shape[1]
        assert all(len(texts.values()) == len(texts.counts) for texts in reply.texts)


@pytest.mark.parametrize(
    ("what", "name"),
    [
        ("Series in a frame", "MAX_SERIES"),
        ("Rows in a frame", "MAX_ROWS"),
        ("Input values in a frame", "MAX_INPUT_VALUES"),
        ("Reply values in a frame", "MAX_REPLY_VALUES"),
        (
            "Reply values in a frame of several series, with `horizon`",
            "MAX_VALUES_OF_UNKNOWN_REPLY",
        ),
        ("Values of one series after resampling", "MAX_GRID_VALUES"),
        ("Targets and covariates", "MAX_COLUMNS"),
        ("Quantiles", "MAX_QUANTILES"),
        ("`backtest`", "MAX_BACKTEST"),
        ("Memory for all open frames; further ones wait", "MAX_OPEN_BYTES"),
        ("Ticks from 1970, either way", "MAX_TIME"),
        ("Ticks in a duration", "MAX_STEP"),
    ],
)
def test_the_manual_gives_each_limit(what, name):
    limit = getattr(limits, name)
    text = f"{limit:,}" if limit < 10**9 else f"{limit:.0e}".replace("+", "")
    text = f"{limit / 1024**3:g} GiB" if name.endswith("BYTES") else text
    assert f"| {what} | {text} |" in (ROOT / "docs/user-guide/fleet-reference.md").read_text()
