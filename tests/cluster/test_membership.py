"""Joining a real cluster, and rejoining it."""

import pytest

from ainode_batching._errors import CommandError
from ainode_batching._harness.local import fleet
from ainode_batching._harness.local.node import LocalNode
from support.nodes import eventually, stand_in_node
from support.sql import node_states, tree, values

SAVED = "data/ainode/system/system.properties"


@pytest.fixture(scope="module")
def member(cluster, tmp_path_factory):
    """A node that has joined, and is stopped between tests."""
    with LocalNode(tmp_path_factory.mktemp("home"), {}, None, cluster.config_node_port) as node:
        assert eventually(lambda: node_states(cluster).get("AINode") == "Running")
    return node


def test_a_restarted_node_rejoins_under_its_id(cluster, member):
    saved = (member.home / SAVED).read_text()
    eventually(lambda: node_states(cluster)["AINode"] == "Unknown")
    with member:
        assert eventually(lambda: node_states(cluster)["AINode"] == "Running")
    assert (
        f"Rejoined the cluster as node {saved.split()[0].removeprefix('ainode_id=')}"
        in member.log()
    )


def test_a_node_that_lost_its_id_gets_it_back(member):
    saved = (member.home / SAVED).read_text()
    (member.home / SAVED).unlink()
    with member:
        assert (member.home / SAVED).read_text() == saved


def test_the_wrong_cluster_name_is_refused_with_the_config_nodes_reason(cluster, tmp_path):
    with pytest.raises(CommandError, match=r"(?s)The ConfigNode refused this node.*other"):
        LocalNode(tmp_path, {}, {"cluster_name": "other"}, cluster.config_node_port).start()


def test_call_inference_gives_chronos_answer_and_passes_on_an_error(
    cluster, member, weights, assert_as_chronos_alone, tmp_path
):
    model = "own_copy"
    node = stand_in_node(tmp_path, {"ain_rpc_port": member.port})
    (tmp_path / "data/ainode/models/user_defined" / model).symlink_to(weights["chronos2"])
    sql = fleet.inference_sql(model, 5, 96)
    with node:
        answer = values(tree(cluster, sql))
        assert f"{model} on cpu, strategy packed" in node.log()
        with pytest.raises(Exception, match="values must lie within"):
            tree(cluster, sql.replace("SELECT reading", "SELECT reading * 1e300"))
    assert_as_chronos_alone(5, answer, 96)
