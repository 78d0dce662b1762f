"""What the node knows about Toto without loading it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...api import InvalidRequest, ModelFacts, Request, Series
from ...api.limits import MAX_SAMPLES
from ...api.options import Reader, whole_number
from ..padding import pad_to_whole_patches


@dataclass(frozen=True, kw_only=True)
class TotoFacts(ModelFacts):
    """Toto's options and costs, and which requests its pipeline can run together.

    Inputs share a batch if they have equally many columns and patches. Padding may only fill the
    first patch, since the model would attend to a whole patch of padding.
    """

    fills_horizon: bool = True
    strategies: tuple[str, ...] = ("padded", "exact", "single")
    _pipeline_patch = f"{__package__}.patch:forecast_stacked"

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        """Read the facts from config.json."""
        return cls(patch_points=config.get("stride", 32))

    def option_readers(self) -> Mapping[str, Reader]:
        return {
            "num_samples": whole_number(1, MAX_SAMPLES),
            "samples_per_batch": whole_number(1, MAX_SAMPLES),
        }

    def check_options(self, options: Mapping[str, Any]) -> None:
        per_batch = options.get("samples_per_batch", 10)
        samples = options.get("num_samples", 0)
        if samples % per_batch:
            raise InvalidRequest(
                f"Option num_samples must be a multiple of samples_per_batch ({per_batch}), "
                f"but it is {samples}."
            )

    def passes(self, request: Request) -> tuple[int, ...]:
        (tokens,) = super().passes(request)
        return (tokens * request.options.get("num_samples", 1),)

    def runs_alone(self, request: Request) -> bool:
        # The random samples of one request would depend on the others in its batch.
        return "num_samples" in request.options

    def merge_key(self, request: Request) -> Hashable:
        return request.targets, self.patches(request.points)

    def pad(self, inputs: Sequence[Series]) -> list[Series]:
        return pad_to_whole_patches(inputs, self.patch_points)
