"""What the node knows about Chronos-Bolt without loading it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...api import ModelFacts, Request, Series
from ...nn.facts import FLOAT_BYTES, first_unmet
from ..padding import pad_to_longest
from ..quantiles import QuantileFacts

# Beside its patches, a row costs the register token and the decoder's token.
_SPECIAL_TOKENS = 2


@dataclass(frozen=True, kw_only=True)
class BoltFacts(QuantileFacts):
    """Chronos-Bolt's sizes and costs, and which requests its pipeline can run together.

    Leading gaps change nothing, and a shorter horizon's answer is the start of a longer one's.
    """

    univariate: bool = True
    pass_points: int
    """The points that one pass predicts. Beyond them, each quantile continues as a path."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        """Read the facts from config.json."""
        forecasting = config["chronos_config"]
        width = config["d_model"]
        heads = config["num_heads"]
        patch = forecasting["input_patch_size"]
        context = forecasting["context_length"]
        # A token's attention has a position bias for each head and each key.
        position_biases = heads * context // patch
        requirements = {
            "ReLU": config.get("feed_forward_proj", "relu") == "relu",
            "a register token": forecasting.get("use_reg_token", False),
            "patches that do not overlap": forecasting["input_patch_stride"] == patch,
        }
        return cls(
            patch_points=patch,
            layers=config["num_layers"],
            width=width,
            heads=heads,
            # This estimates a token's activations in one block: in the attention and in the MLP.
            token_bytes=FLOAT_BYTES * (10 * width + 2 * config["d_ff"] + 2 * position_biases),
            context_points=context,
            pass_points=forecasting["prediction_length"],
            quantiles=tuple(forecasting["quantiles"]),
            unsupported=first_unmet(requirements),
        )

    def passes(self, request: Request) -> tuple[int, ...]:
        tokens_by_pass = []
        for predicted in range(0, request.horizon, self.pass_points):
            points = min(request.points + predicted, self.context_points)
            paths = len(self.quantiles) if predicted else 1
            tokens_by_pass.append(paths * (self.patches(points) + _SPECIAL_TOKENS))
        return tuple(tokens_by_pass)

    def merge_key(self, request: Request) -> Hashable:
        # Requests share a batch if they need equally many passes.
        return -(-request.horizon // self.pass_points)

    def pad(self, inputs: Sequence[Series]) -> list[Series]:
        return pad_to_longest(inputs)

    def ignores_level(self, options: Mapping[str, Any]) -> bool:
        return True

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        patch = self.patch_points
        step = self.pass_points
        # These cover equal shapes, an input beyond the context, and two and three passes.
        return [
            (1, 4 * patch, 24, {}),
            (1, 4 * patch, 24, {}),
            (1, self.context_points + 1, step, {}),
            (1, 4 * patch + 1, step + 1, {}),
            (1, 2 * patch - 1, 2 * step + 1, {}),
        ]


def is_bolt(config: Mapping[str, Any]) -> bool:
    """Return whether a config.json is Chronos-Bolt's."""
    forecasting = config.get("chronos_config")
    return (
        isinstance(forecasting, dict)
        and {"input_patch_size", "prediction_length"} <= forecasting.keys()
    )
