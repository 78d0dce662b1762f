from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .options import Reader
from .request import Request, Series


@dataclass(frozen=True)
class ModelFacts:
    """What the node knows about a model without loading it.

    The defaults describe an unknown model: any input goes, options stay text, and only identical
    shapes may share a pass. Each known architecture overrides what it can promise.
    """

    patch_points: int = 16
    min_points: int = 1
    univariate: bool = False
    accepts_gaps: bool = True
    fills_horizon: bool = False
    """Whether every answer is [targets, horizon]. A detector's is not."""
    strategies: tuple[str, ...] = ("exact", "single")
    """The strategies that apply, fastest first."""
    token_bytes: int = 64 * 1024
    """Activation memory per token, as a floor under the measured figure."""
    takes_covariates: bool = False
    gives_quantiles: bool = False
    labels_rows: bool = False
    """Whether it is a detector, whose answer is a label for each row of its input."""

    _pipeline_patch: ClassVar[str | None] = None
    """`module:function`, for a stock pipeline that needs help to run several requests in one pass.

    It takes the place of `forecast`, and is called as (pipeline, prepared, arguments, seeds).
    """

    _fills_gaps: ClassVar[bool] = False
    """Whether it would repeat the last value through a final gap. A fleet forecasts across that."""

    def required_tensors(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes, by name, of tensors that its checkpoint must hold for it to be active."""
        return {}

    def option_readers(self) -> Mapping[str, Reader] | None:
        """The model's own options. None passes every option on as text."""
        return None

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise InvalidRequest for options that conflict."""

    def forecasts_across_gaps(self, series: Series, options: Mapping[str, Any]) -> bool:
        """Whether missing steps may reach the model as NaN. If not, they are interpolated."""
        return self.accepts_gaps

    def context(self, series: Series, options: Mapping[str, Any]) -> Series:
        """The part of the input that the model reads."""
        points = series.shape[1]
        return series[:, points - self.points_read(points, options) :]

    def points_read(self, points: int, options: Mapping[str, Any]) -> int:
        """How many of an input's last points the model reads."""
        return points

    def check(self, request: Request) -> None:
        """Raise InvalidRequest for a shape that only this model refuses."""

    def forecasts_jointly(self, horizon: int) -> bool:
        """Whether one request may hold several targets. If not, a fleet sends them one by one."""
        return not self.univariate

    def check_quantiles(self, levels: Sequence[float]) -> None:
        """Raise InvalidRequest for a level that this model cannot give."""

    def trained_levels(self) -> tuple[float, ...]:
        """The quantiles that it predicts, if its point forecast is their median and not a mean."""
        return ()

    def quantiles_of(self, distribution: Series, levels: Sequence[float]) -> Series:
        """[..., the model's own quantiles or samples, points] -> [..., levels, points]."""
        raise NotImplementedError("this model gives no quantiles")

    def constant_targets(self, series: Series, options: Mapping[str, Any]) -> Series:
        """For each target, its value if it never moves and so will not, or else NaN.

        The model would miss it by a rounding error, which an integer column then truncates.
        """
        lows, highs = np.fmin.reduce(series, axis=1), np.fmax.reduce(series, axis=1)
        return np.where((lows == highs) & self._keeps_a_constant(options), lows, np.nan)

    def _keeps_a_constant(self, options: Mapping[str, Any]) -> bool:
        return self.ignores_level(options)

    def known_answer(self, request: Request) -> Series | None:
        """The answer, where it needs no model."""
        constants = self.constant_targets(request.series, request.options)
        rows = constants.repeat(1 + len(request.quantiles))[:, None]
        return None if np.isnan(rows).any() else np.tile(rows, request.horizon)

    def patches(self, points: int) -> int:
        return -(-points // self.patch_points)

    def input_tokens(self, request: Request) -> int:
        """Per target."""
        return self.patches(request.points)

    def passes(self, request: Request) -> tuple[int, ...]:
        """The work of each forward pass, in tokens."""
        return (request.columns * (self.input_tokens(request) + self.patches(request.horizon)),)

    def runs_alone(self, request: Request) -> bool:
        """Whether the host's pipeline would let batch-mates change this request's answer."""
        return False

    def merge_key(self, request: Request) -> Hashable:
        """Requests with equal keys and options give their solo answers after `pad`."""
        return request.series.shape, request.horizon

    def pad(self, inputs: Sequence[Series]) -> list[Series]:
        """Bring inputs with one merge key into a form that the pipeline takes together."""
        return list(inputs)

    def ignores_level(self, options: Mapping[str, Any]) -> bool:
        """Whether adding a constant to the input adds it to the answer, and nothing else."""
        return False

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        """(targets, points, horizon, options) of the requests that the self-check compares."""
        patch = self.patch_points
        return [
            (1, 6 * patch, 24, {}),
            (1, 6 * patch, 24, {}),
            (1, 7 * patch - 3, 20, {}),
            (1, 7 * patch - 1, 30, {}),
        ]


@dataclass(frozen=True)
class FittedFacts(ModelFacts):
    """A model with no weights, which is fitted anew for each request, on one core."""
