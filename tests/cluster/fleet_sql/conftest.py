import pytest

from support.fleet_sql import cluster_with_function, scripted_node
from support.programs import require


@pytest.fixture(scope="session")
def default_cluster(current_jars, tmp_path_factory):
    """IoTDB at its default settings, with the function and no AINode."""
    require("javac")
    with cluster_with_function(tmp_path_factory.mktemp("iotdb"), current_jars) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster(default_cluster):
    return default_cluster


@pytest.fixture(scope="module")
def joined_scripted_node(cluster, tmp_path_factory):
    with scripted_node(cluster, tmp_path_factory.mktemp("home")) as node:
        yield node


@pytest.fixture
def scripted(joined_scripted_node):
    joined_scripted_node.reset()
    return joined_scripted_node
