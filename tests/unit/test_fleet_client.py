"""The Python call, against the real fleet logic and a model that repeats its last value."""

import contextlib
import datetime
import decimal
import io
import socket
import socketserver
import threading
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from ainode_batching import client
from ainode_batching._client import link, pacing
from ainode_batching._harness.local.processes import free_port
from ainode_batching.client import FleetError, fleet_forecast
from iotdb.ainode.core.inference.fleet import limits
from iotdb.ainode.core.inference.wire import frame, structs
from iotdb.ainode.core.inference.wire.envelope import FRAME_SIZE, Incoming
from support.fleets import run
from support.nodes import eventually

TIMES = pd.date_range("2026-03-28 18:00", periods=8, freq="h")


class Connection(socketserver.StreamRequestHandler):
    def handle(self):
        node = self.server
        node.open.add(self)
        with contextlib.suppress(ConnectionError):
            while header := self.rfile.read(FRAME_SIZE.size):
                incoming = Incoming(self.rfile.read(*FRAME_SIZE.unpack(header)))
                request = incoming.content(structs.ForecastRequest)
                fleet = frame.decode_request(request.block)
                node.calls.append((request, fleet))
                reply = structs.BlocksReply(structs.Status(*(refusal := node.refuse(fleet) or ())))
                if not refusal:
                    reply.blocks = [frame.encode_reply(run(fleet, request.horizon).forecasts)]
                self.wfile.write(incoming.envelope.reply(reply))
        node.open.remove(self)


@pytest.fixture
def node():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection) as node:
        node.calls, node.open, node.refuse = [], set(), lambda fleet: None
        address = f"127.0.0.1:{node.server_address[1]}"
        node.forecast = lambda data, **more: fleet_forecast(
            data, **{"address": address, "model_id": "m", "output_length": 2, **more}
        )
        threading.Thread(target=node.serve_forever, args=[0.005]).start()
        yield node
        node.shutdown()


def meters(keys=("a", "b"), times=TIMES[:6]):
    """Series n is constant at n."""
    rows = np.repeat(np.arange(len(keys)), len(times))
    return pd.DataFrame(
        {
            "meter": pd.Series(keys).array.take(rows),
            "time": pd.Index(times).take(np.tile(np.arange(len(times)), len(keys))),
            "kw": rows.astype(float),
        }
    )


ACROSS_A_CLOCK_CHANGE = pd.date_range("2026-03-28", periods=4, freq="D", tz="Europe/Berlin")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "times",
    [
        ACROSS_A_CLOCK_CHANGE.astype(str),
        [datetime.datetime.fromisoformat(str(time)) for time in ACROSS_A_CLOCK_CHANGE],
    ],
)
def test_times_with_several_offsets_get_a_remedy_that_works(node, times):
    data = meters(times=times)
    with pytest.raises(FleetError, match="several UTC offsets") as raised:
        node.forecast(data, keys="meter")
    remedy = eval(str(raised.value).rpartition(": ")[2], {"pandas": pd, "frame": data})
    clean = node.forecast(meters(times=ACROSS_A_CLOCK_CHANGE), keys="meter")
    assert node.forecast(data.assign(time=remedy), keys="meter").equals(clean)


@pytest.mark.parametrize(
    "csv", [meters().to_csv(), meters().to_csv(index=False).replace("\n", ",\n")]
)
def test_a_saved_index_and_trailing_commas_are_not_targets(node, csv):
    clean = node.forecast(pd.read_csv(io.StringIO(meters().to_csv(index=False))), keys="meter")
    assert node.forecast(pd.read_csv(io.StringIO(csv)), keys="meter").equals(clean)


@pytest.mark.parametrize("targets", [None, "kw"])
@pytest.mark.parametrize("written", ["-", "1,5"])
def test_the_value_that_made_a_column_text_is_named(node, targets, written):
    data = meters().assign(kw=["0", None, *["1.5"] * 9, written])
    with pytest.raises(FleetError, match=f"'kw' holds '{written}'"):
        node.forecast(data, keys="meter", targets=targets)


