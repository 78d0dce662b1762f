"""A node that starts before its cluster, which counts time more finely than in milliseconds."""

import pandas as pd
import pytest

from ainode_batching._harness.local.cluster import LocalCluster
from ainode_batching._harness.local.node import LocalNode
from support.nodes import STAND_IN, eventually, start_command
from support.sql import node_states, tree
from support.web import get

SAVED = "data/ainode/system/system.properties"
STORED = "SELECT max_time(value) FROM root.__system.metric.defaultCluster.`AINODE`.*.**"


@pytest.fixture(scope="module", params=["us", "ns"])
def joined(request, current_jars, tmp_path_factory):
    """(cluster, node, unit). The node is a plugin with an id from some other cluster."""
    unit, home = request.param, tmp_path_factory.mktemp("home")
    if unit == "us":
        command, env = start_command(), STAND_IN
    else:
        command, env = start_command(request.getfixturevalue("stock_python")), {}
    precision = {"timestamp_precision": unit}
    cluster = LocalCluster(tmp_path_factory.mktemp("iotdb"), current_jars, precision)
    keys = {
        "ain_metric_reporter_list": "prometheus, iotdb",
        "ain_metric_iotdb_reporter_port": cluster.sql_port,
        "ain_metric_iotdb_reporter_push_period": 1,
    }
    node = LocalNode(home, {}, keys, cluster.config_node_port, command, env)
    (home / SAVED).parent.mkdir(parents=True)
    (home / SAVED).write_text("ainode_id=77\n")
    node.launch()
    try:
        node.process.wait_until(lambda: "Waiting for the ConfigNode" in node.log())
        with cluster:
            yield cluster, node, unit
    finally:
        node.process.stop()


def test_the_plugin_waits_and_replaces_its_stale_id(joined):
    cluster, node, _ = joined
    assert eventually(lambda: node_states(cluster).get("AINode") == "Running")
    (node_id,) = tree(cluster, "SHOW CLUSTER").query("NodeType == 'AINode'")["NodeID"]
    assert "Starting as the plugin host" in node.log() and node_id != 77
    assert f"ainode_id={node_id}\n" in (node.home / SAVED).read_text()
    assert node.metric("settings_info", nodeId=str(node_id)) == 1
    assert get(node.metrics_port, "/ready")[0] == 200


def test_metrics_are_stored_at_the_clusters_precision(joined):
    cluster, _, unit = joined
    for ticks in eventually(lambda: tree(cluster, STORED).dropna().to_numpy().ravel().tolist()):
        assert abs(pd.Timestamp(ticks, unit=unit, tz="UTC") - pd.Timestamp.now("UTC")).days == 0
