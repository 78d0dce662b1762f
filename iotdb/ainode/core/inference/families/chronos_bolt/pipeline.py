"""`chronos-forecasting`, dressed as one of AINode's pipelines."""

from __future__ import annotations

import warnings
from typing import Any

from chronos import ChronosBoltPipeline
from torch import Tensor

from ..loaded_weights import require_loaded_weights


class _Pipeline:
    def __init__(self, folder: str, device: str) -> None:
        self._bolt = load(folder, device)

    def preprocess(self, inputs: list[dict[str, Any]], **_: Any) -> list[Tensor]:
        return [each["targets"][0] for each in inputs]

    def forecast(self, inputs: list[Tensor], output_length: int, **_: Any) -> Tensor:
        return self._bolt.predict(inputs, output_length)

    def postprocess(self, outputs: Tensor, **_: Any) -> Tensor:
        levels = self._bolt.quantiles
        return outputs[:, levels.index(0.5)] if 0.5 in levels else outputs.mean(dim=1)


def load(folder: str, device: str) -> ChronosBoltPipeline:
    warnings.filterwarnings("ignore", module="chronos")
    bolt = ChronosBoltPipeline.from_pretrained(folder, trust_remote_code=False)
    require_loaded_weights(bolt.model, folder)
    bolt.model.float().to(device)
    return bolt


def open_pipeline(model_id: str, device: str, folder: str) -> _Pipeline:
    return _Pipeline(folder, device)
