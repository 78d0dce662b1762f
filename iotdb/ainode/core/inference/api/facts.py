"""Describes a model's inputs, costs and batching rules, without loading it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np

from .options import Reader
from .request import Request, Series

_Method = TypeVar("_Method", bound=Callable[..., None])


def reads_only_shape(check: _Method) -> _Method:
    """Mark a `ModelFacts.check` that reads no values, so the node calls it once for each shape."""
    check.reads_only_shape = True  # type: ignore[attr-defined]
    return check


@dataclass(frozen=True)
class ModelFacts:
    """The properties of a model that the node knows without loading it.

    The node uses them to validate requests, estimate their cost and decide which may share a batch.
    The defaults describe an unknown model: any input is accepted, options stay text, and only
    identical shapes share a pass. Set fields or override methods to say more about a model.

    The methods run in the node's event loop, so keep them cheap. Instances are pickled and sent to
    the pools.
    """

    patch_points: int = 16
    """The number of points in one token, which is the unit of work."""
    min_points: int = 1
    """The length of the shortest input that the model accepts."""
    univariate: bool = False
    """Whether the model takes only one target column."""
    accepts_gaps: bool = True
    """Whether the input may hold NaN."""
    fills_horizon: bool = False
    """Whether every answer is [targets, horizon], which a pool then checks. A detector's is not."""
    strategies: tuple[str, ...] = ("exact", "single")
    """The batching strategies to try, fastest first. `single` is always the last resort."""
    token_bytes: int = 64 * 1024
    """The least activation memory to assume for a token. A pool may measure more."""
    takes_covariates: bool = False
    """Whether a request may have covariates."""
    gives_quantiles: bool = False
    """Whether a request may ask for quantiles."""
    labels_rows: bool = False
    """Whether it is a detector, whose answer is a label for each row of its input."""

    _pipeline_patch: ClassVar[str | None] = None
    """`module:function`, for a stock pipeline that needs help to run several requests in one pass.

    It takes the place of `forecast`, and is called as (pipeline, prepared, arguments, seeds).
    """

    _fills_gaps: ClassVar[bool] = False
    """Whether the model fills a gap at the end of its input by repeating the last value.

    A fleet function then leaves that gap out of the input, and forecasts across it instead.
    """

    def required_tensors(self) -> Mapping[str, tuple[int, ...]]:
        """Return the shape of each tensor that the checkpoint must hold, by name.

        A model whose checkpoint lacks one is inactive.
        """
        return {}

    def option_readers(self) -> Mapping[str, Reader] | None:
        """Return, for each of the model's options, a function from its text to its value.

        Any other option is refused. A reader raises a ValueError whose text is what it expects,
        such as "true or false". Return None to pass every option on as text.
        """
        return None

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise InvalidRequest for options that conflict."""

    def forecasts_across_gaps(self, series: Series, options: Mapping[str, Any]) -> bool:
        """Return whether missing steps may reach the model as NaN.

        Otherwise they are interpolated.
        """
        return self.accepts_gaps

    def context(self, series: Series, options: Mapping[str, Any]) -> Series:
        """Return the part of the input that the model reads.

        Override this only if that depends on the values. Otherwise `points_read` is cheaper.
        """
        points = series.shape[1]
        return series[:, points - self.points_read(points, options) :]

    def points_read(self, points: int, options: Mapping[str, Any]) -> int:
        """Return how many of the last points the model reads, for an input of this length."""
        return points

    def check(self, request: Request) -> None:
        """Raise InvalidRequest if this model cannot take the request."""

    def forecasts_jointly(self, horizon: int) -> bool:
        """Return whether one request may hold several targets. Otherwise a fleet sends one each."""
        return not self.univariate

    def check_quantiles(self, levels: Sequence[float]) -> None:
        """Raise InvalidRequest for a level that this model cannot give."""

    def trained_levels(self) -> tuple[float, ...]:
        """Return the quantile levels that the model predicts directly.

        The result is empty unless the point forecast is their median, rather than a mean.
        """
        return ()

    def quantiles_of(self, distribution: Series, levels: Sequence[float]) -> Series:
        """Compute the requested quantiles from the model's own quantiles or samples.

        `distribution` is [..., quantiles or samples, points], and the result is [..., levels,
        points].
        """
        raise NotImplementedError("this model gives no quantiles")

    def constant_targets(self, series: Series, options: Mapping[str, Any]) -> Series:
        """Return, for each target, its value if its forecast is that constant, and else NaN.

        Such a target is not left to the model, which would miss the value by a rounding error.
        An integer column would then truncate the result to the wrong number.
        """
        lows = np.fmin.reduce(series, axis=1)
        highs = np.fmax.reduce(series, axis=1)
        return np.where((lows == highs) & self._keeps_a_constant(options), lows, np.nan)

    def _keeps_a_constant(self, options: Mapping[str, Any]) -> bool:
        """Return whether the forecast of a constant input is that constant."""
        return self.ignores_level(options)

    def known_answer(self, request: Request) -> Series | None:
        """Return the answer if it is known without running the model, and else None."""
        constants = self.constant_targets(request.series, request.options)
        rows = constants.repeat(1 + len(request.quantiles))[:, None]
        return None if np.isnan(rows).any() else np.tile(rows, request.horizon)

    def patches(self, points: int) -> int:
        """Return the number of patches that hold this many points, rounded up."""
        return -(-points // self.patch_points)

    def input_tokens(self, request: Request) -> int:
        """Return the number of input tokens for one column of the request."""
        return self.patches(request.points)

    def passes(self, request: Request) -> tuple[int, ...]:
        """Return the work of each forward pass that the request needs, in tokens."""
        tokens_per_column = self.input_tokens(request) + self.patches(request.horizon)
        return (request.columns * tokens_per_column,)

    def runs_alone(self, request: Request) -> bool:
        """Return whether the request must run alone, because a batch would change its answer."""
        return False

    def merge_key(self, request: Request) -> Hashable:
        """Return the key by which the `padded` strategy groups requests.

        Requests with equal keys and options must, after `pad`, get the answers that they get alone.
        """
        return request.series.shape, request.horizon

    def pad(self, inputs: Sequence[Series]) -> list[Series]:
        """Pad inputs that have one merge key, so that the pipeline can take them together."""
        return list(inputs)

    def ignores_level(self, options: Mapping[str, Any]) -> bool:
        """Return whether adding a constant to the input only adds that constant to the answer."""
        return False

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        """Return the (targets, points, horizon, options) of each request of the self-check.

        The default has two equal shapes, and two that differ in length and horizon.
        """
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
