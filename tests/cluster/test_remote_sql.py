"""Remote devices in both of IoTDB's dialects, with the statements of the manual's page."""

import contextlib

from ainode_batching._harness.local import fleet
from ainode_batching._harness.local.cluster import LocalCluster
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._sql.query import query
from support.golden import assert_within_bound
from support.machines import id_of, machines
from support.manual import PAGES, statements
from support.nodes import ask, eventually
from support.sql import SENSORS, table, values


def test_both_dialects_place_a_model_on_a_worker(current_jars, weights, tmp_path):
    show, load, show_loaded, unload = statements(PAGES["scaling-out.md"])
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(machines(tmp_path / "home", "a"))
        cluster = stack.enter_context(LocalCluster(tmp_path / "iotdb", current_jars))
        fleet.store_in_table(cluster, SENSORS[:1])
        models, port = {"timer_xl": weights["timer_xl"]}, cluster.config_node_port
        node = LocalNode(lab.home, models, lab.properties, port, env=lab.ray.client_env)
        stack.enter_context(node)
        lab.ray.start_head()
        lab.add_worker("a")
        assert id_of(node, "a") == "1000"
        for open_session in cluster.tree_session, cluster.table_session:
            session = stack.enter_context(contextlib.closing(open_session()))

            def loaded(session=session):
                return set(query(session, show_loaded)["DeviceId"])

            assert query(session, show).to_numpy().tolist() == [
                *(["1000", "cpu on a"], ["cpu", "cpu"])
            ]
            session.execute_non_query_statement(load)
            eventually(lambda: loaded() == {"cpu", "1000"}, 180)
            session.execute_non_query_statement(unload)
            eventually(lambda: loaded() == {"1000"})
            answer = values(table(cluster, fleet.forecast_sql("timer_xl", 0, 24)))
            assert_within_bound(SENSORS[0], answer, ask(node, "timer_xl", SENSORS[0], 24))
        assert node.metric("batch_size_sum", device="1000") == node.metric("batch_size_sum") == 4
