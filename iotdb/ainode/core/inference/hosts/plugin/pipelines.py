"""Opens stock AINode's pipelines inside a pool.

A pool is given the model's description rather than a ModelManager, since building one starts six
downloads.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from . import stock

# At import, so that stock's libraries are not counted as the model's memory.
_load_pipeline = stock.module("inference.pipeline.pipeline_loader").load_pipeline


def open_pipeline(
    model_id: str, device: str, config: Mapping[str, Any], info: Mapping[str, Any]
) -> Any:
    stock.configure(config)
    constants = stock.module("model.model_constants")
    fields = {
        **info,
        "model_id": model_id,
        "category": constants.ModelCategory(info["category"]),
        "state": constants.ModelStates.ACTIVE,
    }
    return _load_pipeline(
        stock.module("model.model_info").ModelInfo(**fields), torch.device(device)
    )
