"""The manual's Python examples and its quickstart's settings run against a real node."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from chronos import Chronos2Pipeline

from ainode_batching import client
from ainode_batching._harness.local.fleet import sensor
from ainode_batching._harness.local.node import LocalNode
from iotdb.ainode.core.inference.wire.structs import RegisterRequest
from support.golden import assert_within_bound
from support.manual import PAGES, python_examples
from support.nodes import ROOT, ask
from support.small_models import small_chronos2

# test_manual_example.py and test_user_models.py serve requests with the classes of extending.md.
TESTED_APART = ("extending.md", "managing-models.md", "architecture.md")
CALLING_PAGES = [
    name for name, page in PAGES.items() if name not in TESTED_APART and python_examples(page)
]
HISTORY_HOURS = 10 * 24
HOURS = pd.date_range("2026-01-05", periods=HISTORY_HOURS + 24, freq="h", tz="Europe/Berlin")


@pytest.fixture(scope="module")
def small_model(weights, tmp_path_factory):
    return small_chronos2(weights["chronos2"], tmp_path_factory.mktemp("chronos2"))


@pytest.fixture(scope="module")
def node(small_model, tmp_path_factory):
    with LocalNode(tmp_path_factory.mktemp("home"), {"chronos2": small_model}) as node:
        yield node


@pytest.fixture
def readings():
    meters = [
        pd.DataFrame(
            {
                "time": HOURS[:HISTORY_HOURS],
                "site": "north",
                "meter": f"m{number}",
                "kw": sensor(number, HISTORY_HOURS),
            }
        )
        for number in range(2)
    ]
    return pd.concat(meters, ignore_index=True)


@pytest.mark.parametrize("page", CALLING_PAGES)
def test_the_calls_of_a_page_succeed_for_every_meter(page, node, readings, monkeypatch, tmp_path):
    results = []

    def call_our_node(function, *arguments, **keywords):
        keywords["address"] = f"127.0.0.1:{node.port}"
        results.append(function(*arguments, **keywords))
        return results[-1]

    for name in "fleet_forecast", "fleet_evaluate", "fleet_detect":
        monkeypatch.setattr(client, name, partial(call_our_node, getattr(client, name)))
    monkeypatch.chdir(tmp_path)
    weather = pd.DataFrame({"time": HOURS, "site": "north", "temperature": sensor(9, len(HOURS))})

    exec("\n".join(python_examples(PAGES[page])), {"frame": readings, "weather": weather})

    assert results
    for result in results:
        assert set(result["status"]) == {"ok"}
        assert set(result["meter"]) == {"m0", "m1"}


@pytest.mark.filterwarnings("ignore")
def test_the_node_serves_a_copy_that_the_recipe_fine_tuned(
    node, small_model, readings, monkeypatch, tmp_path
):
    (recipe,) = python_examples(PAGES["managing-models.md"])
    for written, for_this_test in {
        "amazon/chronos-2": str(small_model),
        "/data": str(tmp_path),
        "num_steps=1000": "num_steps=3",
        "learning_rate=1e-5": "learning_rate=1e-2",
    }.items():
        assert recipe.count(written) == 1
        recipe = recipe.replace(written, for_this_test)
    monkeypatch.chdir(tmp_path)
    readings.to_csv("readings.csv", index=False)

    exec(recipe, {})

    folder = tmp_path / "my-chronos-2"
    with node.client() as connection:
        connection.call("registerModel", RegisterRequest("tuned", f"file://{folder}"))
    series = sensor(0, HISTORY_HOURS).reshape(1, -1)
    library = Chronos2Pipeline.from_pretrained(folder)
    (expected,) = library.predict_quantiles([torch.tensor(series).float()], 24)[1]
    answer = ask(node, "tuned", series, 24)
    assert_within_bound(series, answer, expected.numpy())
    assert np.abs(answer - ask(node, "chronos2", series, 24)).max() > 0.01 * series.std()


def test_the_quickstarts_profile_shows_in_the_metrics(node, tmp_path):
    page = PAGES["quickstart.md"].read_text()
    keys = dict(re.findall(r"echo '(\w+)=(\w+)'", page))
    assert node.metric("deadline_seconds") == 0.5 and "0.5 s" in page
    with LocalNode(tmp_path, {}, keys) as restarted:
        assert restarted.metric("deadline_seconds") == 0.2 and "shows 0.2" in page


def test_the_family_of_the_architecture_page_is_served_and_verified(tmp_path):
    source = tmp_path / "source"
    for package in "iotdb", "ainode_batching":
        shutil.copytree(ROOT / package, source / package)
    family = source / "iotdb/ainode/core/inference/families/last_values"
    family.mkdir()
    code, trial = python_examples(PAGES["architecture.md"])
    (family / "__init__.py").write_text(code)

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(source)}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=source, env=env, capture_output=True, text=True)

    assert python("-c", trial).stdout == "[[2. 3. 2.]]\n"
    verify = "-m", "ainode_batching", "verify", "last_values"
    assert python(*verify).returncode == 0

    (family / "__init__.py").write_text(code.replace("last.shape[1]])", "last.shape[1]].T)"))
    transposed = python(*verify)
    assert transposed.returncode == 1 and "has the shape" in transposed.stdout
