"""The built-in models at their published sizes, with random weights, for timing only."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from iotdb.ainode.core.inference.api.units import size_text
from iotdb.ainode.core.inference.families.benchmark import get_benchmark

from ..._cache import cache_folder


def random_model(model_id: str) -> Path:
    """Return the folder of a model with random weights, writing it on first use."""
    folder = cache_folder() / "random-models" / model_id
    if folder.is_dir():
        return folder
    model = get_benchmark(model_id)
    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in model.shapes.items():
        # A normalization layer's weights are factors, so they centre on the gain and not on 0.
        is_gain = len(shape) == 1 and not name.endswith("bias")
        mean = model.gain if is_gain else 0.0
        tensors[name] = mean + model.spread * rng.standard_normal(shape, np.float32)
    size = size_text(sum(tensor.nbytes for tensor in tensors.values()))
    print(f"Writing {size} of random weights into {folder}", flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears only when it is whole.
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch) / model_id
        draft.mkdir()
        (draft / "config.json").write_text(json.dumps(model.config, indent=2))
        save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
        return draft.rename(folder)
