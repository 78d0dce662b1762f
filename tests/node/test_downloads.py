"""Built-in models, from a hub that misbehaves."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from ainode_batching.client import fleet_forecast
from iotdb.ainode.core.inference.families.registry import families
from iotdb.ainode.core.inference.wire.client import Refused
from support.disks import small_disk
from support.golden import GOLDEN, WAVE
from support.hub import Hub
from support.model_folders import (
    LFS_POINTER,
    MODELS,
    cut,
    deeper_timer,
    kill,
    loaded,
    node_with_drift,
    plain_copy,
    states,
)
from support.nodes import ask, eventually

FILES = ("config.json", "model.safetensors")


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "cache") as hub:
        yield hub


def refusal(node, model):
    return ask(node, model, WAVE, 24).message


def assert_becomes_the_published(node, model):
    eventually(lambda: states(node)[model] == "active")
    for name, read in zip(FILES, (json.loads, bytes), strict=True):
        stored = node.home / MODELS / "builtin" / model / name
        assert read(stored.read_bytes()) == read((GOLDEN / model / name).read_bytes())


@pytest.mark.parametrize("host", ["standalone", "plugin"])
def test_damaged_files_are_named_and_fetched_again(host, hub, tmp_path):
    built_in = tmp_path / MODELS / "builtin"
    cut(plain_copy(built_in / "timer_xl") / "model.safetensors")
    sundial = plain_copy(built_in / "sundial", GOLDEN / "sundial")
    (sundial / "model.safetensors").write_text(LFS_POINTER)
    hub.flowing.clear()
    with node_with_drift(tmp_path, host, hub.env) as node:
        assert states(node)["timer_xl"] == "activating"
        assert "timer_xl/model.safetensors is cut short" in refusal(node, "timer_xl")
        assert "sundial/model.safetensors is only a Git LFS pointer" in refusal(node, "sundial")
        hub.flowing.set()
        assert_becomes_the_published(node, "timer_xl")
        assert_becomes_the_published(node, "sundial")
        cut(sundial / "config.json")
        assert "sundial/config.json is cut short" in refusal(node, "sundial")
        assert_becomes_the_published(node, "sundial")


@pytest.mark.parametrize("host", ["standalone", "plugin"])
def test_load_model_retries_a_download_that_failed(host, hub, tmp_path):
    hub.status = 503
    node = node_with_drift(tmp_path, host, hub.env)
    # So that only LOAD MODEL can be what retries, and the hub's client gives up without its pauses.
    (tmp_path / "site/sitecustomize.py").write_text(
        "import time, ainode_batching\n"
        "from iotdb.ainode.core.inference.store import downloads\n"
        "downloads._FIRST_RETRY_S = 3600\n"
        "time.sleep = lambda seconds: None\n"
    )
    with node, node.client() as client:
        eventually(lambda: states(node)["timer_xl"] == states(node)["sundial"] == "inactive")
        assert "ERROR timer_xl is inactive, as its download failed" in node.log()
        hub.status = 200
        hub.flowing.clear()
        with pytest.raises(Refused, match=r"1509.*503.*being retried"):
            client.load("timer_xl")
        hub.flowing.set()
        assert_becomes_the_published(node, "timer_xl")
        assert states(node)["sundial"] == "inactive"


def test_what_must_not_be_installed_is_not_and_a_failure_is_retried_unasked(hub, tmp_path):
    users_folder = deeper_timer(tmp_path / MODELS / "builtin/timer_xl")
    cut(users_folder / "config.json")
    before = [(users_folder / name).read_bytes() for name in FILES]
    hub.files |= {("chronos-2", name): hub.files["timer-base-84m", name] for name in FILES}
    whole = hub.files["sundial-base-128m", FILES[1]]
    hub.files["sundial-base-128m", FILES[1]] = whole[:1000]
    with node_with_drift(tmp_path, env=hub.env) as node:
        eventually(lambda: "sent a damaged model.safetensors" in refusal(node, "sundial"))
        hub.files["sundial-base-128m", FILES[1]] = whole
        eventually(lambda: "whose SHA-256 is not" in refusal(node, "chronos2"))
        eventually(lambda: "is not the published file" in refusal(node, "timer_xl"))
        assert_becomes_the_published(node, "sundial")
    assert [(users_folder / name).read_bytes() for name in FILES] == before
    assert os.listdir(users_folder.with_name("chronos2")) == [".cache"]
    revisions = [revision for repository, revision, _ in hub.asked if repository == "chronos-2"]
    assert revisions[0] == families()["chronos2"].download.revision != "main"


def download_timer(folder, env):
    """In a process of its own, since the hub's client reads the environment once."""
    script = (
        "import sys, pathlib, ainode_batching\n"
        "from iotdb.ainode.core.inference.families.registry import families\n"
        "from iotdb.ainode.core.inference.store.downloads import download\n"
        "download(families()['timer_xl'], pathlib.Path(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", script, folder], env=os.environ | env, check=True)
    return (folder / FILES[1]).read_bytes()


