from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from safetensors import safe_open
from torch import Tensor

from .linear import Linear, make_linear


class Checkpoint:
    """A model folder's config and weights, and the device they are bound for."""

    def __init__(self, folder: Path, device: str) -> None:
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_text("utf-8-sig"))
        self.device = torch.device(device)
        self._file = folder / "model.safetensors"

    def __getitem__(self, name: str) -> Tensor:
        # Closing the file each time unmaps what was read, so loading never holds two copies.
        with safe_open(self._file, framework="pt") as weights:
            return weights.get_tensor(name).to(self.device, torch.float32, copy=True)

    def linear(self, name: str, bias: bool = False) -> Linear:
        return make_linear(self[f"{name}.weight"], self[f"{name}.bias"] if bias else None)

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        """Indices as int64, and values as float32."""
        kind = np.int64 if array.dtype.kind == "i" else np.float32
        return torch.from_numpy(np.ascontiguousarray(array, kind)).to(self.device)


def download(tensor: Tensor) -> npt.NDArray[np.float64]:
    return tensor.cpu().numpy().astype(np.float64)