def test_the_result_has_the_documented_columns(node):
    data = pd.concat([meters(), meters(["ab"], TIMES[:1])]).assign(site=7, note="x")
    result = node.forecast(data, keys=["site", "meter"], quantiles=[0.9, 0.025])
    kw = np.array([0.001, 0.002, np.nan, 1.001, 1.002])
    reason = "The series has only one value; a forecast needs at least two."
    expected = {
        "site": 7,
        "meter": ["a", "a", "ab", "b", "b"],
        "time": TIMES[[6, 7, 0, 6, 7]],
        "kw": kw,
        "kw_p2_5": kw + 0.025,
        "kw_p90": kw + 0.9,
        "status": ["ok", "ok", reason, "ok", "ok"],
    }
    pd.testing.assert_frame_equal(result, pd.DataFrame(expected))


def test_a_backtest_adds_origins_and_actuals(node):
    data = pd.concat([meters(["a"]), meters(["b"], TIMES[:2])])
    result = node.forecast(data, keys="meter", backtest=2, quantiles=0.07)
    assert list(result) == ["meter", "time", "origin", "kw", "kw_p7", "kw_actual", "status"]
    assert list(result.time) == list(TIMES[[2, 3, 4, 5, 1]])
    assert list(result.origin) == list(TIMES[[1, 1, 3, 3, 1]])


def test_any_row_order_gives_one_result_and_tidy_frames(node):
    data = meters([f"m{n}" for n in range(300)])
    untouched = data.copy()
    expected = node.forecast(data, keys="meter")
    assert expected.meter.is_monotonic_increasing and len(expected) == 600
    np.testing.assert_array_equal(expected.kw.astype(int), expected.meter.str[1:].astype(int))
    for other in (data.sample(frac=1, random_state=0), data.sort_values("time"), data[::-1]):
        pd.testing.assert_frame_equal(node.forecast(other, keys="meter"), expected)
    assert all((np.diff(fleet.times.reshape(-1, 6)) > 0).all() for _, fleet in node.calls)
    pd.testing.assert_frame_equal(data, untouched)


@pytest.mark.parametrize(
    "keys",
    [
        pd.Series(["", "a,b", 'o\'neil "x"', "北京", None]),
        pd.Series(["a", "b", None], dtype="string"),
        pd.Series([2**62, 2**62 + 1, None], dtype="Int64"),
        pd.Series(pd.Categorical(["b", "a", None], ["unused", "b", "a"])),
        pd.Series(["a", "a\0b", "a\0c", "\udc80", "\udc81"]),
        pd.Series(["a", "b", pd.NA]),
        pd.Series([0.5, 1.5, np.nan]),
        pd.Series([False, True]),
        pd.Series([1, "1", None]),
        pd.Series([None]),
    ],
)
def test_keys_come_back_unchanged(node, keys):
    data = meters(keys).assign(site=None)[::-1]
    result = node.forecast(data, keys="site, meter", output_length=1)
    pd.testing.assert_series_equal(result.meter, keys, check_names=False)
    assert list(result.kw.astype(int)) == list(range(len(keys))) and set(result.site) == {None}


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize(
    "zone",
    [
        None,
        "UTC",
        "Europe/Berlin",
        ZoneInfo("Europe/Berlin"),
        datetime.timezone(-datetime.timedelta(hours=3, minutes=30)),
    ],
)
def test_datetimes_keep_their_unit_and_zone(node, unit, zone):
    days = pd.date_range("2026-03-23", periods=8, tz=zone, unit=unit)
    result = node.forecast(meters(["a"], days[:6]))
    assert result.time.dtype == days.dtype and list(result.time) == list(days[6:])
    aligned = node.forecast(meters(["a"], days[:6]), output_start_time="2026-03-30")
    assert aligned.time[0] == days[7]


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
@pytest.mark.parametrize("dtype", ["int64", "Int64", "float64"])
def test_whole_number_times(node, unit, dtype):
    months = pd.date_range("2026-01-01", periods=8, freq="MS", unit=unit).asi8
    result = node.forecast(meters(["a"], months[:6]).astype({"time": dtype}), time_unit=unit)
    assert list(result.time) == list(months[6:])


