"""Listing GPUs, with a stand-in for torch and for the driver."""

from types import SimpleNamespace

import pynvml
import pytest

from iotdb.ainode.core.inference.tuning import gpus, probe

TORCH = """
import os, types
def properties(n):
    if n == 0:
        raise RuntimeError("GPU has fallen off the bus")
    if n == 2:
        os._exit(1)
    return types.SimpleNamespace(name="card", total_memory=1000, uuid="abc")
print("a library's own chatter")
cuda = types.SimpleNamespace(device_count=lambda: 3, get_device_properties=properties)
"""


@pytest.fixture
def three_gpus(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(TORCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpus.shutil, "which", lambda name: name)


def test_unusable_gpus_do_not_hide_the_others(three_gpus, caplog):
    assert probe.probe().gpus == (probe.DeviceInfo("1", "card", 1000, 1000, "abc"),)
    assert "GPU 0 is not used: RuntimeError('GPU has fallen off the bus')" in caplog.text


def test_free_memory_is_asked_for_each_time(three_gpus, monkeypatch):
    memory = {"GPU-abc": SimpleNamespace(free=700)}
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory.get)
    (gpu,) = probe.probe().gpus
    memory["GPU-abc"].free = 5
    assert (gpu.free_bytes, probe.free_now(gpu)) == (700, 5)
