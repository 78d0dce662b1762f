import json
import re
import shutil
import tomllib

from safetensors.numpy import load_file, save_file

from ainode_batching._harness.local.node import LocalNode
from iotdb.ainode.core.inference.wire import structs
from support.golden import GOLDEN
from support.nodes import ROOT, STAND_IN, start_command

MODELS = "data/ainode/models"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:ddcda3c7\nsize 477930472\n"


def plain_copy(folder, source=GOLDEN / "timer_xl", **changes):
    """Copy a model's weights and config, with these changes, and none of its Python files."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source / "model.safetensors", folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def deeper_timer(folder):
    """Write a Timer-XL with a third layer, and with other weights in the first two."""
    plain_copy(folder, num_hidden_layers=3)
    weights = {name: 1.2 * w for name, w in load_file(folder / "model.safetensors").items()}
    weights |= {n.replace("layers.1.", "layers.2."): w for n, w in weights.items()}
    save_file(weights, folder / "model.safetensors")
    return folder


def cut(file):
    """Truncate the file to half its size."""
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def drift_model(folder, damping):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "drift", "damping": damping}))
    return folder


def install_package(site, name, source, **entry_points):
    """Write the files that pip would install for a package of one module."""
    (info := site / f"{name}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = ["[ainode_batching.models]", *map(" = ".join, entry_points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    (site / f"{name}.py").write_text(source)


def node_with_drift(home, host="standalone", env=None):
    """Return a node with the manual's example family, whose pools need no torch and start fast."""
    section = (ROOT / "docs/user-guide/extending.md").read_text().split("## A model family")[1]
    code = dict(re.findall(r"```(toml|python)\n(.*?)```", section, re.DOTALL))
    points = tomllib.loads(code["toml"])["project"]["entry-points"]["ainode_batching.models"]
    install_package(home / "site", "my_models", code["python"], **points)
    path = f"{STAND_IN['PYTHONPATH'] if host == 'plugin' else ROOT}:{home / 'site'}"
    command = [*start_command(), f"--{host}"]
    return LocalNode(home, {}, command=command, env={"PYTHONPATH": path, **(env or {})})


def call(node, method, argument=None):
    with node.client() as client:
        return client.call(method, argument)


def create(node, model_id, folder):
    call(node, "registerModel", structs.RegisterRequest(model_id, f"file://{folder}"))


def drop(node, model_id):
    call(node, "deleteModel", structs.ModelRequest(model_id))


def states(node):
    return call(node, "showModels", structs.ModelRequest("")).states


def loaded(node):
    with node.client() as client:
        return client.loaded()


def kill(node):
    node.process.kill()
