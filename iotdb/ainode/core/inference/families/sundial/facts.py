from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...api import ModelFacts, Request, Series
from ...api.limits import MAX_SAMPLES
from ...api.options import Reader, flag, whole
from ..thuml.facts import ThumlFacts, decoder_fields


@dataclass(frozen=True, kw_only=True)
class SundialFacts(ThumlFacts):
    """Any padding changes the answer. Under one seed, a shorter horizon is a prefix."""

    gives_quantiles: bool = True
    step_points: int
    sampling_steps: int
    sampler_depth: int
    _pipeline_patch = f"{__package__}.patch:forecast_with_own_noise"

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        outputs = config["output_token_lens"]
        return cls(
            **decoder_fields(config, {"one output length": len(outputs) == 1}),
            step_points=outputs[-1],
            sampling_steps=config["num_sampling_steps"],
            sampler_depth=config["flow_loss_depth"],
        )

    def option_readers(self) -> Mapping[str, Reader]:
        return {"revin": flag, "num_samples": whole(1, MAX_SAMPLES)}

    @property
    def token_cost(self) -> float:
        return self.layers * self.layer_cost

    def quantiles_of(self, distribution: Series, levels: Sequence[float]) -> Series:
        """Sample k of n stands at k / (n + 1), so that a band of few samples is not too narrow."""
        return np.moveaxis(np.quantile(distribution, levels, axis=-2, method="weibull"), 0, -2)

    def samples(self, options: Mapping[str, Any]) -> int:
        return int(options.get("num_samples", 10))

    def sampler_work(self, options: Mapping[str, Any]) -> int:
        """The sampler's arithmetic for one pass, as a number of tokens that cost the same."""
        depth = self.sampler_depth
        per_step = self.samples(options) * (2 * depth + 1) + 3 * depth + 2
        return max(1, round(self.sampling_steps * per_step / self.token_cost))

    def passes(self, request: Request) -> tuple[int, ...]:
        later = -(-request.horizon // self.step_points) - 1
        fed = [request.points] + [self.step_points] * later
        return tuple(self.feed_work(points) + self.sampler_work(request.options) for points in fed)

    def merge_key(self, request: Request) -> Hashable:
        return request.points

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        patch, few = self.patch_points, {"num_samples": 2}
        return [(1, 3 * patch + 5, 24, few), (1, 3 * patch + 5, self.step_points + 1, few)]
