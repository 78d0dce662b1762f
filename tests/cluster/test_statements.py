"""FORECAST, CALL INFERENCE and the UDTF on uneven input, and all that their manual page says."""

import re
import time

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.fleet import sensor
from ainode_batching._harness.local.node import LocalNode
from iotdb.ainode.core.inference.wire import structs, tsblock
from iotdb.utils.exception import StatementExecutionException as SqlError
from support.fleet_sql import HOUR_MS, Sql, removed_afterwards, ticks
from support.golden import assert_within_bound
from support.manual import PAGES, statements
from support.nodes import ask
from support.sql import execute, tree, values

HOURS = 13 * 24
# It ends at an even hour, so that the page's two-hour bins each hold two rows.
TIMES = (int(time.time() * 1000) // (2 * HOUR_MS) * 2 + np.arange(-HOURS, 0)) * HOUR_MS
WHOLE = sensor(3, HOURS)
MISSING = np.arange(HOURS - 20, HOURS - 13)
WITH_GAP = np.where(np.isin(np.arange(HOURS), MISSING), np.nan, WHOLE)
CLOSED = np.delete(WHOLE, MISSING)
NEXT_DAY = TIMES[-1] + HOUR_MS * np.arange(1, 25)
WITH_NULLS = np.where(np.arange(HOURS) >= HOURS - 6, np.nan, WITH_GAP)
WHOLE_NUMBERS = np.round(WHOLE)
DEVICE = "root.statements_tree.pump"
ROUTES = ["FORECAST", "CALL INFERENCE", "UDTF"]


@pytest.fixture(scope="module")
def node(cluster, weights, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with (
        LocalNode(home, weights, {}, cluster.config_node_port) as node,
        removed_afterwards(cluster),
    ):
        node.load("chronos2")
        yield node


@pytest.fixture(scope="module")
def sql(cluster, node):
    """The meter `gap` and the pump's `v` lack seven rows. `m1` has NULLs there, and at its end."""
    meters = {"whole": WHOLE, "gap": WITH_GAP, "m1": WITH_NULLS}
    frames = {
        meter: pd.DataFrame({"time": TIMES, "site": "north", "meter": meter, "kw": kw})
        for meter, kw in meters.items()
    }
    frames["gap"] = frames["gap"].dropna()
    for name, kind, series in ("v", "DOUBLE", WITH_GAP), ("n", "INT32", WHOLE_NUMBERS):
        rows = (f"({t}, {v:.10g})" for t, v in zip(TIMES, series, strict=True) if not np.isnan(v))
        execute(cluster, f"CREATE TIMESERIES {DEVICE}.{name} WITH DATATYPE={kind}")
        execute(cluster, f"INSERT INTO {DEVICE}(time, {name}) VALUES {', '.join(rows)}")
    with Sql(cluster, "statements") as sql:
        sql.execute("CREATE TABLE readings (site STRING TAG, meter STRING TAG, kw DOUBLE FIELD)")
        sql.store("readings", pd.concat(frames.values()), ["site", "meter"])
        sql.execute("CREATE TABLE t (v INT32 FIELD)")
        rows = (f"({t}, {v:.0f})" for t, v in zip(TIMES, WHOLE_NUMBERS, strict=True))
        sql.execute(f"INSERT INTO t (time, v) VALUES {', '.join(rows)}")
        yield sql


@pytest.fixture
def run(cluster, sql):
    """Runs a statement in its own dialect."""

    def run(statement):
        statement = statement.replace("root.plant.pump", DEVICE)
        return tree(cluster, statement) if "root." in statement else sql(statement)

    return run


def forecast(model="chronos2", options="", length=24, where="meter = 'gap'", columns="kw", more=""):
    return (
        f"SELECT * FROM FORECAST(targets => (SELECT time, {columns} FROM readings WHERE {where}) "
        f"ORDER BY time, model_id => '{model}', output_length => {length}, "
        f"model_options => '{options}'{more})"
    )


def inference(model="chronos2", options="", query=f"SELECT v FROM {DEVICE}"):
    return f'CALL INFERENCE({model}, "{query}", outputLength=24{", " * bool(options)}{options})'


def udtf(model="chronos2", options="", length=24, column="v", more=""):
    arguments = f"'MODEL_ID'='{model}', 'OUTPUT_LENGTH'='{length}', 'MODEL_OPTIONS'='{options}'"
    return f"SELECT forecast({column}, {arguments}{more}) FROM {DEVICE}"


def through(route, model, options=""):
    """A forecast of the series that lacks seven rows."""
    if route == "CALL INFERENCE":
        return inference(model, re.sub(r"=([^,]*)", r"='\1'", options))
    return forecast(model, options) if route == "FORECAST" else udtf(model, options)


def on_the_page(words):
    (statement,) = (text for text in statements(PAGES["statements.md"]) if words in text)
    return statement


def assert_forecast_of(series, rows, node, model="chronos2", **options):
    expected = ask(node, model, series, len(rows), **options)
    assert_within_bound(series, values(rows), expected)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("model", "options", "takes_gaps"),
    [
        ("chronos2", {}, True),
        ("timer_xl", {}, False),
        ("naive_forecaster", {"sp": 24}, True),
        ("holtwinters", {"sp": 24}, False),
    ],
)
def test_missing_steps_keep_their_place_unless_closed(run, node, route, model, options, takes_gaps):
    typed = [f"{name}={value}" for name, value in options.items()]
    kept = run(through(route, model, ",".join(typed)))
    closed = run(through(route, model, ",".join([*typed, "Gaps=CLOSE"])))
    series = WITH_GAP if takes_gaps else pd.Series(WITH_GAP).interpolate().to_numpy()
    assert_forecast_of(series, kept, node, model, **options)
    assert_forecast_of(CLOSED, closed, node, model, **options)
    assert np.abs(values(kept) - values(closed)).max() > 0.01


def test_a_long_input_in_descending_order_has_its_gaps_kept(node):
    series = sensor(1, 50_000)
    steps = np.delete(np.arange(len(series)), [-9, -8])[::-1]
    block = tsblock.encode(series[None, steps], TIMES[0] + 1000 * steps)
    attributes = {"outputLength": "24", "sp": "24"}
    with node.client() as client:
        request = structs.InferenceRequest("naive_forecaster", block, attributes)
        (answer,) = tsblock.decode(client.call("inference", request).blocks[0])
        request.block = tsblock.encode(series[None], np.arange(len(series)) // 2)
        with pytest.raises(Exception, match="25,000 of its 50,000 rows repeat a time"):
            client.call("inference", request)
    expected = series[-24:].copy()
    expected[[-9, -8]] = series[[-33, -32]]
    np.testing.assert_array_equal(answer, expected)


def test_a_refusal_says_that_the_grid_changed_the_length(run):
    with pytest.raises(
        SqlError, match=r"but it is 312\..*305 rows were read as 312 steps.*gaps=close"
    ):
        run(forecast("holtwinters", "sp=168"))


def test_a_detector_labels_the_rows_that_it_is_sent(run):
    assert len(run(f'CALL INFERENCE(stray, "SELECT v FROM {DEVICE}")')) == len(CLOSED)
    two_meters = "(SELECT time, kw FROM readings WHERE meter <> 'm1') ORDER BY time"
    labels = run(f"SELECT * FROM CLASSIFY(model_id => 'stray', input => {two_meters})")
    assert len(labels) == len(CLOSED) + HOURS


@pytest.mark.parametrize("statement", [forecast, udtf])
def test_a_detector_is_no_forecaster(run, statement):
    for length in 24, HOURS:
        with pytest.raises(SqlError, match=r"stray is a detector.*305 rows.*CLASSIFY"):
            run(statement("stray", length=length))
    assert len(run(statement("stray", length=len(CLOSED)))) == len(CLOSED)


@pytest.mark.parametrize("model", ["chronos2", "naive_forecaster"])
def test_two_meters_in_one_forecast_are_refused(run, model):
    with pytest.raises(SqlError, match=r"more than one series.*PARTITION BY"):
        run(forecast(model, where="meter <> 'm1'"))
    assert len(run(forecast(model, "gaps=close", where="meter <> 'm1'"))) == 24


def test_partition_by_tells_the_meters_apart(run, node):
    rows = run(on_the_page("PARTITION BY")).sort_values("time")
    for meter, series in ("whole", WHOLE), ("gap", WITH_GAP), ("m1", WITH_NULLS[:-6]):
        assert_forecast_of(series, rows.loc[rows["meter"] == meter, ["kw"]], node)


@pytest.mark.parametrize("route", ROUTES)
def test_an_option_that_the_model_lacks_is_refused_with_the_right_name(run, route):
    length = "outputLength" if route == "CALL INFERENCE" else "the argument output_length"
    for model, option, advice in [
        ("holtwinters", "season=24", "Did you mean sp?"),
        ("arima", "period=24", "Did you mean seasonal_order?"),
        ("chronos2", "horizon=24", f"The horizon is set by {length}."),
        ("naive_forecaster", "predict_length=24", f"The horizon is set by {length}."),
        ("chronos2", "contextLenght=64", "Did you mean context_length?"),
        ("chronos2", "gap=close", "Did you mean gaps?"),
        ("timer_xl", "num_samples=20", "It takes revin, gaps, priority, timeout_ms, seed."),
        ("chronos2", "gaps=fill", "Option gaps must be one of keep, close"),
    ]:
        with pytest.raises(SqlError, match=re.escape(advice)):
            run(through(route, model, option))


def test_options_that_stock_or_iotdb_reads_are_accepted(run, node):
    of_stock = "auto_adapt=true,batch_size=8,predict_batches_jointly=false"
    assert_forecast_of(WITH_GAP, run(forecast(options=of_stock)), node)
    assert_forecast_of(WITH_GAP, run(inference(options="GENERATETIME=false, auto_adapt=1")), node)


def test_forecast_sends_null_as_zero(run, node):
    assert_forecast_of(np.nan_to_num(WITH_NULLS), run(forecast(where="meter = 'm1'")), node)
    without_nulls = run(statements(PAGES["statements.md"])[0])
    assert_forecast_of(WITH_NULLS[:-6], without_nulls, node)
    np.testing.assert_array_equal(ticks(without_nulls["time"]), NEXT_DAY - 6 * HOUR_MS)
    as_nan = run(on_the_page("coalesce"))
    assert_forecast_of(WITH_NULLS, as_nan, node)
    np.testing.assert_array_equal(ticks(as_nan["time"]), NEXT_DAY)


def test_the_answers_step_is_stretched_unless_it_is_stated(run):
    assert np.diff(ticks(run(forecast())["time"])).min() > HOUR_MS
    assert np.diff(run(udtf())["Time"]).min() > HOUR_MS
    np.testing.assert_array_equal(run(on_the_page("'OUTPUT_INTERVAL'"))["Time"], NEXT_DAY)


def test_one_row_needs_a_stated_interval(run):
    in_the_table = f"meter = 'whole' AND time = {TIMES[-1]}"
    in_the_tree = f" WHERE time = {TIMES[-1]}"
    for without_interval in forecast(where=in_the_table), udtf() + in_the_tree:
        with pytest.raises(SqlError):
            run(without_interval)
    for with_interval in (
        forecast(where=in_the_table, more=", output_interval => 1h"),
        udtf(more=", 'OUTPUT_INTERVAL'='3600000'") + in_the_tree,
    ):
        np.testing.assert_array_equal(values(run(with_interval)), np.full(24, WHOLE[-1]))


def test_an_integer_column_needs_a_cast(run, node):
    cast = on_the_page("CAST(v AS DOUBLE) AS v")
    exact = run(cast)
    assert_forecast_of(WHOLE_NUMBERS, exact, node)
    truncated = values(run(cast.replace("CAST(v AS DOUBLE) AS v", "v")))
    assert list(truncated) == list(np.trunc(values(exact))) != list(np.round(values(exact)))
    assert_forecast_of(WHOLE_NUMBERS, run(udtf(column="n")), node)


def test_each_statement_takes_one_numeric_column(run):
    for statement, message in [
        (forecast(columns="kw, kw + 1 AS more"), "more than one target"),
        (forecast(columns="kw > 1 AS running"), "BOOLEAN"),
        (inference(query=f"SELECT v, n FROM {DEVICE}"), "more than one input"),
        (inference(query=f"SELECT v > 1 FROM {DEVICE}"), "should be numeric"),
    ]:
        with pytest.raises(SqlError, match=message):
            run(statement)


def test_a_longer_step_keeps_its_empty_windows_as_gaps(run, node):
    means = pd.Series(WITH_NULLS[:-6]).groupby(np.arange(HOURS - 6) // 2).mean().to_numpy()
    assert_forecast_of(means, run(on_the_page("date_bin")), node)

    fixed_range = f"[{TIMES[0]}, {TIMES[-1] + 1})"
    windows = on_the_page("HAVING").replace("[now() - 14d, now())", fixed_range)
    means = pd.Series(WITH_GAP).groupby(np.arange(HOURS) // 2).mean().to_numpy()
    assert_forecast_of(means, run(windows), node)
    assert_forecast_of(np.nan_to_num(means), run(windows.replace("HAVING count(v) > 0", "")), node)


def test_generate_time_starts_a_step_early(run):
    times = run(inference(options="generateTime=true", query=f"SELECT n FROM {DEVICE}"))["Time"]
    assert times[0] == TIMES[-1] and np.diff(times).max() < HOUR_MS


def test_window_is_ignored_and_a_limit_is_not(run, node):
    assert_forecast_of(WITH_GAP, run(inference(options="window=tail(96)")), node)
    assert_forecast_of(WITH_GAP[-96 - len(MISSING) :], run(on_the_page("LIMIT 96")), node)


def test_options_are_split_at_commas(run, node):
    with pytest.raises(SqlError, match="Invalid options"):
        run(forecast("arima", "order=(2,1,2)"))
    dropped = run(udtf("naive_forecaster", "sp=24;strategy=mean"))
    assert_forecast_of(WITH_GAP, dropped, node, "naive_forecaster")
    for statement in forecast, udtf:
        rows = run(statement("naive_forecaster", "sp=24,strategy=mean"))
        assert_forecast_of(WITH_GAP, rows, node, "naive_forecaster", sp=24, strategy="mean")


def test_only_call_inference_sends_more_than_2880_rows(cluster, run):
    rows = ", ".join(f"({n}, {n % 7}.5)" for n in range(3000))
    execute(cluster, f"INSERT INTO {DEVICE}(time, many) VALUES {rows}")
    with pytest.raises(SqlError, match="each of the 2,880 rows"):
        run(udtf("stray", column="many"))
    assert len(run(f'CALL INFERENCE(stray, "SELECT many FROM {DEVICE}")')) == 3000


def test_fine_tuning_fails_as_if_there_were_no_node(sql):
    with pytest.raises(SqlError, match="Failed to connect to AINode"):
        sql.execute("CREATE MODEL tuned FROM MODEL chronos2 ON DATASET ('SELECT time, v FROM t')")
