"""Checks that a LoRA adapter can be merged into its base. It reads only the files' headers."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..api.errors import printable
from .files import ADAPTER_CONFIG, Shapes, Unusable, tensor_shapes

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# These end the names of an adapted layer's tensors. The change to its weight is B times A.
LORA_A = ".lora_A.weight"
LORA_B = ".lora_B.weight"
LORA_B_BIAS = ".lora_B.bias"

# Each of these changes what the two matrices mean, as does any `use_...` but `use_rslora`.
_UNSUPPORTED_SETTINGS = (
    "fan_in_fan_out",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "target_parameters",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# Other values of `init_lora_weights` also change the base's weights.
_SUPPORTED_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal"
_MERGE_IT_YOURSELF = "Merge it with peft's merge_and_unload, and save that."
_SAVE_IT_AGAIN = "Save the adapter again, with the config that it was trained with."


def name_in_base(name: str) -> str:
    """Return a tensor's name without the parts that peft adds."""
    return name.removeprefix("base_model.model.").replace(".base_layer.", ".")


def require_plain_lora(folder: Path, config: Mapping[str, Any]) -> None:
    """Raise Unusable unless the adapter's config is of a kind that can be merged here."""
    unsupported = [name for name, value in config.items() if _is_unsupported(name, value)]
    if config.get("peft_type") != "LORA":
        unsupported.insert(0, "peft_type")
    if unsupported:
        setting = printable(f"{unsupported[0]} = {config.get(unsupported[0])}")
        raise Unusable(
            f"{folder / ADAPTER_CONFIG} has {setting}, and only plain LoRA is merged here. "
            f"{_MERGE_IT_YOURSELF}"
        )
    alpha = config.get("lora_alpha")
    if not isinstance(alpha, int | float) or not -math.inf < alpha < math.inf:
        raise Unusable(
            f"{folder / ADAPTER_CONFIG} must give lora_alpha as a number, "
            f"not {printable(repr(alpha))}."
        )


def require_fits_base(folder: Path, config: Mapping[str, Any], base: Shapes) -> None:
    """Raise Unusable unless the adapter is complete, and each of its tensors fits the base."""
    stored = tensor_shapes(folder / ADAPTER_WEIGHTS)
    adapter = {name_in_base(name): shape for name, shape in stored.items()}
    if not adapter:
        raise Unusable(f"{folder / ADAPTER_WEIGHTS} holds no weights. {_SAVE_IT_AGAIN}")
    layers = {
        name.rsplit(".", 2)[0] for name in adapter if name.endswith((LORA_A, LORA_B, LORA_B_BIAS))
    }
    for layer in sorted(layers):
        _check_layer(layer, adapter, base, config)
    for name, shape in adapter.items():
        if not name.endswith((LORA_A, LORA_B, LORA_B_BIAS)):
            _check_whole_tensor(name, shape, base)
    _check_complete(adapter, layers, base, config)


def _check_complete(
    adapter: Shapes, layers: set[str], base: Shapes, config: Mapping[str, Any]
) -> None:
    """Raise Unusable if the adapter lacks a part of the base that its config names."""
    for name, shape in base.items():
        if _is_saved_whole(name, config):
            if name not in adapter:
                raise Unusable(
                    f"The adapter lacks {name}, which its modules_to_save names. {_SAVE_IT_AGAIN}"
                )
        elif name.endswith(".weight") and len(shape) == 2:
            layer = name.removesuffix(".weight")
            if layer not in layers and _is_targeted(layer, config):
                raise Unusable(
                    f"The adapter lacks the layer {layer}, which its target_modules names. "
                    f"{_SAVE_IT_AGAIN}"
                )


def _is_unsupported(name: str, value: Any) -> bool:
    if name == "init_lora_weights":
        return value not in _SUPPORTED_INITIALIZATIONS
    if not value or name == "use_rslora":
        return False
    return name in _UNSUPPORTED_SETTINGS or name.startswith("use_")


