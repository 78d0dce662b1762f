"""Turns a LoRA adapter, or weights in shards, into the two files that the store keeps."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..api.errors import printable
from ..batching.family import CHECKPOINT_FILES, CONFIG_FILE, WEIGHTS_FILE
from ..families.registry import find_family
from .adapters import ADAPTER_WEIGHTS, require_fits_base, require_plain_lora
from .files import (
    ADAPTER_CONFIG,
    SHARD_INDEX,
    Shapes,
    Unusable,
    check_files,
    read_config,
    tensor_shapes,
)
from .reading import known_family

# The child starts in the top-level package, which makes our part of `iotdb` importable.
_MERGE_MODULE = "ainode_batching._merge"


def as_checkpoint(folder: Path, base_folder: Callable[[str], Path], scratch: Path) -> Path:
    """Return a folder that holds the model as one checkpoint. Raises Unusable and OSError.

    That is `folder` itself, or `scratch` if an adapter or shards had to be merged. `base_folder`
    finds the base model that an adapter names.
    """
    if (folder / WEIGHTS_FILE).exists() or _has_custom_format(folder):
        return folder
    if (folder / ADAPTER_CONFIG).exists():
        adapter = read_config(folder, ADAPTER_CONFIG)
        require_plain_lora(folder, adapter)
        check_files(folder, [ADAPTER_WEIGHTS])
        base = base_folder(str(adapter.get("base_model_name_or_path") or ""))
        files, shapes = _read_headers(base)
        require_fits_base(folder, adapter, shapes)
        _merge(base, files, scratch, "--adapter", str(folder))
    elif (folder / SHARD_INDEX).exists():
        files, _ = _read_headers(folder)
        _merge(folder, files, scratch)
    else:
        return folder
    return scratch


def _has_custom_format(folder: Path) -> bool:
    """Return whether code in the folder, or a family with other files, reads it as it is."""
    config = read_config(folder) if (folder / CONFIG_FILE).exists() else {}
    family = find_family(config)
    return bool(config.get("pipeline_cls") or (family and family.files != CHECKPOINT_FILES))


def _read_headers(folder: Path) -> tuple[list[str], Shapes]:
    """Return the names of a model's weight files, and its tensors' shapes. Raises Unusable."""
    known_family(folder, read_config(folder))
    shard_by_tensor = _read_index(folder)
    files = sorted(set(shard_by_tensor.values())) or [WEIGHTS_FILE]
    check_files(folder, files)
    shapes: Shapes = {}
    for file in files:
        in_file = tensor_shapes(folder / file)
        if repeated := shapes.keys() & in_file.keys():
            raise Unusable(
                f"The tensor {min(repeated)} is in {folder / file} and in another shard, so they "
                "do not belong together. Save the model again, into an empty folder."
            )
        shapes |= in_file
    if missing := shard_by_tensor.keys() - shapes.keys():
        raise Unusable(
            f"{folder / SHARD_INDEX} lists the tensor {min(missing)}, but no shard has it. "
            "Save the model again, into an empty folder."
        )
    return files, shapes


def _read_index(folder: Path) -> dict[str, str]:
    """Return each tensor's shard, or nothing if the weights are in one file."""
    if (folder / WEIGHTS_FILE).exists() or not (folder / SHARD_INDEX).exists():
        return {}
    shards = read_config(folder, SHARD_INDEX).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(map(_is_shard_name, shards.values()))):
        raise Unusable(
            f"{folder / SHARD_INDEX} must list safetensors files of its own folder. "
            "Save the model again, into an empty folder."
        )
    return shards


def _is_shard_name(name: Any) -> bool:
    is_plain = isinstance(name, str) and name.isprintable() and os.sep not in name
    return is_plain and name.endswith(".safetensors")


def _merge(base: Path, names: Sequence[str], target: Path, *options: str) -> None:
    """Merge in a child process, since the node loads neither torch nor a model's weights."""
    target.mkdir(parents=True)
    shutil.copyfile(base / CONFIG_FILE, target / CONFIG_FILE)
    files = [target / WEIGHTS_FILE, *(base.absolute() / name for name in names)]
    process = subprocess.run(
        [sys.executable, "-P", "-m", _MERGE_MODULE, *options, *files],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
        text=True,
    )
    if process.returncode:
        last_line = (
            process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        )
        raise Unusable(f"Its weights cannot be merged: {printable(last_line, 500)}")
