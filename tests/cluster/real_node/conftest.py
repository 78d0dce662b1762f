"""These files share one node, since a model's pool takes seconds to start."""

import pytest

from ainode_batching._harness.local.node import LocalNode
from support.fleet_sql import removed_afterwards


@pytest.fixture(scope="package")
def cluster(default_cluster):
    return default_cluster


@pytest.fixture(scope="package")
def node(cluster, weights, tmp_path_factory):
    """A standalone node at its default settings, with Chronos-2 loaded."""
    with (
        LocalNode(tmp_path_factory.mktemp("home"), weights, {}, cluster.config_node_port) as node,
        removed_afterwards(cluster),
    ):
        node.load("chronos2")
        yield node
