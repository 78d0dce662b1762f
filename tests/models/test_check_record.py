"""A passed self-check is remembered for exactly what passed it."""

import logging
import shutil
import sys

import pytest
import torch

from ainode_batching._harness.local.node import LocalNode
from iotdb.ainode.core.inference.batching.registry import strategies_to_try
from iotdb.ainode.core.inference.store.spec import ModelSpec
from iotdb.ainode.core.inference.worker import loading, selfcheck
from iotdb.ainode.core.inference.worker.messages import Load
from support.golden import WAVE, assert_within_bound
from support.nodes import ask
from support.small_models import facts_of


@pytest.fixture
def load(weights, tmp_path, monkeypatch, caplog):
    """Returns why it ran the self-check, or None if it ran no reference."""
    caplog.set_level(logging.INFO)
    folder = shutil.copytree(weights["timer_xl"], tmp_path / "model")
    facts, references = facts_of("timer_xl", folder), []
    spec = ModelSpec("m", folder, (facts,))
    command = Load(
        spec, "cpu", tuple(strategies_to_try([facts], "auto")), 1, record=tmp_path / "a" / "record"
    )

    def compute_expected(model):
        references.append(model)
        return selfcheck.compute_expected(model)

    def loaded():
        references.clear(), caplog.clear()
        loading.ModelLoader(command).load_checked()
        return caplog.messages[0].partition("self-check, as ")[2] if references else None

    monkeypatch.setattr(loading, "compute_expected", compute_expected)
    return loaded


def change_weights(folder, monkeypatch):
    content = bytearray((file := folder / "model" / "model.safetensors").read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)


def change_code(folder, monkeypatch):
    (folder / "new.py").write_text("pass")
    package = sys.modules["iotdb.ainode.core"]
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])


def change_libraries(folder, monkeypatch):
    (folder / "new-1.dist-info").mkdir()
    (folder / "new-1.dist-info" / "METADATA").write_text("Name: new\nVersion: 1\n")
    monkeypatch.syspath_prepend(folder)


def change_device(folder, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (change_weights, "model files"),
        (change_code, "code"),
        (change_libraries, "libraries"),
        (change_device, "device"),
    ],
)
def test_a_change_runs_it_once_more(change, what, load, tmp_path, monkeypatch):
    assert [load(), load()] == ["it has not passed here before", None]
    change(tmp_path, monkeypatch)
    assert [load(), load()] == [f"the {what} changed", None]


@pytest.mark.parametrize(
    "content", [b"", b"\xff\0", b"[]", b"null", b'{"code": 1}', b"[" * 10**5], ids=len
)
def test_a_damaged_record_only_costs_the_check(content, load, tmp_path):
    load()
    (tmp_path / "a" / "record").write_bytes(content)
    assert load().endswith("is damaged") and load() is None


def test_a_record_that_cannot_be_written_only_costs_the_check(load, tmp_path):
    (tmp_path / "a").touch()
    assert load() and load()


def test_a_failed_check_is_not_remembered(load, monkeypatch):
    monkeypatch.setattr(selfcheck, "error_over_bound", lambda *_: 2.0)
    assert load() and load()


def test_the_makers_library_is_never_in_the_pool_and_a_restart_does_without_it(small, tmp_path):
    node, answers = LocalNode(tmp_path, {"chronos2": small["chronos2"]}), []
    for _ in range(2):
        with node:
            answers.append(ask(node, "chronos2", WAVE, 24))
            _, pool = node.process.process_tree()
            assert not any("tokenizers" in mapping.path for mapping in pool.memory_maps())
    assert node.log().count("strategy packed") == 2
    assert node.log().count("running the self-check") == 1
    assert_within_bound(WAVE, *answers)
