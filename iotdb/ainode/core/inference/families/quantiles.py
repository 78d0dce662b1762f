"""The facts that all models with a fixed set of quantile levels share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..api import InvalidRequest, Series
from ..api.limits import MAX_POINTS
from ..api.options import Reader, whole_number
from ..nn.facts import PackableFacts


@dataclass(frozen=True, kw_only=True)
class QuantileFacts(PackableFacts):
    """A model that reads a limited context, and predicts a fixed set of quantiles."""

    gives_quantiles: bool = True
    context_points: int
    """The most input points that the model reads."""
    quantiles: tuple[float, ...]
    """The levels that it was trained on, in rising order."""

    def option_readers(self) -> Mapping[str, Reader]:
        return {"context_length": whole_number(1, MAX_POINTS)}

    def points_read(self, points: int, options: Mapping[str, Any]) -> int:
        return min(points, options.get("context_length", points), self.context_points)

    def check_quantiles(self, levels: Sequence[float]) -> None:
        lowest, highest = self.quantiles[0], self.quantiles[-1]
        if not all(lowest <= level <= highest for level in levels):
            asked = ", ".join(f"{level:g}" for level in levels)
            raise InvalidRequest(
                f"This model gives quantiles from {lowest:g} to {highest:g} only. "
                f"The request asks for {asked}. Choose levels within that range."
            )

    def trained_levels(self) -> tuple[float, ...]:
        return self.quantiles if 0.5 in self.quantiles else ()

    def quantiles_of(self, distribution: Series, levels: Sequence[float]) -> Series:
        """Interpolate linearly between the levels that the model was trained on."""
        positions = np.interp(levels, self.quantiles, np.arange(len(self.quantiles)))
        below = distribution[..., np.floor(positions).astype(int), :]
        above = distribution[..., np.ceil(positions).astype(int), :]
        return below + (positions % 1)[:, None] * (above - below)

    def outputs_of(self, distribution: Series, levels: Sequence[float]) -> Series:
        """Return an answer's rows: the point forecast, and then the quantiles at `levels`.

        `distribution` is [..., the model's levels, points], and the result is
        [..., 1 + len(levels), points].
        """
        if 0.5 in self.quantiles:
            point = distribution[..., [self.quantiles.index(0.5)], :]
        else:
            point = distribution.mean(axis=-2, keepdims=True)
        if not levels:
            return point
        return np.concatenate([point, self.quantiles_of(distribution, levels)], axis=-2)
