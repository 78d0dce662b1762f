"""`chronos-forecasting`, dressed as one of AINode's pipelines."""

from __future__ import annotations

import warnings
from typing import Any

from chronos import Chronos2Pipeline
from torch import Tensor

from ..loaded_weights import require_loaded_weights


class _Pipeline:
    def __init__(self, folder: str, device: str) -> None:
        self._chronos = load(folder, device)

    def preprocess(self, inputs: list[dict[str, Any]], **_: Any) -> list[Any]:
        # Its dictionaries must all have the same columns, while plain tensors need not.
        if all(len(each) == 1 for each in inputs):
            return [each["targets"] for each in inputs]
        return [{"target": each.pop("targets"), **each} for each in inputs]

    def forecast(self, inputs: list[Any], output_length: int, **options: Any) -> list[Tensor]:
        return self._chronos.predict(inputs, prediction_length=output_length, **options)

    def postprocess(self, outputs: list[Tensor], **_: Any) -> list[Tensor]:
        levels = self._chronos.quantiles
        if 0.5 in levels:
            return [output[:, levels.index(0.5)] for output in outputs]
        return [output.mean(dim=1) for output in outputs]


def load(folder: str, device: str) -> Chronos2Pipeline:
    chronos = Chronos2Pipeline.from_pretrained(folder, trust_remote_code=False)
    require_loaded_weights(chronos.model, folder)
    chronos.model.to(device)
    return chronos


def open_pipeline(model_id: str, device: str, folder: str) -> _Pipeline:
    warnings.filterwarnings("ignore", module="chronos")
    return _Pipeline(folder, device)