def test_counted_steps(node):
    data = pd.DataFrame({"time": range(8), "kw": range(8)})
    result = node.forecast(data, output_interval=2, output_start_time=6)
    assert list(result.time) == [6, 8] and result.kw[0] == pytest.approx(4.501)


@pytest.mark.parametrize(
    "reshape",
    [
        lambda data: data.set_index("time"),
        lambda data: data.set_index("time").rename_axis(None),
        lambda data: data.set_index("time").rename_axis("when"),
        lambda data: data.set_index(["meter", "time"]),
        lambda data: data.rename_axis("row"),
        lambda data: data.rename(columns={"time": "Time"}),
        lambda data: data.astype({"time": str}),
        lambda data: data.astype({"time": object}),
        lambda data: data.assign(time=data.time.dt.to_period("h")),
        lambda data: data.astype({"kw": "Int8"}),
        lambda data: data.astype({"kw": "Float32"}),
        lambda data: pd.concat([data, data[:1].assign(kw=99.0)]).assign(time=[*data.time, None]),
    ],
)
def test_other_shapes_of_the_same_data(node, reshape):
    result, expected = (node.forecast(data, keys="meter") for data in (reshape(meters()), meters()))
    pd.testing.assert_frame_equal(result.set_axis(expected.columns, axis=1), expected)


@pytest.mark.parametrize(
    "column",
    [
        pd.array([True, None, False], "boolean"),
        pd.array([1, None, 0], "Int64"),
        [True, None, False],
        [decimal.Decimal(1), pd.NA, decimal.Decimal(0)],
    ],
)
def test_nullable_and_boolean_covariates(node, column):
    node.forecast(meters(["a"], TIMES[:3]).assign(holiday=column), covariates="holiday")
    np.testing.assert_equal(node.calls[-1][1].values, [[0, 0, 0], [1, np.nan, 0]])


def test_an_empty_frame_gives_an_empty_result(node):
    result = node.forecast(meters()[:0], keys="meter")
    pd.testing.assert_frame_equal(result, node.forecast(meters(), keys="meter")[:0])


def test_a_series_with_no_times_fails_alone(node):
    result = node.forecast(meters().assign(time=[*TIMES[:6], *[None] * 6]), keys="meter")
    assert list(result.status) == ["ok", "ok", "The series has no rows."]
    assert result.time[2] is pd.NaT


@pytest.mark.parametrize(
    ("name", "forms", "field", "expected"),
    [
        (
            "quantiles",
            ["0.1,0.9", " [0.9; 0.1] ", ["0.1", "0.9"], {0.9, 0.1}, np.float32([0.1, 0.9])],
            "quantiles",
            (0.1, 0.9),
        ),
        (
            "output_interval",
            ["1h", "h", "1H", "60m", "60 min", "1 hour", "PT1H", "01:00:00", pd.offsets.Hour()],
            "interval_ticks",
            3600 * 10**9,
        ),
        (
            "output_interval",
            [
                "1w",
                "7d",
                "1 week",
                datetime.timedelta(7),
                pd.Timedelta("7D"),
                np.timedelta64(7, "D"),
            ],
            "interval_ticks",
            7 * 86400 * 10**9,
        ),
        (
            "output_interval",
            [
                "3mo",
                "3 months",
                "3MS",
                "1q",
                "QS",
                pd.DateOffset(months=3),
                pd.offsets.MonthBegin(3),
            ],
            "interval_months",
            3,
        ),
        ("output_interval", ["1y", "year", pd.DateOffset(years=1)], "interval_months", 12),
        (
            "output_start_time",
            ["2026-04-01", datetime.date(2026, 4, 1), np.datetime64("2026-04-01")],
            "start_time",
            pd.Timestamp("2026-04-01").value,
        ),
        ("backtest", [2, "2", 2.0, np.int8(2)], "backtest", 2),
    ],
)
def test_arguments_as_people_type_them(node, name, forms, field, expected):
    for form in forms:
        node.forecast(meters(), keys="METER", **{name: form})
        assert getattr(node.calls[-1][1].arguments, field) == expected, form


