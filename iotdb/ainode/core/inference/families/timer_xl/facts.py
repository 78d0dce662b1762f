"""What the node knows about Timer-XL without loading it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ...api import ModelFacts, Request
from ...api.options import Reader, flag
from ..thuml.facts import ThumlFacts, decoder_fields


@dataclass(frozen=True, kw_only=True)
class TimerFacts(ThumlFacts):
    """Timer-XL's options and costs, and which requests its pipeline can run together.

    It reads whole patches only, and drops the oldest points that are left over. With one output
    head, a shorter horizon's answer is the start of a longer one's.
    """

    head_points: tuple[int, ...]
    """The points that each output head predicts."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        """Read the facts from config.json."""
        head_points = tuple(config["output_token_lens"])
        requirements = {"attention_dropout 0": not config.get("attention_dropout")}
        return cls(**decoder_fields(config, requirements), head_points=head_points)

    def option_readers(self) -> Mapping[str, Reader]:
        return {"revin": flag}

    def points_read(self, points: int, options: Mapping[str, Any]) -> int:
        return points - points % self.patch_points

    def choose_head(self, remaining_points: int) -> int:
        """Return the index of the last head before the first that would overshoot, or 0."""
        head = 0
        while head + 1 < len(self.head_points) and self.head_points[head + 1] <= remaining_points:
            head += 1
        return head

    def passes(self, request: Request) -> tuple[int, ...]:
        tokens_by_pass = []
        fed_points = request.points
        remaining = request.horizon
        while remaining > 0:
            tokens_by_pass.append(self.feed_work(fed_points))
            fed_points = self.head_points[self.choose_head(remaining)]
            remaining -= fed_points
        return tuple(tokens_by_pass)

    def merge_key(self, request: Request) -> Hashable:
        # With several heads, the horizon decides which of them are used.
        horizon = request.horizon if len(self.head_points) > 1 else None
        return request.points, horizon

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        patch = self.patch_points
        step = max(self.head_points)
        return [
            (1, 2 * patch, 24, {}),
            (1, 2 * patch, 24, {}),
            (1, 2 * patch + 5, 2 * step + 1, {}),
            (1, 5 * patch, step + 7, {}),
        ]
