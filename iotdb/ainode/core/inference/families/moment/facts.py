from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ...api import ModelFacts, Request
from ...api.options import Reader
from .tensors import PASS_POINTS, Tensor, wanted_tensors

_CONTEXT_POINTS = 512


@dataclass(frozen=True, kw_only=True)
class MomentFacts(ModelFacts):
    """The pipeline pads every input to 512 points itself, so any lengths share."""

    accepts_gaps: bool = False
    fills_horizon: bool = True
    strategies: tuple[str, ...] = ("padded", "exact", "single")
    tensors: tuple[Tensor, ...] = ()

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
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
        count = -(-request.horizon // PASS_POINTS)
        return (request.targets * self.input_tokens(request),) * count

    def merge_key(self, request: Request) -> Hashable:
        return request.targets
