import pytest

from support.fleet_sql import scripted_node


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
