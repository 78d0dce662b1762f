"""The built-in models at their published sizes, with random weights, for timing only."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from iotdb.ainode.core.inference.api.units import size_text

from ..._cache import cache_folder

Shapes = dict[str, tuple[int, ...]]
Config = dict[str, Any]

_SPREAD = 0.02
# Its attention is not scaled, so its published weights are smaller too.
_CHRONOS_SPREAD, _CHRONOS_GAIN = 0.01, 0.2


def random_model(model_id: str) -> Path:
    """Its folder, written once."""
    folder = cache_folder() / "random-models" / model_id
    if folder.is_dir():
        return folder
    config, shapes = OUTLINES[model_id]()
    spread, gain = (_CHRONOS_SPREAD, _CHRONOS_GAIN) if model_id == "chronos2" else (_SPREAD, 1)
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        is_gain = len(shape) == 1 and name.endswith("weight")
        tensors[name] = gain * is_gain + spread * rng.standard_normal(shape, np.float32)
    size = size_text(sum(tensor.nbytes for tensor in tensors.values()))
    print(f"Writing {size} of random weights into {folder}", flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears only when it is whole.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch) / model_id).mkdir()
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
        return draft.rename(folder)


def _chronos2() -> tuple[Config, Shapes]:
    width, hidden, layers, patch = 768, 3072, 12, 16
    levels = [0.01, *(n / 20 for n in range(1, 20)), 0.99]
    config = {
        "architectures": ["Chronos2Model"],
        "model_type": "t5",
        "chronos_pipeline_class": "Chronos2Pipeline",
        "chronos_config": {
            "context_length": 8192,
            "input_patch_size": patch,
            "input_patch_stride": patch,
            "output_patch_size": patch,
            "max_output_patches": 64,
            "quantiles": levels,
            "time_encoding_scale": 8192,
            "use_arcsinh": True,
            "use_reg_token": True,
        },
        "d_model": width,
        "d_ff": hidden,
        "d_kv": 64,
        "num_heads": 12,
        "num_layers": layers,
        "dense_act_fn": "relu",
        "feed_forward_proj": "relu",
        "is_gated_act": False,
        "layer_norm_epsilon": 1e-6,
        "rope_theta": 10000.0,
        "pad_token_id": 0,
        "reg_token_id": 1,
        "vocab_size": 2,
    }
    shapes: Shapes = {"shared.weight": (2, width), "encoder.final_layer_norm.weight": (width,)}
    shapes |= _patch_mlp("input_patch_embedding", 3 * patch, hidden, width)
    shapes |= _patch_mlp("output_patch_embedding", width, hidden, len(levels) * patch)
    for block in (f"encoder.block.{n}.layer" for n in range(layers)):
        shapes |= {f"{block}.{n}.layer_norm.weight": (width,) for n in range(3)}
        for name in (f"{block}.{n}.self_attention.{part}" for n in range(2) for part in "qkvo"):
            shapes[f"{name}.weight"] = width, width
        shapes[f"{block}.2.mlp.wi.weight"] = hidden, width
        shapes[f"{block}.2.mlp.wo.weight"] = width, hidden
    return config, shapes


def _timer_xl() -> tuple[Config, Shapes]:
    width, patch = 1024, 96
    config, shapes = _decoder(width, hidden=2048, layers=8, heads=8)
    config |= {
        "architectures": ["TimerForPrediction"],
        "model_type": "timer",
        "attention_dropout": 0.0,
        "input_token_len": patch,
        "output_token_lens": [patch],
    }
    shapes["model.embed_layer.emb.weight"] = width, patch
    shapes["lm_heads.0.weight"] = patch, width
    return config, shapes


def _sundial() -> tuple[Config, Shapes]:
    width, hidden, patch, outputs, depth = 768, 3072, 16, 720, 3
    config, shapes = _decoder(width, hidden, layers=12, heads=12)
    config |= {
        "architectures": ["SundialForPrediction"],
        "model_type": "sundial",
        "input_token_len": patch,
        "output_token_lens": [outputs],
        "flow_loss_depth": depth,
        "num_sampling_steps": 50,
    }
    shapes |= _patch_mlp("model.embed_layer", 2 * patch, hidden, width)
    sampler: Shapes = {
        "cond_embed": (width, width),
        "input_proj": (width, outputs),
        "time_embed.mlp.0": (width, 256),
        "time_embed.mlp.2": (width, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
        "final_layer.linear": (outputs, width),
    }
    for block in (f"res_blocks.{n}" for n in range(depth)):
        sampler[f"{block}.in_ln"] = (width,)
        sampler[f"{block}.adaLN_modulation.1"] = 3 * width, width
        sampler[f"{block}.mlp.0"] = sampler[f"{block}.mlp.2"] = width, width
    return config, shapes | _with_biases("flow_loss.net", sampler)


def _decoder(width: int, hidden: int, layers: int, heads: int) -> tuple[Config, Shapes]:
    config = {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "hidden_act": "silu",
        "max_position_embeddings": 10000,
        "rope_theta": 10000,
        "use_cache": True,
    }
    shapes = _with_biases("model", {"norm": (width,)})
    for layer in (f"model.layers.{n}" for n in range(layers)):
        shapes |= _with_biases(layer, {"norm1": (width,), "norm2": (width,)})
        shapes |= _with_biases(layer, {f"self_attn.{p}_proj": (width, width) for p in "qkv"})
        shapes[f"{layer}.self_attn.o_proj.weight"] = width, width
        shapes[f"{layer}.ffn_layer.gate_proj.weight"] = hidden, width
        shapes[f"{layer}.ffn_layer.up_proj.weight"] = hidden, width
        shapes[f"{layer}.ffn_layer.down_proj.weight"] = width, hidden
    return config, shapes


def _patch_mlp(prefix: str, inputs: int, hidden: int, outputs: int) -> Shapes:
    layers: Shapes = {
        "hidden_layer": (hidden, inputs),
        "output_layer": (outputs, hidden),
        "residual_layer": (outputs, inputs),
    }
    return _with_biases(prefix, layers)


def _with_biases(prefix: str, layers: Shapes) -> Shapes:
    return {
        f"{prefix}.{name}.{kind}": own
        for name, shape in layers.items()
        for kind, own in (("weight", shape), ("bias", shape[:1]))
    }


OUTLINES = {"chronos2": _chronos2, "timer_xl": _timer_xl, "sundial": _sundial}
