"""CREATE, LOAD and DROP MODEL on real processes, and a family from another package."""

import json
import os
import shutil
import struct

import numpy as np
import psutil
import pytest

from ainode_batching._harness.local.node import LocalNode
from iotdb.ainode.core.inference.wire.client import Refused
from iotdb.ainode.core.inference.wire.structs import RegisterRequest
from support.golden import assert_within_bound, cases
from support.model_folders import (
    MODELS,
    create,
    cut,
    deeper_timer,
    drift_model,
    drop,
    install_package,
    kill,
    loaded,
    node_with_drift,
    plain_copy,
    states,
)
from support.nodes import all_gone, ask, eventually, pools_of, user_model

LOADS = "data/ainode/system/loaded_models.json"
COPIES = "data/ainode/system/loaded_model_files"
HOSTS = ["standalone", "plugin"]
ODD_FAMILIES = """
from iotdb.ainode.core.inference.api import ModelFacts
from iotdb.ainode.core.inference.batching import ModelFamily

def family(name, **fields):
    return ModelFamily(name=name, model_type="odd", pipeline="odd:Zero", **fields)

class Zero:
    takes_requests = True
    def __init__(self, model_id, device, folder): ...
    def forecast(self, requests):
        return [0 * request.series[:, : request.horizon] for request in requests]

class Faulty:
    @classmethod
    def from_config(cls, config):
        raise RuntimeError("no facts")

SEVERAL = [
    family("zero", files=()),
    family("sundial", files=()),
    family("lacking", files=(), requires=("not_installed",), install="odd[all]"),
    family("choosy", recognises=lambda config: config["absent"]),
    family("weightless", files=(), facts=ModelFacts(token_bytes=0, strategies=("single",))),
    family("faulty", files=(), facts=Faulty),
    family("local", files=(), facts=type("Unnamed", (ModelFacts,), {})()),
]
"""


def drifted(node, model):
    return ask(node, model, np.array([1.0, 3.0]), 2).tolist()


def remembered(node):
    return json.loads((node.home / LOADS).read_text())


@pytest.mark.parametrize("host", HOSTS)
def test_another_packages_families_serve_beside_broken_ones(host, tmp_path):
    node, site = node_with_drift(tmp_path, host), tmp_path / "site"
    install_package(site, "odd", ODD_FAMILIES, a="odd:SEVERAL", b="odd:Zero", c="absent:FAMILY")
    install_package(site, "exits", "raise SystemExit(3)", d="exits:FAMILY")
    with node:
        create(node, "mine", drift_model(tmp_path / "saved", 0.5))
        assert drifted(node, "mine") == [[4, 4.5]]
        assert "must be at least 2" in ask(node, "mine", np.ones(1), 2).message
        assert drifted(node, "zero") == [[0, 0]]
        assert "pip install 'odd[all]'" in ask(node, "lacking", np.ones(9), 2).message
        assert "no facts" in ask(node, "faulty", np.ones(9), 2).message
        assert "token_bytes must be" in ask(node, "weightless", np.ones(9), 2).message
        assert "Unnamed" in ask(node, "local", np.ones(9), 2).message
        shown = states(node)
    assert [shown[name] for name in ("mine", "zero", "lacking", "faulty")] == [
        *("active", "active", "inactive", "inactive")
    ]
    for culprit in "odd:Zero", "absent:FAMILY", "exits:FAMILY", "sundial of odd:SEVERAL":
        assert f"{culprit} is left out" in node.log()


@pytest.mark.parametrize("host", HOSTS)
def test_loads_outlive_the_node_until_unload_or_drop(host, tmp_path):
    with node_with_drift(tmp_path, host) as node:
        for model in "kept", "unloaded", "dropped", "used", "late", "removed":
            create(node, model, drift_model(tmp_path / model, 1))
        with node.client() as client:
            for model in "kept", "unloaded", "dropped", "late", "removed":
                client.load(model)
            client.unload("unloaded")
        drop(node, "dropped")
        create(node, "dropped", tmp_path / "dropped")
        assert drifted(node, "used") == [[5, 7]]
        kill(node)
        users = tmp_path / MODELS / "user_defined"
        cut(users / "late/config.json")
        shutil.rmtree(users / "removed")
        saved = remembered(node)
        assert saved == {
            "version": 1,
            "loaded": {"kept": ["cpu"], "late": ["cpu"], "removed": ["cpu"]},
        }
        saved["loaded"]["kept"].insert(0, "99")
        (tmp_path / LOADS).write_text(json.dumps(saved))

        node.start()
        assert eventually(lambda: loaded(node)) == {"kept"}
        for news in (
            "kept is not loaded on 99",
            "late is loaded again once",
            "removed is not loaded",
        ):
            assert f"ERROR {news}" in node.log()
        shutil.copy(tmp_path / "late/config.json", users / "late")
        eventually(lambda: loaded(node) == {"kept", "late"})
    assert remembered(node)["loaded"] == {"kept": ["99", "cpu"], "late": ["cpu"]}
    assert not (tmp_path / COPIES).exists()


