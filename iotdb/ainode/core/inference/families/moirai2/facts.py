"""What the node knows about Moirai 2 without loading it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...api import InvalidRequest, ModelFacts, Request, Series
from ...api.facts import reads_only_shape
from ...api.options import Reader
from ..padding import pad_to_whole_patches

# After the first pass, a series continues once for each of the model's nine quantiles.
_PATHS = 9


@dataclass(frozen=True, kw_only=True)
class Moirai2Facts(ModelFacts):
    """Moirai 2's limits and costs, and which requests its pipeline can run together.

    Inputs of any length share a batch, since the pipeline masks whole missing patches. Our padding
    therefore fills an input's first patch, and no more.
    """

    fills_horizon: bool = True
    pass_points: int
    """The points that one pass predicts."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        """Read the facts from config.json."""
        patch = config.get("patch_size", 16)
        # Its loader leaves the model in training mode, where dropout draws random numbers.
        has_dropout = config.get("dropout_p") or config.get("attn_dropout_p")
        return cls(
            patch_points=patch,
            pass_points=patch * config.get("num_predict_token", 4),
            strategies=("single",) if has_dropout else ("padded", "exact", "single"),
        )

    def option_readers(self) -> Mapping[str, Reader]:
        return {}

    def trained_levels(self) -> tuple[float, ...]:
        return (0.5,)

    def forecasts_jointly(self, horizon: int) -> bool:
        return horizon <= self.pass_points

    @reads_only_shape
    def check(self, request: Request) -> None:
        if request.targets > 1 and not self.forecasts_jointly(request.horizon):
            raise InvalidRequest(
                f"Model {request.model_id} forecasts several columns at most "
                f"{self.pass_points} points ahead, but {request.horizon} were asked for. "
                "Shorten the horizon, or forecast one column at a time."
            )

    def passes(self, request: Request) -> tuple[int, ...]:
        # With no cache, each later pass runs the whole context again, once per quantile path.
        (first,) = super().passes(request)
        later_passes = (request.horizon - 1) // self.pass_points
        return (first,) + (_PATHS * first,) * later_passes

    def merge_key(self, request: Request) -> Hashable:
        # A leading gap is filled from the first value, which padding would change.
        starts_with_gap = bool(np.isnan(request.series[:, 0]).any())
        return request.targets, request.points if starts_with_gap else None

    def pad(self, inputs: Sequence[Series]) -> list[Series]:
        if len({series.shape[1] for series in inputs}) == 1:
            return list(inputs)
        return pad_to_whole_patches(inputs, self.patch_points)
