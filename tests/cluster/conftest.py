import pytest

from ainode_batching._local import fleet
from ainode_batching._local.cluster import LocalCluster
from ainode_batching._local.jars import UnresolvedJars, iotdb_jars
from ainode_batching._local.processes import free_port
from support.sql import SENSORS

# The newest release that some Maven mirrors carry whole. It has AINode membership and CALL
# INFERENCE, but neither FORECAST nor the model statements.
OLDER_RELEASE = "2.0.1-beta"


@pytest.fixture(scope="session")
def jars():
    """(folder, why it is not 2.0.10). With no IoTDB at all, every test here fails."""
    try:
        return iotdb_jars(), None
    except UnresolvedJars as error:
        return iotdb_jars(OLDER_RELEASE), str(error)


@pytest.fixture(scope="session")
def current_jars(jars):
    folder, problem = jars
    if problem:
        pytest.skip(f"needs IoTDB 2.0.10, and only {OLDER_RELEASE} resolves here. {problem}")
    return folder


@pytest.fixture(scope="module")
def cluster(jars, tmp_path_factory):
    port = free_port()
    keys = {
        "query_thread_count": 48,
        "dn_metric_reporter_list": "PROMETHEUS",
        "dn_metric_prometheus_reporter_port": port,
    }
    with LocalCluster(tmp_path_factory.mktemp("iotdb"), jars[0], keys) as cluster:
        cluster.metrics_port = port
        fleet.store_in_tree(cluster, SENSORS)
        yield cluster
