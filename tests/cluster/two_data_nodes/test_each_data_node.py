"""Series that lie on two DataNodes, and statements sent through each of them."""

import contextlib

import pandas as pd
import pytest

from ainode_batching._harness.local import fleet
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching._sql.query import query
from ainode_batching.client import fleet_forecast
from support.golden import assert_within_bound
from support.nodes import ask
from support.sql import SENSORS, values

MODEL, HORIZON, STORED = "timer_xl", 24, SENSORS[:12]
DATA = "SELECT time, id, reading FROM sensors"

through_each = pytest.mark.parametrize("data_node", [0, 1])


@pytest.fixture(scope="module", autouse=True)
def stored_series(pair):
    fleet.store_in_table(pair, STORED)
    fleet.store_in_tree(pair, STORED)


@pytest.fixture(scope="module")
def alone(node):
    return [ask(node, MODEL, series, HORIZON) for series in STORED]


@pytest.fixture
def session(pair, data_node):
    with contextlib.closing(pair.table_session(fleet.DATABASE, data_node)) as session:
        yield session


def test_each_data_node_holds_a_part_of_the_series(pair):
    """A region takes a time slot with its first row, and has one replica."""
    for opened, database in [
        (pair.table_session, fleet.DATABASE),
        (pair.tree_session, f"root.{fleet.DATABASE}_tree"),
    ]:
        with contextlib.closing(opened()) as session:
            regions = query(session, "SHOW DATA REGIONS")
        used = regions[(regions["Database"] == database) & (regions["TimeSlotNum"] > 0)]
        assert set(used["RpcPort"]) == set(pair.sql_ports) and used["RegionId"].is_unique


@through_each
def test_the_fleet_statement_gives_what_the_python_call_gives(session, node, alone):
    rows = query(
        session,
        f"SELECT * FROM fleet_forecast(data => ({DATA}) ORDER BY (id, time), "
        f"model_id => '{MODEL}', output_length => {HORIZON}) ORDER BY id, time",
    )
    arguments = {"model_id": MODEL, "keys": "id", "output_length": HORIZON, "progress": False}
    expected = fleet_forecast(query(session, DATA), f"{LOOPBACK}:{node.port}", **arguments)
    expected = expected.sort_values(["id", "time"], ignore_index=True)
    assert list(rows) == list(expected) and set(rows["status"]) == {"ok"}
    assert rows["id"].tolist() == expected["id"].tolist()
    assert (pd.to_datetime(rows["time"], utc=True) == expected["time"]).all()
    for number, series in enumerate(STORED):
        in_series = rows["id"] == f"s{number}"
        answer = rows["reading"][in_series].to_numpy(float)
        assert_within_bound(series, answer, expected["reading"][in_series].to_numpy(float))
        assert_within_bound(series, answer, alone[number])


@through_each
def test_forecast(session, alone):
    rows = query(
        session,
        f"SELECT * FROM FORECAST(model_id => '{MODEL}', targets => ({DATA}) PARTITION BY id "
        f"ORDER BY time, output_length => {HORIZON}) ORDER BY time",
    )
    for number, series in enumerate(STORED):
        answer = rows["reading"][rows["id"] == f"s{number}"].to_numpy(float)
        assert_within_bound(series, answer, alone[number])


@through_each
def test_call_inference(pair, data_node, alone):
    with contextlib.closing(pair.tree_session(data_node)) as session:
        for number, series in enumerate(STORED):
            answer = values(query(session, fleet.inference_sql(MODEL, number, HORIZON)))
            assert_within_bound(series, answer, alone[number])
