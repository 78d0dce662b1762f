"""What the node knows about MOMENT without loading it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ...api import ModelFacts, Request
from ...api.options import Reader
from .tensors import PASS_POINTS, TensorSpec, wanted_tensors

_CONTEXT_POINTS = 512


@dataclass(frozen=True, kw_only=True)
class MomentFacts(ModelFacts):
    """MOMENT's limits and costs, and which requests its pipeline can run together.

    Inputs of any length share a batch, since the pipeline pads each to 512 points itself.
    """

    accepts_gaps: bool = False
    fills_horizon: bool = True
    strategies: tuple[str, ...] = ("padded", "exact", "single")
    tensors: tuple[TensorSpec, ...] = ()

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        """Read the facts from config.json."""
        return cls(patch_points=config.get("patch_len", 8), tensors=tuple(wanted_tensors(config)))

    def required_tensors(self) -> Mapping[str, tuple[int, ...]]:
        return dict(self.tensors)

    def option_readers(self) -> Mapping[str, Reader]:
        return {}

    def points_read(self, points: int, options: Mapping[str, Any]) -> int:
        return min(points, _CONTEXT_POINTS)

    def input_tokens(self, request: Request) -> int:
        return self.patches(_CONTEXT_POINTS)

    def passes(self, request: Request) -> tuple[int, ...]:
        pass_count = -(-request.horizon // PASS_POINTS)
        return (request.targets * self.input_tokens(request),) * pass_count

    def merge_key(self, request: Request) -> Hashable:
        return request.targets
