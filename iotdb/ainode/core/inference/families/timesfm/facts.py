"""What the node knows about TimesFM without loading it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...api import InvalidRequest, ModelFacts, Request
from ...api.facts import reads_only_shape
from ...nn.facts import FLOAT_BYTES, DecoderFacts, first_unmet
from ..quantiles import QuantileFacts


@dataclass(frozen=True, kw_only=True)
class TimesFmFacts(DecoderFacts, QuantileFacts):
    """TimesFM's sizes and limits. Every series costs two sequences: itself and its negative.

    Its answer depends on the input's level, since a series with no negative value gets no negative
    forecast.
    """

    # This repeats `QuantileFacts`, since the default that `DecoderFacts` inherits would win.
    gives_quantiles: bool = True
    sequences: int = 2
    pass_points: int
    """The points that one pass predicts."""
    band_points: int
    """The reach of its quantile head. A longer horizon takes the point head's quantiles."""
    _fills_gaps = True

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        """Read the facts from config.json."""
        width = config["hidden_size"]
        mlp_width = config["intermediate_size"]
        levels = config["quantiles"]
        patch = config["patch_length"]
        step = config["horizon_length"]
        is_symmetric = len(levels) % 2 == 1 and np.allclose(np.add(levels, levels[::-1]), 1)
        requirements = {
            "outputs of whole patches": step % patch == 0,
            "quantiles in pairs around the median": is_symmetric,
        }
        return cls(
            patch_points=patch,
            layers=config["num_hidden_layers"],
            width=width,
            heads=config["num_attention_heads"],
            # The attention has four square matrices, and the MLP has two more.
            layer_cost=4 + 2 * mlp_width / width,
            token_bytes=FLOAT_BYTES * (12 * width + 2 * mlp_width),
            context_points=config["context_length"] - step,
            quantiles=tuple(levels),
            pass_points=step,
            band_points=config["quantile_horizon_length"],
            unsupported=first_unmet(requirements),
        )

    def max_input_points(self, horizon: int) -> int:
        """Return how many input points the model can read for this horizon.

        The input shares the context with the points that all passes but the last one predict.
        """
        return self.context_points - (horizon - 1) // self.pass_points * self.pass_points

    @reads_only_shape
    def check(self, request: Request) -> None:
        if self.max_input_points(request.horizon) < 1:
            raise InvalidRequest(
                f"This model forecasts at most {self.context_points} steps. "
                f"The request asks for {request.horizon}. Shorten the horizon."
            )

    def _keeps_a_constant(self, options: Mapping[str, Any]) -> bool:
        return True

    def passes(self, request: Request) -> tuple[int, ...]:
        first_pass = self.feed_work(min(request.points, self.max_input_points(request.horizon)))
        later_passes = (request.horizon - 1) // self.pass_points
        return first_pass, *[self.feed_work(self.pass_points)] * later_passes

    def merge_key(self, request: Request) -> Hashable:
        return self.max_input_points(request.horizon)

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        patch = self.patch_points
        step = self.pass_points
        return [
            (1, 2 * patch, 24, {}),
            (1, 2 * patch, 24, {}),
            (1, 2 * patch + 1, step, {}),
            (1, 3 * patch - 1, step + 1, {}),
        ]


def is_timesfm(config: Mapping[str, Any]) -> bool:
    """Return whether a config.json is that of TimesFM 2.5."""
    # Earlier versions have that model_type too, but no quantile head.
    return config.get("model_type") == "timesfm" and "quantile_horizon_length" in config