def test_a_loaded_model_keeps_its_files_whatever_becomes_of_its_folder(tmp_path):
    def assert_serves_the_original():
        assert_within_bound(
            case.series, ask(node, "timer_xl", case.series, 96), case.expected[:, :96]
        )

    case = next(
        golden for golden in cases("timer_xl") if golden.horizon >= 96 and not golden.options
    )
    folder, deeper = plain_copy(tmp_path / MODELS / "builtin/timer_xl"), tmp_path / "deeper"
    with LocalNode(tmp_path, {}) as node, node.client() as client:
        node.load("timer_xl")
        cut(folder / "config.json")
        assert_serves_the_original()
        # In place, as `cp` does.
        shutil.copytree(deeper_timer(deeper), folder, dirs_exist_ok=True)
        (pool,) = pools_of(node)
        pool.kill()
        assert_serves_the_original()

        moved = folder.rename(tmp_path / "moved")
        assert_serves_the_original()
        client.load("timer_xl")
        assert states(node)["timer_xl"] == "active"

        moved.rename(folder)
        pools = pools_of(node)
        client.unload("timer_xl")
        eventually(lambda: all_gone(pools))
        create(node, "deeper", deeper)
        anew, expected = (ask(node, model, case.series, 96) for model in ("timer_xl", "deeper"))
        assert_within_bound(case.series, anew, expected)
        assert np.abs(anew - case.expected[:, :96]).max() > 0.01 * case.series.std()
        drop(node, "deeper")
        eventually(lambda: len(os.listdir(tmp_path / COPIES)) == 1)


def test_a_models_own_code_is_copied_whole_with_what_is_added_later(tmp_path):
    saved = user_model(tmp_path / "saved")
    for name in "own.py", "layers/attention.py", ".git/HEAD":
        (saved / name).parent.mkdir(exist_ok=True)
        (saved / name).touch()
    (saved / "layers/loop").symlink_to(saved)
    with node_with_drift(tmp_path, "plugin") as node:
        create(node, "mine", saved)
        assert states(node)["mine"] == "active"
        (tmp_path / MODELS / "user_defined/mine/forgotten.py").touch()
        assert drifted(node, "mine") == [[3, 3]]
        (copy,) = (tmp_path / COPIES).glob("*/mine")
        assert {str(path.relative_to(copy)) for path in copy.rglob("*")} == {
            *("config.json", "model.safetensors", "__init__.py", "own.py", "forgotten.py"),
            *("layers", "layers/attention.py"),
        }


def huge_model(folder, size=8 * 1024**3):
    """Sparse, so it takes no room, but long to copy."""
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (plain_copy(folder) / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + size)
    return folder


@pytest.mark.parametrize("host", HOSTS)
def test_a_create_that_is_killed_or_fails_leaves_no_half_model(host, tmp_path):
    def stored():
        return list((tmp_path / MODELS).rglob("model.safetensors"))

    huge = huge_model(tmp_path / "huge")
    with node_with_drift(tmp_path, host) as node:
        with node.client() as client:
            client.send("registerModel", RegisterRequest("mine", f"file://{huge}"))
            eventually(stored)
            kill(node)
        # Stock AINode takes any folder here for a model.
        assert not os.listdir(tmp_path / MODELS / "user_defined")
        node.start()
        assert "mine" not in states(node) and not stored()

        psutil.Process(node.process.popen.pid).rlimit(psutil.RLIMIT_FSIZE, (1024**2, 1024**2))
        with pytest.raises(Refused, match=r"1505.*File too large"):
            create(node, "mine", huge)
        assert "mine" not in states(node) and not stored()
        create(node, "mine", drift_model(tmp_path / "saved", 1))
        assert states(node)["mine"] == "active"