def test_model_options_as_text_or_a_dict(node):
    for options in ("seed = 3, levels=0.1;0.9", {"seed": 3, "levels": [0.1, 0.9]}):
        node.forecast(meters(), model_options=options)
        assert node.calls[-1][0].options == {"seed": "3", "levels": "0.1;0.9"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": "kwh"}, "targets names 'kwh', but the frame's columns are 'meter', 'time'"),
        ({"targets": "meter"}, "must be numeric or boolean, but 'meter' holds 'a'"),
        ({"targets": "kw", "covariates": "kw"}, "'kw' is named twice"),
        ({"targets": []}, "nothing to forecast"),
        ({"keys": "status"}, "two columns named 'status'"),
        ({"quantiles": 0.1}, "two columns named 'kw_p10'"),
        ({"timecol": "meter"}, "must hold datetimes"),
        ({"quantiles": [10, 90]}, "between 0 and 1"),
        ({"quantiles": "p10"}, "must be numbers"),
        ({"quantiles": [0.2, 0.2]}, "given twice"),
        ({"output_length": 2.5}, "output_length must be a whole number"),
        ({"output_length": 2**31}, "output_length must be a whole number"),
        ({"backtest": True}, "backtest must be a whole number"),
        ({"backtest": 1001}, "the limit is 1,000"),
        ({"output_interval": 60}, "needs a unit"),
        ({"output_interval": np.float64(60)}, "must be a duration"),
        ({"output_interval": "60"}, "must be a duration"),
        ({"output_interval": "1M"}, "months such as '1mo'"),
        ({"output_interval": "-1h"}, "must be positive"),
        ({"output_interval": "0mo"}, "must be positive"),
        ({"output_start_time": "soon"}, "cannot be used"),
        ({"output_start_time": 1767225600}, "not a date and time"),
        ({"output_start_time": "2026-04-01T00:00+02:00"}, "the frame's times have none"),
        ({"model_options": "fast"}, "name=value"),
        ({"time_unit": "h"}, "time_unit must be one of"),
        ({"address": "http://127.0.0.1:1"}, "host:port"),
        ({"tls": True}, "certificate file"),
        ({"tls": "missing.pem"}, "certificate file"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_sent(node, arguments, message):
    with pytest.raises(FleetError, match=message):
        node.forecast(meters().assign(status="on", kw_p10=1.0), **arguments)
    assert not node.calls


def test_a_refusal_comes_before_any_series_is_sent(node):
    node.refuse = lambda fleet: (1504, "Model [m] is not registered yet.")
    with pytest.raises(FleetError, match=r"^Model \[m\] is not registered"):
        node.forecast(meters())
    assert [fleet.series for _, fleet in node.calls] == [0]


def test_a_port_with_no_node_is_named(node):
    with pytest.raises(FleetError, match="cannot be reached"):
        node.forecast(meters(), address=f"127.0.0.1:{free_port()}")
    node.refuse = lambda fleet: [c.request.shutdown(socket.SHUT_RDWR) for c in node.open] and None
    with pytest.raises(FleetError, match="gave no usable answer"):
        node.forecast(meters())


@pytest.fixture
def clock(monkeypatch):
    """The pacer's time passes only when it sleeps, or when a test says so."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(pacing, "time", clock)
    return clock


def assert_all_ok(result, count):
    assert set(result.status) == {"ok"}
    assert list(result.kw.astype(int)) == list(result.meter) == sorted([*range(count)] * 2)


@pytest.mark.parametrize("rate", [5, 200])
def test_chunks_start_small_and_settle_at_a_second(node, clock, monkeypatch, rate):
    sizes, receive = [], link.Link.receive

    def slowly(self):
        forecasts = receive(self)
        sizes.append(len(forecasts.row_counts))
        clock.sleep(sizes[-1] / rate)
        return forecasts

    monkeypatch.setattr(link.Link, "receive", slowly)
    assert_all_ok(node.forecast(meters(range(20 * rate)), keys="meter"), 20 * rate)
    assert sizes[:4] == [0, 16, 16, 16] and sizes[-4:-1] == pytest.approx([rate] * 3, abs=1)


@pytest.mark.parametrize(("rate", "in_flight"), [(10, 3), (10_000, 8)])
def test_a_fast_node_gets_more_chunks_at_once(node, clock, monkeypatch, rate, in_flight):
    links, receive = set(), link.Link.receive

    def timed(self):
        links.add(self)
        forecasts = receive(self)
        clock.sleep(len(forecasts.row_counts) / rate)
        return forecasts

    monkeypatch.setattr(link.Link, "receive", timed)
    monkeypatch.setattr(pacing, "_CHUNK_VALUES", 6 * 20)
    assert_all_ok(node.forecast(meters(range(400)), keys="meter"), 400)
    assert len(links) == in_flight


@pytest.mark.parametrize("dtype", [object, "string", "category", "Int64", "datetime64[ns, UTC]"])
@pytest.mark.parametrize("step", ["s", "D", "2000D"])
def test_runs_of_rows_in_any_order_give_one_result(node, dtype, step):
    keys = pd.Series([*range(1, 40), None], dtype="Int64")
    keys = keys.astype(str).astype(dtype) if dtype in (object, "string") else keys.astype(dtype)
    times = pd.date_range("1990-01-01", periods=12, freq=step)
    data = meters(keys, times).assign(kw=lambda data: np.arange(len(data), dtype=float))
    expected = node.forecast(data, keys="meter")
    assert sorted(expected.kw[::2].astype(int)) == list(range(11, 480, 12))
    runs = np.random.default_rng(0).permutation(np.arange(len(data)).reshape(-1, 4))
    for rows in runs.ravel(), runs.T.ravel():
        pd.testing.assert_frame_equal(node.forecast(data.iloc[rows], keys="meter"), expected)


def test_chunks_keep_within_the_frame_limits(node, clock, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 50)
    long = meters([40], pd.date_range("2026-01-01", periods=51))
    result = node.forecast(pd.concat([meters(range(40)), long]), keys="meter")
    assert_all_ok(result[:-1], 40)
    assert result.status[80] == "The series has 51 rows; with these columns the limit is 50."
    assert result.time[80] == long.time.max()


def test_overloads_are_waited_out_but_not_for_ever(node, clock):
    node.refuse = lambda fleet: len(node.calls) % 3 and (1521, "Overloaded: full.")
    assert_all_ok(node.forecast(meters(range(100)), keys="meter"), 100)
    node.refuse = lambda fleet: (1521, "Overloaded: full.")
    with pytest.raises(FleetError, match=r"taken nothing for 600 s\. Overloaded: full"):
        node.forecast(meters())


def test_a_series_that_always_times_out_fails_alone(node):
    node.refuse = lambda fleet: 21 in fleet.values and (1522, "Timed out after 5 ms.")
    result = node.forecast(meters(range(40)), keys="meter")
    failed = result[result.status != "ok"]
    assert (list(failed.meter), list(failed.status)) == ([21], ["Timed out after 5 ms."])
    assert len(result) == 79
    assert sum(fleet.series == 1 and 21 in fleet.values for _, fleet in node.calls) == 2


def test_ctrl_c_closes_every_connection(node, monkeypatch):
    # The first reply is to the check of the arguments.
    answers = [link.Link.receive]

    def interrupted(self):
        if answers:
            return answers.pop()(self)
        eventually(lambda: len(node.open) == 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(link.Link, "receive", interrupted)
    with pytest.raises(KeyboardInterrupt) as still_holding_the_frames:
        node.forecast(meters(range(100)), keys="meter")
    assert eventually(lambda: not node.open) and still_holding_the_frames.traceback


@pytest.mark.parametrize(
    ("after_s", "progress", "shown"), [(600, True, False), (0, False, False), (0, True, True)]
)
def test_only_a_long_job_shows_a_bar(node, capsys, monkeypatch, after_s, progress, shown):
    monkeypatch.setattr(client, "_BAR_AFTER_S", after_s)
    node.forecast(meters(), keys="meter", progress=progress)
    output = capsys.readouterr()
    assert not output.out and bool(output.err) == ("2/2" in output.err) == shown
