from __future__ import annotations

from typing import Any

from ..benchmark import Shapes, with_biases


def decoder(width: int, hidden: int, layers: int, heads: int) -> tuple[dict[str, Any], Shapes]:
    """Its part of a config, and its weights."""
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
    shapes = with_biases("model", {"norm": (width,)})
    for layer in (f"model.layers.{n}" for n in range(layers)):
        shapes |= with_biases(layer, {"norm1": (width,), "norm2": (width,)})
        shapes |= with_biases(layer, {f"self_attn.{p}_proj": (width, width) for p in "qkv"})
        shapes[f"{layer}.self_attn.o_proj.weight"] = width, width
        shapes[f"{layer}.ffn_layer.gate_proj.weight"] = hidden, width
        shapes[f"{layer}.ffn_layer.up_proj.weight"] = hidden, width
        shapes[f"{layer}.ffn_layer.down_proj.weight"] = width, hidden
    return config, shapes
