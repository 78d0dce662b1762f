"""What the node knows about Chronos-2 without loading it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ...api import ModelFacts, Request
from ...api.options import Reader, flag
from ...nn.facts import first_unmet
from ..chronos_encoder.facts import EncoderFacts, validate_only

_PIPELINE_CLASS = "Chronos2Pipeline"


@dataclass(frozen=True, kw_only=True)
class Chronos2Facts(EncoderFacts):
    """Chronos-2's options, and which requests its pipeline can run together.

    Horizons share a batch there if they need equally many output patches.
    """

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        """Read the facts from config.json."""
        requirements = {
            "ReLU": config.get("dense_act_fn", "relu") == "relu",
            "a register token": config["chronos_config"].get("use_reg_token", False),
            **cls.patch_requirements(config),
        }
        return cls(**cls.read_sizes(config), unsupported=first_unmet(requirements))

    def option_readers(self) -> Mapping[str, Reader]:
        # Every request is answered as if it were alone, so this option changes nothing.
        return {**super().option_readers(), "predict_batches_jointly": validate_only(flag)}

    def merge_key(self, request: Request) -> Hashable:
        return self.patches(request.horizon)

    def ignores_level(self, options: Mapping[str, Any]) -> bool:
        return True

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        unrolled = {"max_output_patches": 1, "unrolled_quantiles": self.quantiles[::8]}
        return [
            (1, 70, 24, {}),
            (1, 70, 24, {}),
            (1, 70, 40, {}),
            (2, 37, 20, {}),
            (1, 30, 20, unrolled),
        ]


def is_chronos2(config: Mapping[str, Any]) -> bool:
    """Return whether a config.json is Chronos-2's.

    Amazon's earlier models have no output patches, and its later ones name another pipeline.
    """
    forecasting = config.get("chronos_config")
    has_output_patches = isinstance(forecasting, dict) and "output_patch_size" in forecasting
    pipeline_class = config.get("chronos_pipeline_class", _PIPELINE_CLASS)
    return has_output_patches and pipeline_class == _PIPELINE_CLASS
