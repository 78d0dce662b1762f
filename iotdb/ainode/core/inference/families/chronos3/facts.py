"""What the node knows about Chronos-3 without loading it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...api import Batch, ModelFacts, Request
from ...api.options import Reader, flag
from ...api.ragged import Counts
from ...nn.facts import first_unmet
from ..chronos_encoder.facts import EncoderFacts

UPSAMPLING = 4
"""How often each step of a short series is repeated."""
PREFIX_TOKENS = 3
"""A checkpoint that can read text has these before each row: two for no text, and a frame token."""
# This limit is the library's.
_LONGEST_UPSAMPLED_HISTORY = 1024

_Count = TypeVar("_Count", int, Counts)


class Switches(NamedTuple):
    """The library's options for what it does around the network, with its defaults."""

    symmetric_averaging: bool = True
    """Average with the forecast of the negated series, unless the series' lowest value is 0."""
    context_upsampling: bool = True
    """Repeat each step of a short series, if the stretched horizon still fits one pass."""
    trend_differencing: bool = False
    """For a series that trends, average with the forecast made from its differences."""
    clip_nonnegative: bool = True
    """Forecast no negative value for a series that has none."""
    snap_integers: bool = True
    """Forecast a series of whole numbers in whole numbers."""

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Switches:
        """Read the switches from a request's options."""
        return cls(**{name: options[name] for name in cls._fields if name in options})

    @property
    def max_views(self) -> int:
        """How many forms of one series the network may have to forecast."""
        return (2 if self.symmetric_averaging else 1) * (2 if self.trend_differencing else 1)


@dataclass(frozen=True, kw_only=True)
class Chronos3Facts(EncoderFacts):
    """Chronos-3's options and costs. Unlike most models, it reads a series' level."""

    has_prefix: bool
    """Whether the checkpoint was trained with text, and so has the prefix tokens."""
    prefix_skips_empty_columns: bool
    """Whether a column with no values is left out when the prefix gets its position."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelFacts:
        """Read the facts from config.json."""
        text = config.get("text_config")
        levels = config["chronos_config"]["quantiles"]
        mirrored = zip(levels, reversed(levels), strict=True)
        requirements = {
            "a register token": config["chronos_config"].get("use_reg_token", True),
            "a median": 0.5 in levels,
            "symmetric quantiles": all(math.isclose(low + high, 1) for low, high in mirrored),
            **cls.patch_requirements(config),
        }
        return cls(
            **cls.read_sizes(config),
            has_prefix=text is not None,
            prefix_skips_empty_columns=(text or {}).get("anchor_skips_unobserved_rows", True),
            unsupported=first_unmet(requirements),
        )

    @property
    def special_tokens(self) -> int:
        return 1 + (PREFIX_TOKENS if self.has_prefix else 0)

    @property
    def longest_upsampled_history(self) -> int:
        """The most steps that a history may have and still be upsampled."""
        return min(_LONGEST_UPSAMPLED_HISTORY, self.context_points // UPSAMPLING)

    def option_readers(self) -> Mapping[str, Reader]:
        return {
            **super().option_readers(),
            **dict.fromkeys(Switches._fields, flag),
            "cross_learning": _read_cross_learning,
        }

    def upsampling(self, history: _Count, horizon: _Count, options: Mapping[str, Any]) -> _Count:
        """Return how often each step is repeated, for one series or for an array of them.

        The history counts from a series' first value.
        """
        most_patches = min(self.output_patch_limit(options), self.max_output_patches)
        fits_one_pass = UPSAMPLING * horizon <= most_patches * self.patch_points
        is_short = history <= self.longest_upsampled_history
        is_upsampled = is_short & fits_one_pass & Switches.from_options(options).context_upsampling
        return 1 + (UPSAMPLING - 1) * is_upsampled

    def passes(self, request: Request) -> tuple[int, ...]:
        """Count every view that the options allow, since the values decide which are needed."""
        options = request.options
        rows = request.columns * Switches.from_options(options).max_views
        factor = self.upsampling(request.points, request.horizon, options)
        return self._passes(rows, factor * request.points, factor * request.horizon, options)

    def tokens_by_series(self, batch: Batch) -> Counts:
        options = batch.params.options
        factors = self.upsampling(np.array(batch.points), np.array(batch.horizons), options)
        return super().tokens_by_series(batch) * factors * Switches.from_options(options).max_views

    def merge_key(self, request: Request) -> Hashable:
        # Horizons with equal keys also agree on whether they allow upsampling, and on how many
        # patches they need without it.
        return self.patches(UPSAMPLING * request.horizon)

    def _keeps_a_constant(self, options: Mapping[str, Any]) -> bool:
        return True

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        quarter = len(self.quantiles) // 4
        paths = tuple(sorted({self.quantiles[quarter], self.quantiles[-1 - quarter]}))
        return [
            (1, 70, 24, {}),
            (1, 70, 24, {}),
            (2, 9, 3, {"symmetric_averaging": False}),
            (2, 20, 4, {}),
            (1, 70, 40, {"context_upsampling": False}),
            (2, 37, 20, {}),
            (1, 30, 20, {"max_output_patches": 1, "unrolled_quantiles": paths}),
        ]


def _read_cross_learning(text: str) -> None:
    if flag(text):
        raise ValueError("false, since an answer may not depend on the other series in its batch")
