"""What the node knows about the classic forecasters: their options, limits and costs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ...api import Request, Series
from ...api.limits import MAX_POINTS
from ...api.options import Reader, flag, one_of, whole_number
from ...batching.fitted import TOKEN_S
from .facts import ClassicFacts, Options
from .options import LONGEST_PERIOD, number, odd, orders

# ARIMA keeps about 120 bytes for each row and each pair of its states.
_MAX_ARIMA_CELLS = 8_000_000
# Finding ARIMA's starting values takes a time that grows with the cube of its states.
_MAX_ARIMA_STATES = 400
# These are the coefficient, the mean and the variance.
_AUTOREGRESSION_PARAMETERS = 3
# Our smoothing fit's time grows with the cube of the period, and statsmodels' does not.
_LONGEST_SOLVED_PERIOD = 300


@dataclass(frozen=True, kw_only=True)
class _ForecasterFacts(ClassicFacts):
    """A classic forecaster, whose cost is the estimated time of its fit.

    Fits whose time can be predicted share a step. A library's optimiser may take a hundred times as
    long as usual, so such a fit runs alone, and no other caller's answer waits for it.
    """

    # A fit has no patches, but the limit on a batch's points is divided by this to get tokens.
    # With this value, the limit allows about as long a step as it does for a network.
    patch_points: int = 512
    strategies: tuple[str, ...] = ("fitted", "single")

    def fit_seconds(self, request: Request) -> float:
        """Estimate one fit's time. A worker measures its own speed, so only the ratios matter."""
        raise NotImplementedError

    def passes(self, request: Request) -> tuple[int, ...]:
        return (math.ceil(self.fit_seconds(request) / TOKEN_S),)

    def probes(self) -> list[tuple[int, int, int, dict[str, Any]]]:
        return [(1, 32, 4, {}), (1, 32, 4, {}), (1, 25, 3, {})]

    def _keeps_a_constant(self, options: Options) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class NaiveFacts(_ForecasterFacts):
    """Repeats the last value or season, or their mean, or continues a straight line."""

    fit_function = "naive:forecast"
    fits_whole_arrays = True
    readers: ClassVar[Mapping[str, Reader]] = {
        "strategy": one_of(["last", "mean", "drift"]),
        "sp": whole_number(1, LONGEST_PERIOD),
        "window_length": whole_number(1, MAX_POINTS),
    }

    gives_quantiles: bool = True

    def conflict(self, options: Options) -> str | None:
        strategy = options.get("strategy", "last")
        period = options.get("sp", 1)
        window = options.get("window_length")
        if strategy == "drift" and period > 1:
            return "Option sp needs strategy=last or strategy=mean, but the strategy is drift."
        if window and strategy == "last":
            return (
                "Option window_length needs strategy=mean or strategy=drift, "
                "but the strategy is last."
            )
        min_window = 2 if strategy == "drift" else period
        if window and window < min_window:
            return (
                f"Option window_length must be at least {min_window} with these options, "
                f"but it is {window}."
            )
        return None

    def min_rows(self, request: Request) -> int:
        options = request.options
        strategy = options.get("strategy", "last")
        period = options.get("sp", 1)
        window = options.get("window_length", 1)
        if not request.quantiles:
            return max(period, window)
        # The band comes from past errors, so the input must be long enough to give one.
        if strategy == "drift":
            return max(window, 3)
        if strategy == "mean" and period == 1:
            return window
        return max(window, period + 1)

    def forecasts_across_gaps(self, series: Series, options: Options) -> bool:
        """Allow gaps if every phase of the season has a value. A drift takes none."""
        if options.get("strategy") == "drift":
            return False
        period = options.get("sp", 1)
        window = series[0, -options.get("window_length", series.shape[1]) :]
        known_phases = np.flatnonzero(~np.isnan(window)) % period
        return len(np.unique(known_phases)) == period

    def fit_seconds(self, request: Request) -> float:
        return 1e-8 * (request.points + request.horizon * (1 + len(request.quantiles)))


def _read_component(text: str) -> str:
    """Read the kind of a trend or a season. Python's None and SQL's NULL both switch it off."""
    names = ["add", "mul", "none", "additive", "multiplicative"]
    return "none" if text.lower() == "null" else one_of(names)(text)


