"""The model-management statements through a real IoTDB, as its own AINode tests use them."""

import contextlib
import sys

import numpy as np
import pytest

from ainode_batching._harness.local import fleet
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._sql.query import query
from iotdb.ainode.core.inference.families.registry import builtin_families
from support.golden import assert_within_bound
from support.model_folders import MODELS, plain_copy
from support.nodes import eventually, start_command
from support.sql import SENSORS, execute, remove_ainode, table, tree, values

CLASSIC = ["arima", "holtwinters", "exponential_smoothing", "naive_forecaster", "stl_forecaster"]
CLASSIC += ["gaussian_hmm", "gmm_hmm", "stray"]
WITH_WEIGHTS = {"timer_xl": "timer", "sundial": "sundial", "chronos2": "t5"}
WITHOUT_WEIGHTS = {"moirai2": "moirai", "toto": "toto", "moment": "moment"}
WITHOUT_WEIGHTS |= {"timesfm": "timesfm", "chronos_bolt": "t5"}
WITHOUT_WEIGHTS |= {"chronos3": "chronos3", "chronos3_tiny": "chronos3"}
NO_DEVICE = (
    "1508: AIDevice ID [999] is not available. "
    "You can use 'SHOW AI_DEVICES' to retrieve the available devices."
)
REFUSED = {
    "drop model sundial": "1506: Cannot delete built-in model: sundial",
    "LOAD MODEL unknown TO DEVICES 'cpu,0,1'": "1504: Model [unknown] is not registered yet. "
    "You can use 'SHOW MODELS' to retrieve the available models.",
    "LOAD MODEL sundial TO DEVICES '999'": NO_DEVICE,
    "UNLOAD MODEL sundial FROM DEVICES '999'": NO_DEVICE,
    "LOAD MODEL sundial TO DEVICES '0,0'": "1509: Device ID list contains duplicate entries.",
    "UNLOAD MODEL sundial FROM DEVICES '0,0'": "1510: Device ID list contains duplicate entries.",
}


@pytest.fixture(scope="module", params=["standalone", "plugin"])
def node(request, cluster, weights, tmp_path_factory):
    plugin = request.param == "plugin"
    python = request.getfixturevalue("stock_python") if plugin else sys.executable
    command, home = [*start_command(python), f"--{request.param}"], tmp_path_factory.mktemp("home")
    with LocalNode(home, weights, {}, cluster.config_node_port, command) as node:
        yield node
        remove_ainode(cluster)


@pytest.fixture(params=["tree", "table"])
def session(request, cluster, node):
    with contextlib.closing(getattr(cluster, f"{request.param}_session")()) as session:
        yield session


def rows(session, sql, header):
    result = query(session, sql)
    assert ",".join(result.columns) == header
    return result.values.tolist()


def models(session, model_id=""):
    return rows(session, f"SHOW MODELS {model_id}", "ModelId,ModelType,Category,State")


def loaded(session):
    return rows(session, "SHOW LOADED MODELS 'cpu'", "DeviceId,ModelId,Count(instances)")


def test_what_is_shown(session):
    assert ["cpu", "cpu"] in rows(session, "SHOW AI_DEVICES", "DeviceId,DeviceType")
    header = "NodeID,Status,InternalAddress,InternalPort"
    eventually(lambda: [row[1] for row in rows(session, "SHOW AINODES", header)] == ["Running"])
    expected = [
        [name, kind, "builtin", "inactive" if name in WITHOUT_WEIGHTS else "active"]
        for name, kind in (
            dict.fromkeys(CLASSIC, "sktime") | WITH_WEIGHTS | WITHOUT_WEIGHTS
        ).items()
    ]
    shown = [[*row[:3], row[3].partition(":")[0]] for row in models(session)]
    assert [row for row in expected if row not in shown] == []
    built_in = [name for name, family in builtin_families().items() if family.has_built_in_model]
    assert sorted(name for name, *_ in shown) == sorted(built_in)


def test_what_is_refused(session):
    for sql, message in REFUSED.items():
        with pytest.raises(Exception) as refusal:
            session.execute_non_query_statement(sql)
        assert str(refusal.value) == message


def test_a_users_model_is_created_loaded_unloaded_and_dropped(session, cluster, tmp_path):
    run = session.execute_non_query_statement
    run(f'create model user_timer using uri "file://{plain_copy(tmp_path)}"')
    assert models(session, "user_timer") == [["user_timer", "timer", "user_defined", "active"]]
    run("LOAD MODEL user_timer TO DEVICES 'cpu'")
    eventually(lambda: loaded(session) == [["cpu", "user_timer", 1]], 180)
    inferred = values(tree(cluster, fleet.inference_sql("user_timer", 0, 24)))
    forecast = values(table(cluster, fleet.forecast_sql("user_timer", 0, 24)))
    assert len(inferred) == 24
    assert_within_bound(SENSORS[0], inferred, forecast)
    run("UNLOAD MODEL user_timer FROM DEVICES 'cpu'")
    assert loaded(session) == []
    run("DROP MODEL user_timer")
    assert models(session, "user_timer") == []


@pytest.fixture(scope="module")
def tuned(weights, tmp_path_factory):
    """A perturbed Chronos-2 as its makers' library saves it, and its forecast of sensor 0."""
    import torch
    from chronos import Chronos2Pipeline

    def forecast():
        (quantiles,) = chronos.predict([torch.tensor(SENSORS[0]).float()], prediction_length=24)
        return quantiles[0, chronos.quantiles.index(0.5)].numpy()

    chronos, folder = (
        Chronos2Pipeline.from_pretrained(weights["chronos2"]),
        tmp_path_factory.mktemp("tuned"),
    )
    original = forecast()
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in chronos.model.parameters():
            parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
    chronos.save_pretrained(folder)
    assert np.abs(forecast() - original).max() > 0.01 * SENSORS[0].std()
    yield folder, forecast()
    (folder / "model.safetensors").unlink()


def test_a_fine_tuned_chronos_serves_packed_and_survives_a_restart(cluster, node, tuned):
    def assert_serves():
        eventually(lambda: "tuned" in set(tree(cluster, "SHOW LOADED MODELS")["ModelId"]), 300)
        answer = values(table(cluster, fleet.forecast_sql("tuned", 0, 24)))
        assert_within_bound(SENSORS[0], answer, expected)

    folder, expected = tuned
    execute(cluster, f"CREATE MODEL tuned USING URI 'file://{folder}'")
    execute(cluster, "LOAD MODEL tuned TO DEVICES 'cpu'")
    assert_serves()
    node.process.stop()
    node.start()
    assert_serves()
    assert node.log().count("tuned on cpu, strategy packed") == 2
    execute(cluster, "DROP MODEL tuned")
    assert tree(cluster, "SHOW MODELS tuned").empty and tree(cluster, "SHOW LOADED MODELS").empty
    assert not list((node.home / MODELS / "user_defined").iterdir())
    with pytest.raises(Exception, match=r"1504.*not registered"):
        table(cluster, fleet.forecast_sql("tuned", 0, 24))
