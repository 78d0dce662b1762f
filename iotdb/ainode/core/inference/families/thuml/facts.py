from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...api import Request
from ...nn.facts import FLOAT_BYTES, PackableFacts, first_unmet


@dataclass(frozen=True, kw_only=True)
class ThumlFacts(PackableFacts):
    """A causal decoder over one column, which keeps keys and values between its passes."""

    univariate: bool = True
    accepts_gaps: bool = False
    layer_cost: float
    """One token's way through one layer, in products with a square matrix."""

    def feed_work(self, points: int) -> int:
        """Tokens, and what attention adds to them. It matters only for very long inputs."""
        tokens = self.patches(points)
        return tokens + int(tokens**2 / (self.layer_cost * self.width))

    def held_bytes(self, request: Request) -> int:
        if len(self.passes(request)) == 1:
            return super().held_bytes(request)
        tokens = self.patches(request.points + request.horizon)
        # Keys and values, and a second copy of both while a pass runs.
        return super().held_bytes(request) + 4 * tokens * self.layers * self.width * FLOAT_BYTES

    def ignores_level(self, options: Mapping[str, Any]) -> bool:
        return bool(options.get("revin", True))


def decoder_fields(config: Mapping[str, Any], own_needs: Mapping[str, bool]) -> dict[str, Any]:
    width, inner_width = config["hidden_size"], config["intermediate_size"]
    patch, outputs = config["input_token_len"], config["output_token_lens"]
    needs = {
        "SiLU": config.get("hidden_act", "silu") == "silu",
        **own_needs,
        "outputs of whole patches": all(size % patch == 0 for size in outputs),
    }
    return {
        "patch_points": patch,
        "min_points": patch,
        "layers": config["num_hidden_layers"],
        "width": width,
        "heads": config["num_attention_heads"],
        "layer_cost": 4 + 3 * inner_width / width,
        "token_bytes": FLOAT_BYTES * (10 * width + 3 * inner_width),
        "unsupported": first_unmet(needs),
    }
