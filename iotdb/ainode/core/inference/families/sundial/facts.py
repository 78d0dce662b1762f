"""What the node knows about Sundial without loading it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...api import ModelFacts, Request, Series
from ...api.limits import MAX_SAMPLES
from ...api.options import Reader, flag, whole_number
from ..thuml.facts import ThumlFacts, decoder_fields

_DEFAULT_SAMPLES = 10


@dataclass(frozen=True, kw_only=True)
class SundialFacts(ThumlFacts):
    """Sundial's options and costs, and which requests its pipeline can run together.

    Only inputs of equal length share the pipeline's batch, since padding changes the answer.
    Under one seed, a shorter horizon's answer is the start of a longer one's.
    """

    gives_quantiles: bool = True
    pass_points: int
    """The points that one pass predicts."""
    sampling_steps: int
    """The Euler steps that lead from noise to a sample."""
    sampler_depth: int
    """The residual blocks of the sampler's network."""
    _pipeline_patch = f"{__package__}.patch:forecast_with_separate_noise"

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        """Read the facts from config.json."""
        output_lengths = config["output_token_lens"]
        return cls(
            **decoder_fields(config, {"one output length": len(output_lengths) == 1}),
            pass_points=output_lengths[-1],
            sampling_steps=config["num_sampling_steps"],
            sampler_depth=config["flow_loss_depth"],
        )

    def option_readers(self) -> Mapping[str, Reader]:
        return {"revin": flag, "num_samples": whole_number(1, MAX_SAMPLES)}

    @property
    def token_cost(self) -> float:
        """The products with a matrix of [width, width] that one token needs in the decoder."""
        return self.layers * self.layer_cost

    def quantiles_of(self, distribution: Series, levels: Sequence[float]) -> Series:
        """Estimate the quantiles from [..., samples, points].

        Sample k of n stands at k / (n + 1), so that a band from few samples is not too narrow.
        """
        return np.moveaxis(np.quantile(distribution, levels, axis=-2, method="weibull"), 0, -2)

    def sample_count(self, options: Mapping[str, Any]) -> int:
        """Return how many samples are drawn for each series."""
        return int(options.get("num_samples", _DEFAULT_SAMPLES))

    def sampler_work(self, options: Mapping[str, Any]) -> int:
        """Return the sampler's cost for one pass, as the number of tokens that cost the same."""
        depth = self.sampler_depth
        # A sample needs two products in each block, and one for the Euler step. The modulation,
        # which the samples share, needs three for each block and two for the final norm.
        per_step = self.sample_count(options) * (2 * depth + 1) + 3 * depth + 2
        return max(1, round(self.sampling_steps * per_step / self.token_cost))

    def passes(self, request: Request) -> tuple[int, ...]:
        later_passes = -(-request.horizon // self.pass_points) - 1
        fed_points = [request.points] + [self.pass_points] * later_passes
        sampling = self.sampler_work(request.options)
        return tuple(self.feed_work(points) + sampling for points in fed_points)

    def merge_key(self, request: Request) -> Hashable:
        return request.points

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        points = 3 * self.patch_points + 5
        few_samples = {"num_samples": 2}
        return [(1, points, 24, few_samples), (1, points, self.pass_points + 1, few_samples)]
