import functools

import pytest

from ainode_batching._harness.local import fleet
from ainode_batching._harness.local.cluster import LocalCluster
from ainode_batching._harness.local.jars import MissingProgram, iotdb_jars
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._harness.local.processes import free_port
from support.fleet_sql import cluster_with_function
from support.golden import assert_within_bound
from support.programs import require
from support.sql import SENSORS, remove_ainode, tree


@pytest.fixture(scope="session")
def current_jars():
    """Of the release that Maven fetches, or IOTDB_LIB's. If Maven fails, so does every test."""
    try:
        return iotdb_jars()
    except MissingProgram as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def shared_cluster(current_jars, tmp_path_factory):
    port = free_port()
    keys = {
        "query_thread_count": 48,
        "dn_metric_reporter_list": "PROMETHEUS",
        "dn_metric_prometheus_reporter_port": port,
    }
    with LocalCluster(tmp_path_factory.mktemp("iotdb"), current_jars, keys) as cluster:
        cluster.metrics_port = port
        fleet.store_in_tree(cluster, SENSORS)
        fleet.store_in_table(cluster, SENSORS)
        yield cluster


@pytest.fixture(scope="session")
def default_cluster(current_jars, tmp_path_factory):
    """IoTDB at its default settings, `query_thread_count` too. It has the function and no data.

    It takes one AINode at a time: enter `removed_afterwards` inside the node's own block.
    """
    require("javac")
    with cluster_with_function(tmp_path_factory.mktemp("iotdb"), current_jars) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster(shared_cluster, tmp_path_factory):
    """The session's one IoTDB. It holds SENSORS, in the tree model and the table model.

    It takes one AINode at a time, and each file finds that place free: start a LocalNode with
    `cluster.config_node_port`, and call `remove_ainode(cluster)` while it runs if a second one is
    to follow. Write to databases of your own.
    """
    yield shared_cluster
    for port in tree(shared_cluster, "SHOW CLUSTER").query("NodeType == 'AINode'")["InternalPort"]:
        # The ConfigNode calls the node that it removes, and retries for 17 s if none answers.
        with LocalNode(tmp_path_factory.mktemp("leaving"), {}, {"ain_rpc_port": port}):
            remove_ainode(shared_cluster)


@pytest.fixture(scope="session")
def assert_as_chronos_alone(weights):
    """Compares a forecast with that of the makers' pipeline. A number names one of SENSORS."""
    import torch
    from chronos import Chronos2Pipeline

    chronos = Chronos2Pipeline.from_pretrained(weights["chronos2"])

    @functools.cache
    def alone(values, horizon):
        (quantiles,) = chronos.predict([torch.tensor(values).float()], prediction_length=horizon)
        return quantiles[0, chronos.quantiles.index(0.5)].numpy()

    def check(sensor, answer, horizon=24):
        series = SENSORS[sensor] if isinstance(sensor, int) else sensor
        assert_within_bound(series, answer, alone(tuple(series), horizon))

    return check