def test_the_hubs_cache_serves_offline_and_a_damaged_copy_is_passed_over(hub, tmp_path):
    weights = (GOLDEN / "timer_xl" / FILES[1]).read_bytes()
    script = "import huggingface_hub as hub; "
    script += f"[hub.hf_hub_download('thuml/timer-base-84m', name) for name in {FILES}]"
    subprocess.run([sys.executable, "-c", script], env=os.environ | hub.env, check=True)
    hub.asked.clear()
    assert download_timer(tmp_path / "offline", hub.env | {"HF_HUB_OFFLINE": "1"}) == weights
    assert not hub.asked
    (cached,) = tmp_path.glob(f"cache/hub/*timer*/snapshots/*/{FILES[1]}")
    cached.write_bytes(weights[:1000])
    assert download_timer(tmp_path / "online", hub.env) == weights


def test_a_download_keeps_one_copy_and_needs_no_cache(hub, tmp_path):
    # Not even root can make a folder in a file's place.
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/hub").touch()
    download_timer(tmp_path / "model", hub.env)
    assert sorted(file.name for file in tmp_path.rglob("*.*s*")) == [*FILES]


def test_files_that_the_user_restores_during_a_download_are_kept(hub, tmp_path):
    folder = plain_copy(tmp_path / "model", note="mine")
    download_timer(folder, hub.env)
    assert json.loads((folder / FILES[0]).read_text())["note"] == "mine"


def test_a_download_larger_than_the_disk_is_refused_and_others_are_served(tmp_path):
    with small_disk(tmp_path / "disk", mib=16) as disk, Hub(disk / "cache") as hub:
        hub.files["sundial-base-128m", FILES[1]] = bytes(20 * 1024**2)
        # What an earlier start left, also of a model that is not fetched again unasked.
        for partial in "timesfm/.cache/incoming", "sundial/.cache/huggingface/download":
            (folder := disk / MODELS / "builtin" / partial).mkdir(parents=True)
            (folder / "weights.incomplete").write_bytes(bytes(7 * 1024**2))
        with node_with_drift(disk, env=hub.env) as node:
            eventually(lambda: states(node)["sundial"] == "inactive")
            assert "has 20 MiB, but the disk of ain_models_dir" in refusal(node, "sundial")
            assert_becomes_the_published(node, "timer_xl")
            assert not list(disk.rglob("*.incomplete"))


def test_a_download_that_fails_leaves_nothing(hub, tmp_path):
    hub.files["timer-base-84m", FILES[1]] = bytes(1000)
    with pytest.raises(subprocess.CalledProcessError):
        download_timer(tmp_path / "model", hub.env)
    assert [file for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size] == []


def test_a_sigkill_during_a_download_leaves_no_half_model(hub, tmp_path):
    hub.flowing.clear()
    with node_with_drift(tmp_path, env=hub.env) as node:
        eventually(lambda: list(tmp_path.glob(f"{MODELS}/builtin/timer_xl/**/*.incomplete")))
        assert hub.stalled.wait(60)
        kill(node)
        # Stock AINode takes any file of the right name for a whole one.
        assert not list(tmp_path.glob(f"{MODELS}/*/*/model.safetensors"))
        node.start()
        assert states(node)["timer_xl"] == "activating"
        hub.flowing.set()
        assert_becomes_the_published(node, "timer_xl")


@pytest.mark.parametrize(("host", "first"), [("standalone", "call"), ("plugin", "load")])
def test_a_model_on_demand_is_fetched_by_its_first_use(host, first, hub, published, tmp_path):
    model, repository = "chronos_bolt", "chronos-bolt-small"
    hub.files |= {(repository, name): (published(model) / name).read_bytes() for name in FILES}
    frame = pd.DataFrame({"time": range(len(WAVE)), "v": WAVE})
    with node_with_drift(tmp_path, host, hub.env) as node, ThreadPoolExecutor(1) as thread:
        eventually(lambda: states(node)["timer_xl"] == states(node)["sundial"] == "active")
        assert states(node)[model] == "inactive: Its first call, or LOAD MODEL, downloads it."
        assert not (tmp_path / MODELS / "builtin" / model).exists()
        hub.flowing.clear()
        if first == "load":
            with node.client() as client:
                client.load(model)
            assert hub.stalled.wait(60)
        called = thread.submit(fleet_forecast, frame, f"127.0.0.1:{node.port}", model_id=model)
        assert hub.stalled.wait(60) and states(node)[model] == "activating"
        assert "is being downloaded" in refusal(node, model)
        hub.flowing.set()
        assert called.result()["status"].tolist() == ["ok"] * 96
        eventually(lambda: (model in loaded(node)) == (first == "load"))
        assert f"{model} on cpu, strategy packed" in node.log()
    revisions = {revision for name, revision, _ in hub.asked if name == repository}
    assert revisions == {families()[model].download.revision}
    assert not [name for name, *_ in hub.asked if "timesfm" in name]
