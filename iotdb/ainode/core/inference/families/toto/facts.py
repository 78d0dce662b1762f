from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...api import InvalidRequest, ModelFacts, Request, Series
from ...api.limits import MAX_SAMPLES
from ...api.options import Reader, whole
from ..padding import left_pad


@dataclass(frozen=True, kw_only=True)
class TotoFacts(ModelFacts):
    """Gaps may fill the first patch. A whole padded patch would be attended to."""

    fills_horizon: bool = True
    strategies: tuple[str, ...] = ("padded", "exact", "single")
    _pipeline_patch = f"{__package__}.patch:forecast_stacked"

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        return cls(patch_points=config.get("stride", 32))

    def option_readers(self) -> Mapping[str, Reader]:
        return {"num_samples": whole(1, MAX_SAMPLES), "samples_per_batch": whole(1, MAX_SAMPLES)}

    def check_options(self, options: Mapping[str, Any]) -> None:
        per_batch = options.get("samples_per_batch", 10)
        if options.get("num_samples", 0) % per_batch:
            raise InvalidRequest(
                f"Option num_samples must be a multiple of samples_per_batch ({per_batch})."
            )

    def passes(self, request: Request) -> tuple[int, ...]:
        return (super().passes(request)[0] * request.options.get("num_samples", 1),)

    def runs_alone(self, request: Request) -> bool:
        return "num_samples" in request.options

    def merge_key(self, request: Request) -> Hashable:
        return request.targets, self.patches(request.points)

    def pad(self, inputs: Sequence[Series]) -> list[Series]:
        return [left_pad(x, self.patches(x.shape[1]) * self.patch_points) for x in inputs]