@dataclass(frozen=True, kw_only=True)
class SmoothingFacts(_ForecasterFacts):
    """Exponential smoothing, with an optional trend and season."""

    fit_function = "smoothing:forecast"
    readers: ClassVar[Mapping[str, Reader]] = {
        "sp": whole_number(1, LONGEST_PERIOD),
        "seasonal": _read_component,
        "trend": _read_component,
        "damped_trend": flag,
        "smoothing_level": number(0, 1),
        "smoothing_trend": number(0, 1),
        "smoothing_seasonal": number(0, 1),
        "damping_trend": number(0, 1),
        "initialization_method": one_of(["estimated", "heuristic", "legacy-heuristic"]),
        "optimized": flag,
        "remove_bias": flag,
        "use_boxcox": flag,
        "use_brute": flag,
    }

    accepts_gaps: bool = False

    def conflict(self, options: Options) -> str | None:
        arguments = smoothing_arguments(options)
        if arguments["seasonal"] and arguments.get("sp", 1) == 1:
            return "Option seasonal needs sp, the rows in one season, such as sp=24."
        if arguments.get("damped_trend") and not arguments["trend"]:
            return "Option damped_trend needs trend=add or trend=mul."
        for name, applies, needs in [
            ("smoothing_level", True, ""),
            ("smoothing_trend", arguments["trend"], "trend=add or trend=mul"),
            ("smoothing_seasonal", arguments["seasonal"], "a season, such as sp=24"),
            ("damping_trend", arguments.get("damped_trend"), "damped_trend=true"),
        ]:
            if name in arguments and not applies:
                return f"Option {name} needs {needs}."
            if applies and name not in arguments and not arguments.get("optimized", True):
                return f"Option optimized=false needs {name}."
        return None

    def min_rows(self, request: Request) -> int:
        period = smoothing_period(request.options)
        if request.options.get("initialization_method") == "heuristic":
            # statsmodels then needs ten values of a moving average over one season.
            return max(2 * period, 10 + 2 * (period // 2))
        return 2 * period

    def runs_alone(self, request: Request) -> bool:
        return not is_level_and_season(request.options)

    def fit_seconds(self, request: Request) -> float:
        period = smoothing_period(request.options)
        if self.runs_alone(request):
            return 2e-6 * request.points * min(3 + period, 50)
        # Each trial of our own fit smooths the series, and solves for the initial season.
        trials = 50 if period == 1 else 80
        return trials * 1e-9 * (request.points * (8 + period / 2) + period**3 / 16)

    def check_values(self, series: Series, options: Options) -> None:
        multiplies = any(options.get(part, "").startswith("mul") for part in ("trend", "seasonal"))
        if (multiplies or options.get("use_boxcox")) and (lowest := series.min()) <= 0:
            raise ValueError(
                "a multiplicative trend or season, and use_boxcox, need values above zero, "
                f"but the input holds {lowest:g}."
            )


def smoothing_arguments(options: Options) -> dict[str, Any]:
    """Return the options with what they imply: a period implies a season, and damping a trend."""
    implied = {
        "seasonal": "add" if options.get("sp", 1) > 1 else None,
        "trend": "add" if options.get("damped_trend") else None,
    }
    stated = {name: None if value == "none" else value for name, value in options.items()}
    return {"use_brute": False, **implied, **stated}


def smoothing_period(options: Options) -> int:
    """Return the rows in one season, or 1 if the model has no season."""
    return options.get("sp", 1) if smoothing_arguments(options)["seasonal"] else 1


def is_level_and_season(options: Options) -> bool:
    """Return whether our own fit applies: to a level and perhaps an additive season.

    All of the model's parameters must be left to be estimated.
    """
    arguments = smoothing_arguments(options)
    return (
        arguments["seasonal"] in (None, "add", "additive")
        and smoothing_period(options) <= _LONGEST_SOLVED_PERIOD
        and arguments.get("initialization_method", "estimated") == "estimated"
        and not any(arguments.get(name) for name in ("trend", "remove_bias", "use_boxcox"))
        and options.keys().isdisjoint(["smoothing_level", "smoothing_seasonal"])
    )


@dataclass(frozen=True, kw_only=True)
class ArimaFacts(_ForecasterFacts):
    """ARIMA, with an optional season and trend."""

    fit_function = "arima:forecast"
    readers: ClassVar[Mapping[str, Reader]] = {
        "order": orders("2;1;2", p=50, d=5, q=50),
        "seasonal_order": orders("1;1;0;24", P=10, D=2, Q=10, sp=LONGEST_PERIOD),
        "trend": one_of(["n", "c", "t", "ct"]),
        "with_intercept": flag,
        "method": one_of(["lbfgs", "bfgs", "newton", "nm", "cg", "ncg", "powell"]),
        "maxiter": whole_number(1, 5000),
        "enforce_stationarity": flag,
        "enforce_invertibility": flag,
    }

    gives_quantiles: bool = True

    def conflict(self, options: Options) -> str | None:
        order, seasonal_order = arima_orders(options)
        p, _, q = order
        seasonal_p, _, seasonal_q, period = seasonal_order
        if period == 1 or (any(seasonal_order[:3]) and not period):
            return (
                "Option seasonal_order must end in the rows of one season, such as 1;1;0;24, "
                f"but it ends in {period}."
            )
        if (seasonal_p and p >= period) or (seasonal_q and q >= period):
            return f"Options order and seasonal_order both hold the lag {period}. Lower p or q."
        states = _arima_states(options)
        if states > _MAX_ARIMA_STATES:
            return (
                f"Options order and seasonal_order reach back {states} rows; the limit is "
                f"{_MAX_ARIMA_STATES}. For a long season, use stl_forecaster or holtwinters."
            )
        return None

    def min_rows(self, request: Request) -> int:
        order, seasonal_order = arima_orders(request.options)
        _, differences, _ = order
        _, seasonal_differences, _, period = seasonal_order
        return differences + seasonal_differences * period + 2

    def max_rows(self, options: Options) -> int:
        return _MAX_ARIMA_CELLS // _arima_states(options) ** 2

    def _keeps_a_constant(self, options: Options) -> bool:
        """Without an intercept, the forecast sinks to zero."""
        return "c" in arima_trend(options)

    def runs_alone(self, request: Request) -> bool:
        return not is_autoregression(request.options, request.points)

    def fit_seconds(self, request: Request) -> float:
        if self.runs_alone(request):
            return 5e-5 * request.points * _arima_states(request.options)
        return 3e-4 + 1e-7 * request.points


def is_autoregression(options: Options, known_values: int) -> bool:
    """Return whether our own fit applies: to the default, a stationary AR(1) with an intercept.

    With fewer values than parameters, the likelihood has no maximum to find.
    """
    order, seasonal_order = arima_orders(options)
    return (
        order == (1, 0, 0)
        and not any(seasonal_order[:3])
        and arima_trend(options) == "c"
        and options.get("enforce_stationarity", True)
        and options.keys().isdisjoint(["method", "maxiter"])
        and known_values >= _AUTOREGRESSION_PARAMETERS
    )


def arima_trend(options: Options) -> str:
    """Return the trend's terms. The option `trend` overrides `with_intercept`."""
    return options.get("trend", "c" if options.get("with_intercept", True) else "n")


def arima_orders(options: Options) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return (p, d, q) and (P, D, Q, sp)."""
    return options.get("order", (1, 0, 0)), options.get("seasonal_order", (0, 0, 0, 0))


def _arima_states(options: Options) -> int:
    """Return the size of the model's state, which is how many rows it reaches back."""
    order, seasonal_order = arima_orders(options)
    *seasonal, period = seasonal_order
    p, d, q = (rows + period * seasons for rows, seasons in zip(order, seasonal, strict=True))
    return max(p, q + 1) + d


@dataclass(frozen=True, kw_only=True)
class StlFacts(_ForecasterFacts):
    """Splits a series into a trend, a season and a remainder, and continues each."""

    fit_function = "stl:forecast"
    readers: ClassVar[Mapping[str, Reader]] = {
        "sp": whole_number(2, LONGEST_PERIOD),
        **dict.fromkeys(["seasonal", "trend", "low_pass"], odd),
        "robust": flag,
        **dict.fromkeys(["seasonal_deg", "trend_deg", "low_pass_deg"], whole_number(0, 1)),
        **dict.fromkeys(
            ["seasonal_jump", "trend_jump", "low_pass_jump"], whole_number(1, LONGEST_PERIOD)
        ),
        "inner_iter": whole_number(1, 100),
        "outer_iter": whole_number(0, 100),
    }

    accepts_gaps: bool = False

    def conflict(self, options: Options) -> str | None:
        for name in ("trend", "low_pass"):
            period = options.get("sp", 2)
            if options.get(name, math.inf) <= period:
                return (
                    f"Option {name} must be greater than sp ({period}), but it is {options[name]}."
                )
        return None

    def min_rows(self, request: Request) -> int:
        return request.options.get("sp", 2)

    def fit_seconds(self, request: Request) -> float:
        options = request.options
        period = options.get("sp", 2)
        robust = options.get("robust", False)
        inner_rounds = options.get("inner_iter", 2 if robust else 5)
        outer_rounds = 1 + options.get("outer_iter", 15 if robust else 0)
        # A smoother reads no more rows than there are, and the season's reads one from each season.
        lengths = {
            "seasonal": min(options.get("seasonal", 7), request.points // period),
            "trend": min(options.get("trend", 2 * period + 1), request.points),
            "low_pass": min(options.get("low_pass", period + 1), request.points),
        }
        neighbours = sum(rows / options.get(f"{name}_jump", 1) for name, rows in lengths.items())
        return 2e-4 + 3e-8 * inner_rounds * outer_rounds * request.points * (1 + neighbours)
