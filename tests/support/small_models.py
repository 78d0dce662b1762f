"""Checkpoints small enough for Triton's interpreter, with sizes that are not powers of two."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from iotdb.ainode.core.inference.families.registry import families, recognise
from iotdb.ainode.core.inference.store.files import read_config

from .golden import GOLDEN


def small_chronos2(published, folder):
    config = json.loads((published / "config.json").read_text())
    sizes, weights = {config["d_model"]: 40, config["d_ff"]: 56}, {}
    draw = torch.Generator().manual_seed(0)
    with safe_open(published / "model.safetensors", "pt") as real:
        for name in sorted(real.keys()):
            shape = [sizes.get(size, size) for size in real.get_slice(name).get_shape()]
            noise = torch.randn(shape, generator=draw) * 0.6 / shape[-1] ** 0.5
            weights[name] = noise + ("norm" in name)
    changes = {"d_model": 40, "d_ff": 56, "d_kv": 20, "num_heads": 2, "num_layers": 2}
    save_file(weights, _with_config(folder, config | changes))
    return folder


def brief_sundial(folder):
    config = json.loads((GOLDEN / "sundial" / "config.json").read_text())
    weights = _with_config(folder, config | {"num_sampling_steps": 2})
    weights.symlink_to(GOLDEN / "sundial" / "model.safetensors")
    return folder


def _with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "model.safetensors"


def facts_of(name, folder):
    return recognise(name, read_config(folder), families()[name], has_pipeline=False)[0]
