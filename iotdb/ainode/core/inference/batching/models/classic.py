from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...api import ModelFacts, Request
from ...api.options import Reader


@dataclass(frozen=True, kw_only=True)
class ClassicFacts(ModelFacts):
    """The sktime forecasters and detectors, which are fitted anew for each request."""

    patch_points: int = 1
    univariate: bool = True
    strategies: tuple[str, ...] = ("single",)

    def option_readers(self) -> Mapping[str, Reader]:
        return {}

    def passes(self, request: Request) -> tuple[int, ...]:
        return (1,)
