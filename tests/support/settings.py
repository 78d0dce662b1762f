import tempfile
from pathlib import Path

from iotdb.ainode.core.inference.node.startup.settings import read_settings
from iotdb.ainode.core.inference.tuning.probe import DeviceInfo, Resources

GIB = 1024**3
MIB = 1024**2


def machine(memory=32 * GIB, cores=4, gpus=()):
    cards = tuple(DeviceInfo(str(n), "gpu", size, size) for n, size in enumerate(gpus))
    return Resources(DeviceInfo("cpu", "cpu", memory, memory), cores, cards)


def write_properties(home, content):
    (home / "conf").mkdir(parents=True, exist_ok=True)
    raw = content if isinstance(content, bytes) else content.encode()
    (home / "conf" / "iotdb-ainode.properties").write_bytes(raw)
    return home


def settings_from(content="", resources=None):
    with tempfile.TemporaryDirectory() as home:
        return read_settings(write_properties(Path(home), content), resources or machine())


def settings_with(resources=None, **keys):
    """Return the settings for these keys, which lack their `ain_inference_` prefix."""
    return settings_from("".join(f"ain_inference_{k}={v}\n" for k, v in keys.items()), resources)
