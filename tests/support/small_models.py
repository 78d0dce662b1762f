"""Checkpoints small enough for Triton's interpreter, with sizes that are not powers of two."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from iotdb.ainode.core.inference.families.benchmark import get_benchmark
from iotdb.ainode.core.inference.families.chronos3.benchmark import make_config, tensor_shapes
from iotdb.ainode.core.inference.families.registry import (
    families,
    packed_models,
    read_candidate_facts,
)
from iotdb.ainode.core.inference.store.files import read_config

from .golden import GOLDEN

# One model for each executor. The other sizes of a model run the same code.
ARCHITECTURES = sorted({families()[name].executor: name for name in packed_models()[::-1]}.values())


def small_chronos2(published, folder):
    config = json.loads((published / "config.json").read_text())
    with safe_open(published / "model.safetensors", "pt") as real:
        shapes = {name: real.get_slice(name).get_shape() for name in sorted(real.keys())}
    changes = {"d_model": 40, "d_ff": 56, "d_kv": 20, "num_heads": 2, "num_layers": 2}
    return _shrunk(folder, config | changes, shapes, {config["d_model"]: 40, config["d_ff"]: 56})


def small_chronos3(folder, width=40, head_size=20, layers=2, **changes):
    """Write a small Chronos-3, in float16 as published. Its gains vary, so omitting one shows."""
    config = make_config(width, layers, head_size, text_width=8) | changes
    draw = torch.Generator().manual_seed(0)
    weights = {}
    for name, shape in tensor_shapes(config).items():
        noise = torch.randn(shape, generator=draw)
        if "norm" in name or "logn_gain" in name:
            usual = 0.6 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1
            weights[name] = usual * (1 + noise / 5)
        else:
            weights[name] = noise * (3 if "series_rope" in name else 0.6) / shape[-1] ** 0.5
    halves = {name: tensor.half() for name, tensor in weights.items()}
    save_file(halves, _with_config(folder, config), {"format": "pt"})
    return folder


def small_bolt(folder):
    published = get_benchmark("chronos_bolt")
    changes = {"d_model": 40, "d_ff": 56, "d_kv": 20, "num_heads": 2, "num_layers": 2}
    chronos_config = published.config["chronos_config"] | {"quantiles": [0.1, 0.5, 0.9]}
    changes |= {"num_decoder_layers": 2, "chronos_config": chronos_config}
    sizes = {512: 40, 2048: 56, 8: 2, 576: 192}
    return _shrunk(folder, published.config | changes, published.shapes, sizes)


def small_timesfm(folder):
    published = get_benchmark("timesfm")
    changes = {"hidden_size": 40, "intermediate_size": 40, "num_attention_heads": 2}
    outputs = {
        name: (shape[0] + 1, shape[1])
        for name, shape in published.shapes.items()
        if "point" in name and "hidden" not in name
    }
    sizes = {1280: 40, 1281: 1280, 3840: 120, 80: 20}
    config = published.config | changes | {"num_hidden_layers": 2}
    return _shrunk(folder, config, published.shapes | outputs, sizes)


def _shrunk(folder, config, shapes, sizes):
    draw = torch.Generator().manual_seed(0)
    weights = {}
    for name, published in shapes.items():
        shape = [sizes.get(size, size) for size in published]
        noise = torch.randn(shape, generator=draw) * 0.6 / shape[-1] ** 0.5
        weights[name] = noise + ("norm" in name or "_ln." in name)
    save_file(weights, _with_config(folder, config))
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
    return read_candidate_facts(name, read_config(folder), families()[name], has_pipeline=False)[0]
