"""From what a model gives to the point forecast and the quantiles that were asked for."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from ...api import InvalidRequest, ModelFacts, Series
from ..request.options import ForecastOptions


class QuantileOutputs:
    """Raises InvalidRequest."""

    def __init__(self, options: ForecastOptions, facts: ModelFacts) -> None:
        self._options, self._is_median = options, bool(trained := facts.trained_levels())
        if options.mean and len(trained) == 1:
            raise InvalidRequest("This model gives only a median. Leave point out.")
        averaged = trained if options.mean else ()
        self.levels = tuple(sorted({*options.quantiles, *averaged}))
        """Those to ask the model for."""
        self._asked = [1 + self.levels.index(level) for level in options.quantiles]
        self._averaged = [1 + self.levels.index(level) for level in averaged]
        # Each quantile stands for the levels that are nearer to it than to another.
        self._edges = [0, *((low + high) / 2 for low, high in pairwise(averaged)), 1]

    def from_answer(self, answer: Series) -> Series:
        """[targets, 1 + levels, steps] -> [targets, 1 + quantiles, steps]"""
        options = self._options
        if options.bounds != (-np.inf, np.inf):
            answer = answer.clip(*options.bounds)
        if not self.levels:
            return answer
        point, bands = answer[:, :1], np.sort(answer[:, self._asked], axis=1)
        if self._is_median:
            levels = np.array(options.quantiles)[:, None]
            lowest = np.where(levels >= 0.5, point, -np.inf)
            bands = bands.clip(lowest, np.where(levels <= 0.5, point, np.inf))
        if self._averaged:
            # From the median, so that a constant stays exactly itself.
            beside = np.diff(self._edges)[:, None] * (answer[:, self._averaged] - point)
            point = (point + beside.sum(axis=1, keepdims=True)).clip(*options.bounds)
        return np.concatenate([point, bands], axis=1)
