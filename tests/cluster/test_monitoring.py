"""A real Prometheus scrapes the node beside a real DataNode, and IoTDB stores the series."""

import json
import math
import re
import subprocess
import urllib.parse
import urllib.request

import pandas as pd
import pytest

from ainode_batching._client.call import call_function
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._harness.local.processes import Process, free_port
from ainode_batching.client import fleet_forecast
from iotdb.ainode.core.inference.telemetry.definitions import DEFINITIONS
from iotdb.ainode.core.inference.telemetry.metrics import PREFIX
from support.golden import WAVE
from support.manual import PAGES, statements
from support.nodes import ROOT, TESTS, ask, eventually
from support.programs import require
from support.sql import remove_ainode, tree

MONITORING = ROOT / "conf" / "monitoring"
DASHBOARD = json.loads((MONITORING / "grafana-dashboard.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]


@pytest.fixture(scope="module")
def node(cluster, weights, tmp_path_factory):
    keys = {
        "ain_metric_reporter_list": "prometheus, iotdb",
        "ain_metric_iotdb_reporter_port": cluster.sql_port,
        "ain_metric_iotdb_reporter_push_period": 1,
    }
    with LocalNode(
        tmp_path_factory.mktemp("home"),
        {"timer_xl": weights["timer_xl"]},
        keys,
        cluster.config_node_port,
    ) as node:
        for horizon in (24, 24, 24, 0):
            ask(node, "timer_xl", WAVE, horizon)
        yield node
        remove_ainode(cluster)


@pytest.fixture(scope="module")
def prometheus(cluster, node, tmp_path_factory):
    require("prometheus")
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    config = (MONITORING / "prometheus.yml").read_text()
    config = config.replace("10811", str(node.metrics_port)).replace("15s", "1s")
    config = config.replace("alerts.yml", str(MONITORING / "alerts.yml"))
    data_node = {"job_name": "datanode", "scrape_interval": "2s"}
    data_node["static_configs"] = [{"targets": [f"127.0.0.1:{cluster.metrics_port}"]}]
    config += f"  - {json.dumps(data_node)}\n"
    config += "global: {evaluation_interval: 1s}\n"
    (folder / "prometheus.yml").write_text(config)
    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    server = Process("Prometheus", ["prometheus", *flags], folder / "prometheus.log")

    def query(expression):
        with urllib.request.urlopen(
            f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
        ) as page:
            matches = json.load(page)["data"]["result"]
        return [series["metric"] for series in matches if not math.isnan(float(series["value"][1]))]

    try:
        server.wait_until(lambda: len(query("up == 1")) == 2)
        yield query
    finally:
        server.stop()


def tell_run_exit(node, name, status, interval_s):
    row = pd.DataFrame({"time": [0]})
    arguments = {"name": name, "exit_status": status, "interval_seconds": interval_s}
    call_function("fleet_run_exit", row, f"127.0.0.1:{node.port}", None, arguments)


def test_the_node_is_labelled_like_its_clusters_other_nodes(prometheus):
    nodes = eventually(
        lambda: prometheus('count by (cluster, nodeType) ({nodeType=~"AINODE|DATANODE"})')
    )
    assert sorted(nodes, key=str) == [
        {"cluster": "defaultCluster", "nodeType": kind} for kind in ("AINODE", "DATANODE")
    ]


def test_every_dashboard_query_returns_data(prometheus, node):
    variables = {"$__rate_interval": "1m"}

    def filled(expression):
        return re.sub(r"\$\w+", lambda name: variables[name[0]], expression)

    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        variables[f"${variable['name']}"] = prometheus(filled(selector))[0][label]
    expressions = [filled(target["expr"]) for panel in PANELS for target in panel["targets"]]
    assert all(PREFIX + name in " ".join(expressions) for name in DEFINITIONS)

    one = pd.DataFrame({"time": range(len(WAVE)), "v": WAVE})
    in_a_run = {"model_id": "timer_xl", "run_slice": "nightly/1"}

    tell_run_exit(node, "hourly", status=0, interval_s=3600)

    def all_have_data():
        ask(node, "timer_xl", WAVE, 24)
        call_function("fleet_forecast", one, f"127.0.0.1:{node.port}", None, in_a_run)
        return all(map(prometheus, expressions))

    assert eventually(all_have_data)
    for panel in PANELS:
        if panel["type"] == "timeseries":
            lines = [prometheus(filled(target["expr"])) for target in panel["targets"]]
            assert sum(map(len, lines)) <= 4, panel["title"]


def test_a_failed_run_raises_its_alert_until_one_succeeds(prometheus, node):
    def alerting_runs():
        return [alert["run"] for alert in prometheus('ALERTS{alertname=~"AINodeRun.*"}')]

    tell_run_exit(node, "it's nightly", status=3, interval_s=86_400)
    assert eventually(alerting_runs) == ["it's nightly"]
    tell_run_exit(node, "it's nightly", status=0, interval_s=0)
    assert eventually(lambda: not alerting_runs())
    assert node.metric("run_interval_seconds", run="it's nightly") == 86_400


def test_the_node_reads_a_query_thread_count_that_is_set(node):
    assert eventually(lambda: node.metric("data_node_query_threads", data_node="1")) == 48


def test_promtool_accepts_the_metrics_the_job_and_the_rules(node):
    require("promtool")
    with urllib.request.urlopen(f"http://127.0.0.1:{node.metrics_port}/metrics") as page:
        # promtool's style check wants snake_case, but these two names are IoTDB's.
        text = page.read().replace(b"nodeType=", b"node_type=").replace(b"nodeId=", b"node_id=")
    subprocess.run(["promtool", "check", "metrics"], input=text, check=True)
    subprocess.run(["promtool", "check", "config", MONITORING / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", TESTS / "data" / "alerts_test.yml"], check=True)


def test_the_series_can_be_read_back_with_sql(cluster, node):
    def last(path):
        rows = tree(
            cluster, f"SELECT LAST {path} FROM root.__system.metric.defaultCluster.`AINODE`.*"
        )
        return rows["Value"].astype(float).tolist()

    answered = node.metric("requests_total", outcome="ok")
    requests = f"{PREFIX}requests_total.`model=timer_xl`"
    assert eventually(lambda: last(f"{requests}.`outcome=ok`.value") == [answered])
    assert last(f"{requests}.`outcome=invalid`.value") == [1]
    sizes = f"{PREFIX}batch_size.`model=timer_xl`.`device=cpu`"
    assert eventually(lambda: last(f"{sizes}.count") == [node.metric("batch_size_count")])
    assert last(f"{sizes}.p99") == [1]


def test_the_manuals_sql_example(cluster, node):
    (sql,) = statements(PAGES["monitoring.md"])
    assert eventually(lambda: tree(cluster, sql)["Value"].astype(float).tolist()) == [1]


def test_a_fleets_series_are_counted_by_their_status(node):
    """Last in this file, since the tests above expect batches of one."""
    wave = pd.DataFrame({"time": pd.date_range("2026", periods=len(WAVE), freq="h"), "kw": WAVE})
    # Two fail in the node, for lack of rows, and one in the engine, for its values.
    meters = [wave, wave, wave[:1], wave[:50], wave.assign(kw=WAVE * 1e300)]
    data = pd.concat(frame.assign(meter=number) for number, frame in enumerate(meters))
    arguments = {"model_id": "timer_xl", "keys": "meter", "output_length": 1, "progress": False}
    before = node.metric("fleet_series_total", outcome="ok")
    result = fleet_forecast(data, f"127.0.0.1:{node.port}", **arguments)
    assert (result["status"] == "ok").tolist() == [True, True, False, False, False]
    counts = [node.metric("fleet_series_total", outcome=outcome) for outcome in ("ok", "failed")]
    assert counts == [before + 2, 3]