def _check_layer(layer: str, adapter: Shapes, base: Shapes, config: Mapping[str, Any]) -> None:
    parts = [LORA_A, LORA_B, LORA_B_BIAS] if config.get("lora_bias") else [LORA_A, LORA_B]
    for part in parts:
        if layer + part not in adapter:
            raise Unusable(f"The adapter lacks {layer}{part}. {_SAVE_IT_AGAIN}")
    weight = _shape_in_base(f"{layer}.weight", base)
    if len(weight) != 2:
        raise Unusable(f"The adapter changes {layer}, which is not linear. {_MERGE_IT_YOURSELF}")
    outputs, inputs = weight
    shape_of_a = adapter[layer + LORA_A]
    rank = max(1, shape_of_a[0]) if shape_of_a else 1
    _require_shape(layer + LORA_A, shape_of_a, (rank, inputs))
    _require_shape(layer + LORA_B, adapter[layer + LORA_B], (outputs, rank))
    if config.get("r", rank) != rank and not config.get("rank_pattern"):
        raise Unusable(
            f"The adapter's {layer} has rank {rank}, but its config has r = {config['r']}. "
            f"{_SAVE_IT_AGAIN}"
        )
    if layer + LORA_B_BIAS in adapter:
        if f"{layer}.bias" not in base:
            raise Unusable(
                f"The adapter has lora_bias, but its base's {layer} has no bias to add that to. "
                "Train it without lora_bias."
            )
        _require_shape(layer + LORA_B_BIAS, adapter[layer + LORA_B_BIAS], base[f"{layer}.bias"])


def _check_whole_tensor(name: str, shape: tuple[int, ...], base: Shapes) -> None:
    if ".lora_embedding_" in name:
        # Other layers may share that table, and peft leaves them unchanged until it merges.
        raise Unusable(
            f"The adapter changes the embedding {name.rpartition('.lora_embedding_')[0]}, and "
            f"only linear layers are merged here. {_MERGE_IT_YOURSELF}"
        )
    _require_shape(name, shape, _shape_in_base(name, base))


def _shape_in_base(name: str, base: Shapes) -> tuple[int, ...]:
    if name not in base:
        raise Unusable(
            f"The adapter changes {name}, which its base does not have. It was trained on another "
            "model, or on this one in another library's format. Name the base that it was trained "
            "on in base_model_name_or_path."
        )
    return base[name]


def _require_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise Unusable(
            f"The adapter's {name}, of shape {list(shape)}, does not fit its base, which needs "
            f"{list(expected)}. Check base_model_name_or_path."
        )


def _is_saved_whole(name: str, config: Mapping[str, Any]) -> bool:
    return any(f".{module}." in f".{name}" for module in _as_list(config.get("modules_to_save")))


def _is_targeted(layer: str, config: Mapping[str, Any]) -> bool:
    """Return whether peft certainly adapts this layer."""
    if not _matches(layer, config, "target_modules") or _matches(layer, config, "exclude_modules"):
        return False
    if not (blocks := _as_list(config.get("layers_to_transform"))):
        return True
    # Releases of peft differ on which number in a name is the block's, so all must be listed.
    numbers = [int(part) for part in layer.split(".") if part.isdecimal()]
    return bool(numbers) and all(number in blocks for number in numbers)


def _matches(layer: str, config: Mapping[str, Any], key: str) -> bool:
    """Return whether the config's `key` selects this layer.

    As in peft, a text is a pattern for the whole name, and a list holds the ends of names.
    """
    names = config.get(key)
    if not isinstance(names, str):
        return any(f".{layer}".endswith(f".{name}") for name in _as_list(names))
    try:
        return bool(re.fullmatch(names, layer))
    except re.error as error:
        raise Unusable(
            f"The adapter's {key}, '{printable(names)}', is not a regular expression ({error}). "
            "Correct it, or give a list of layers."
        ) from None


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
