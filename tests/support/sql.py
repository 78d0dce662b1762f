import contextlib

from ainode_batching._harness.local import fleet
from ainode_batching._sql.query import query

SENSORS = [fleet.sensor(number, 100 + 5 * number) for number in range(32)]


def tree(cluster, sql):
    with contextlib.closing(cluster.tree_session()) as session:
        return query(session, sql)


def table(cluster, sql):
    with contextlib.closing(cluster.table_session()) as session:
        return query(session, sql)


def execute(cluster, sql):
    with contextlib.closing(cluster.tree_session()) as session:
        session.execute_non_query_statement(sql)


def node_states(cluster):
    """Return the status of each type of node in the cluster."""
    nodes = tree(cluster, "SHOW CLUSTER")
    return dict(zip(nodes["NodeType"], nodes["Status"], strict=True))


def remove_ainode(cluster):
    """Frees the cluster's one place for an AINode."""
    if "AINode" in node_states(cluster):
        execute(cluster, "REMOVE AINODE")
        cluster.config_node.wait_until(lambda: "AINode" not in node_states(cluster))


def values(frame):
    return frame.iloc[:, -1].to_numpy(float)
