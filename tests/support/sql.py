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


def values(frame):
    return frame.iloc[:, -1].to_numpy(float)
