"""What IoTDB's AINodeSharedClusterIT asks of inference, on the standalone node without a GPU."""

import re

import pytest

from iotdb.utils.exception import StatementExecutionException as SqlError
from support.classic import CLASSIC, DETECTORS
from support.fleet_sql import Sql
from support.nodes import eventually
from support.sql import execute, tree

NEURAL = ["timer_xl", "sundial", "chronos2"]
TYPES = {"s0": "FLOAT", "s1": "DOUBLE", "s2": "INT32", "s3": "INT64"}
ROWS = 5760

pytestmark = pytest.mark.usefixtures("node", "sql")
every_model = pytest.mark.parametrize("model", CLASSIC + NEURAL)


@pytest.fixture(scope="module")
def sql(cluster):
    """Each column equals the time, in both dialects."""
    rows = ",".join(f"({n},{n},{n},{n},{n})" for n in range(ROWS))
    for name, kind in TYPES.items():
        execute(cluster, f"CREATE TIMESERIES root.AI.{name} WITH DATATYPE={kind}, ENCODING=RLE")
    execute(cluster, f"INSERT INTO root.AI(time,{','.join(TYPES)}) VALUES {rows}")
    with Sql(cluster, "ramps") as sql:
        sql.execute(f"CREATE TABLE AI ({', '.join(f'{n} {k} FIELD' for n, k in TYPES.items())})")
        sql.execute(f"INSERT INTO AI(time,{','.join(TYPES)}) VALUES {rows}")
        yield sql


def inference(model, columns, rows, length=None):
    more = f", generateTime=true, outputLength={length}" if length else ""
    return f'CALL INFERENCE({model}, "SELECT {columns} FROM root.AI LIMIT {rows}"{more})'


def forecast(model, column="s0", rows=2880, start=ROWS, length=96, interval=1, timecol="time"):
    targets = f"SELECT time, {column} FROM ramps.AI WHERE time<{ROWS} ORDER BY time DESC"
    return (
        f"SELECT * FROM FORECAST(model_id=>'{model}', targets=>({targets} LIMIT {rows}) "
        f"ORDER BY time, output_start_time=>{start}, output_length=>{length}, "
        f"output_interval=>{interval}, timecol=>'{timecol}')"
    )


def refused(message):
    return pytest.raises(SqlError, match=f"^{re.escape(message)}$")


@every_model
def test_call_inference(cluster, model):
    for column in TYPES:
        timed = tree(cluster, inference(model, column, 256, 48))
        assert list(timed) == ["Time", "output"] and len(timed) == 48
        plain = tree(cluster, inference(model, column, 256))
        assert list(plain) == ["output"] and len(plain) > 0
        assert timed["output"].dtype.kind == plain["output"].dtype.kind == "f"
    with refused(
        "701: Call inference function should not contain more than one input column, "
        "found [2] input columns."
    ):
        tree(cluster, inference(model, "s0,s1", 128, 10))


@every_model
def test_forecast(sql, model):
    for column in TYPES:
        if model in DETECTORS:
            # IoTDB's test expects 96 rows, which would be labels of the past at future times.
            with pytest.raises(SqlError, match=f"{model} is a detector"):
                sql(forecast(model, column))
        else:
            assert len(sql(forecast(model, column))) == 96


@every_model
def test_forecast_with_a_bad_argument(sql, model):
    for argument, message in [
        (
            {"start": 5759},
            "701: The OUTPUT_START_TIME should be greater than the maximum timestamp of target "
            "time series. Expected greater than [5759] but found [5759].",
        ),
        ({"length": 0}, "701: OUTPUT_LENGTH should be greater than 0"),
        (
            {"length": 2881},
            "1599: Error occurred while executing forecast:[Attribute output_length expect value "
            "between 1 and 2880, got 2881 instead.]",
        ),
        ({"interval": -1}, "701: OUTPUT_INTERVAL should be greater than 0"),
        ({"timecol": "s0"}, "701: The type of the column [s0] is not as expected."),
    ]:
        with refused(message):
            sql(forecast(model, **argument))


@pytest.mark.parametrize("model", NEURAL)
def test_a_loaded_model_answers_both_statements(cluster, sql, model):
    def is_listed():
        shown = tree(cluster, "SHOW LOADED MODELS 'cpu'")[
            ["DeviceId", "ModelId", "Count(instances)"]
        ]
        return ["cpu", model, 1] in shown.values.tolist()

    if is_listed():
        execute(cluster, f"UNLOAD MODEL {model} FROM DEVICES 'cpu'")
    execute(cluster, f"LOAD MODEL {model} TO DEVICES 'cpu'")
    eventually(is_listed)
    timed = tree(cluster, inference(model, "s0", 96, 1))
    assert list(timed) == ["Time", "output"] and len(timed) == 1
    assert len(sql(forecast(model, rows=96, length=1))) == 1
    execute(cluster, f"UNLOAD MODEL {model} FROM DEVICES 'cpu'")
    assert not is_listed()
