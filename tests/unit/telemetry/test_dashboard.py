"""What an operator needs of the dashboard. tests/cluster runs its queries."""

import json
import re

import pytest

from support.manual import PAGES
from support.nodes import ROOT

DASHBOARD = json.loads((ROOT / "conf" / "monitoring" / "grafana-dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}


def test_every_panel_has_a_description():
    assert [title for title, panel in PANELS.items() if not panel.get("description")] == []


@pytest.mark.parametrize(
    ("title", "measure", "limit"),
    [
        ("Latency of single calls", "single_request_seconds", "deadline_seconds"),
        ("Single calls in a batch", "single_batch_size", "max_batch_size"),
        ("Fleet series in a batch", "fleet_batch_size", "max_batch_size"),
        ("Queue depth", "queue_depth", "max_queue_size"),
        ("Memory", "memory_bytes", "memory_budget_bytes"),
        ("Open calls", "open_calls", "data_node_query_threads"),
    ],
)
def test_a_measure_is_drawn_beside_its_limit(title, measure, limit):
    queries = " ".join(target["expr"] for target in PANELS[title]["targets"])
    assert f"inference_{measure}" in queries and f"inference_{limit}" in queries


def test_the_tuning_procedure_names_panels_that_exist():
    named = set(re.findall(r"(?<!\*)\*([A-Z][^*]+)\*(?!\*)", PAGES["tuning.md"].read_text()))
    assert named and named <= PANELS.keys()
