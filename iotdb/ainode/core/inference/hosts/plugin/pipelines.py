"""Opens stock AINode's pipelines inside a pool, on the folder that the pool is pinned to.

Stock finds a model's files at <ain_models_dir>/<its category's value>/<its id>.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ...families.loaded_weights import require_loaded_weights
from ...families.registry import builtin_families
from . import stock

# These are imported now, so that stock's libraries are not counted as the model's memory.
_load_pipeline = stock.module("inference.pipeline.pipeline_loader").load_pipeline
_model_info = stock.module("model.model_info")


def open_built_in(
    model_id: str, device: str, folder: str, config: Mapping[str, Any], name: str
) -> Any:
    """Return stock's pipeline of the built-in model `name`, with the weights in `folder`.

    The folder may also hold a user's copy of that model.
    """
    with tempfile.TemporaryDirectory() as models_folder:
        link = Path(models_folder, "builtin", name)
        link.parent.mkdir()
        link.symlink_to(folder)
        stock.configure({**config, "ain_models_dir": models_folder})
        info = _model_info.BUILTIN_HF_TRANSFORMERS_MODEL_MAP[name]
        pipeline = _load_pipeline(info, torch.device(device))
    # Only our own families are checked, since another model's loader may transform its tensors.
    is_known = name in builtin_families() and not builtin_families()[name].on_demand
    model = getattr(pipeline, "model", None)
    if is_known and isinstance(model, torch.nn.Module):
        require_loaded_weights(model, folder)
    return pipeline


def open_own_code(
    model_id: str, device: str, folder: str, config: Mapping[str, Any], info: Mapping[str, Any]
) -> Any:
    """Return the pipeline of a model whose folder holds its own Python code."""
    # The user's code may look for other models, so ain_models_dir is left as it is. An absolute
    # path as the category's value overrides it for this model alone.
    stock.configure(config)
    category = SimpleNamespace(name="USER_DEFINED", value=str(Path(folder).parent))
    state = stock.module("model.model_constants").ModelStates.ACTIVE
    model_info = _model_info.ModelInfo(model_id=model_id, category=category, state=state, **info)
    return _load_pipeline(model_info, torch.device(device))
