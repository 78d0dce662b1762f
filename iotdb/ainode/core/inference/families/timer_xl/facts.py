from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ...api import ModelFacts, Request
from ...api.options import Reader, flag
from ..thuml.facts import ThumlFacts, decoder_fields


@dataclass(frozen=True, kw_only=True)
class TimerFacts(ThumlFacts):
    """Reads whole patches only. With one output head, a shorter horizon is a prefix."""

    head_points: tuple[int, ...]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        head_points = tuple(config["output_token_lens"])
        needs = {"attention_dropout 0": not config.get("attention_dropout")}
        return cls(**decoder_fields(config, needs), head_points=head_points)

    def option_readers(self) -> Mapping[str, Reader]:
        return {"revin": flag}

    def points_read(self, points: int, options: Mapping[str, Any]) -> int:
        return points - points % self.patch_points

    def head_for(self, remaining_points: int) -> int:
        """The last head before the first that would overshoot; head 0 is always allowed."""
        head = 0
        while head + 1 < len(self.head_points) and self.head_points[head + 1] <= remaining_points:
            head += 1
        return head

    def passes(self, request: Request) -> tuple[int, ...]:
        work, fed, remaining = [], request.points, request.horizon
        while remaining > 0:
            work.append(self.feed_work(fed))
            fed = self.head_points[self.head_for(remaining)]
            remaining -= fed
        return tuple(work)

    def merge_key(self, request: Request) -> Hashable:
        return request.points, request.horizon if len(self.head_points) > 1 else None

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        patch, step = self.patch_points, max(self.head_points)
        return [
            (1, 2 * patch, 24, {}),
            (1, 2 * patch, 24, {}),
            (1, 2 * patch + 5, 2 * step + 1, {}),
            (1, 5 * patch, step + 7, {}),
        ]
