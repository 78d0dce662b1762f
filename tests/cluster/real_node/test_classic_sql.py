"""The classic models through every kind of statement, on the standalone node."""

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.fleet import sensor
from iotdb.utils.exception import StatementExecutionException as SqlError
from support.classic import CLASSIC, DETECTORS, answer_alone
from support.fleet_sql import HOUR_MS, START_MS, Sql, ticks
from support.sql import execute, tree, values

HOURS = 130
TIMES = START_MS + np.arange(HOURS) * HOUR_MS
METERS = {"a": sensor(1, HOURS), "b": sensor(2, HOURS), "new": sensor(3, 5)}
A, ROWS_OF_A = METERS["a"], "(SELECT time, kw FROM readings WHERE meter = 'a') ORDER BY time"


@pytest.fixture(scope="module")
def sql(cluster, node):
    with Sql(cluster, "classic") as sql:
        sql.execute("CREATE TABLE readings (meter STRING TAG, kw DOUBLE FIELD)")
        frames = (
            pd.DataFrame({"time": TIMES[: len(kw)], "meter": meter, "kw": kw})
            for meter, kw in METERS.items()
        )
        sql.store("readings", pd.concat(frames), ["meter"])
        rows = ",".join(f"({time},{kw})" for time, kw in zip(TIMES, A, strict=True))
        execute(cluster, "CREATE TIMESERIES root.classic.a.kw WITH DATATYPE=DOUBLE")
        execute(cluster, f"INSERT INTO root.classic.a(time, kw) VALUES {rows}")
        yield sql


def forecast(model, options=""):
    return (
        f"SELECT * FROM FORECAST(model_id => '{model}', targets => {ROWS_OF_A}, "
        f"output_length => 24, model_options => '{options}')"
    )


def inference(model, attributes=""):
    return f'CALL INFERENCE({model}, "SELECT kw FROM root.classic.a"{attributes})'


def fleet(model, arguments):
    return (
        "SELECT * FROM fleet_forecast(data => (SELECT time, meter, kw FROM readings) "
        f"ORDER BY (meter, time), model_id => '{model}', output_length => 24, {arguments})"
    )


def assert_same(frame, expected):
    np.testing.assert_allclose(values(frame), expected, rtol=1e-12)


@pytest.mark.parametrize("model", CLASSIC)
def test_each_model_answers_as_it_does_alone(cluster, sql, model):
    (expected,) = answer_alone(model, A, 96)
    assert_same(tree(cluster, inference(model)), expected)
    if model not in DETECTORS:
        assert_same(sql(forecast(model)), expected[:24])
    assert len(expected) == (HOURS if model in DETECTORS else 96)


def test_seasonal_naive_repeats_yesterday(cluster, sql):
    tomorrow = sql(forecast("naive_forecaster", "sp=24"))
    assert_same(tomorrow, A[-24:])
    np.testing.assert_array_equal(ticks(tomorrow["time"]), TIMES[-24:] + 24 * HOUR_MS)
    assert_same(tree(cluster, inference("naive_forecaster", ", outputLength=24, sp=24")), A[-24:])
    in_the_tree = "'MODEL_ID'='naive_forecaster', 'OUTPUT_LENGTH'='24', 'MODEL_OPTIONS'='sp=24'"
    assert_same(tree(cluster, f"SELECT forecast(kw, {in_the_tree}) FROM root.classic.a"), A[-24:])

    rows = sql(fleet("naive_forecaster", "model_options => 'sp=24', quantiles => '0.1,0.9'"))
    for meter in "ab":
        answer = rows[rows["meter"] == meter][["kw", "kw_p10", "kw_p90"]].to_numpy(float).T
        np.testing.assert_array_equal(answer[0], METERS[meter][-24:])
        expected = answer_alone("naive_forecaster", METERS[meter], 24, (0.1, 0.9), "sp=24")
        np.testing.assert_allclose(answer, expected, rtol=1e-12)
    (status,) = rows["status"][rows["meter"] == "new"]
    assert "must be at least 25" in status


def test_an_order_is_read_however_the_statement_lets_it_be_typed(cluster, sql):
    (expected,) = answer_alone("arima", A, 24, options="order=2;1;2")
    for options in ("order=2;1;2", " ORDER = (2; 1; 2) , with_intercept=TRUE"):
        assert_same(sql(forecast("arima", options)), expected)
    for pair in ("order='2,1,2'", "`order`='2,1,2'", "'order'='(2, 1, 2)'", '"order"="2;1;2"'):
        assert_same(tree(cluster, inference("arima", f", outputLength=24, {pair}")), expected)
    # IoTDB's own refusal, which the manual warns of.
    with pytest.raises(SqlError, match="Invalid options"):
        sql(forecast("arima", "order=(2,1,2)"))


def test_classify_labels_every_row(sql):
    rows = sql(f"SELECT * FROM CLASSIFY(model_id => 'stray', input => {ROWS_OF_A})")
    assert_same(rows, answer_alone("stray", A)[0])


def test_a_refusal_reaches_the_user(cluster, sql):
    with pytest.raises(SqlError, match="Option sp must be a whole number from 1 to 5000, not '1d'"):
        sql(forecast("holtwinters", "sp=1d"))
    with pytest.raises(SqlError, match=r"no option sp\. It takes order, seasonal_order"):
        tree(cluster, inference("arima", ", sp=24"))
    with pytest.raises(SqlError, match="stray is a detector"):
        sql(fleet("stray", "backtest => 1"))
