from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, ClassVar

import numpy as np

from ...api import Request, Series
from ...api.limits import MAX_POINTS
from ...api.options import Reader, flag, one_of, whole
from .facts import ClassicFacts, Options
from .options import LONGEST_PERIOD, number, odd, orders

# ARIMA keeps about 120 bytes for each row and each pair of its states.
_MOST_ARIMA_CELLS = 8_000_000
# Its starting values solve for every pair of states, and take their cube in time.
_MOST_ARIMA_STATES = 400


@dataclass(frozen=True, kw_only=True)
class _ForecasterFacts(ClassicFacts):
    def _keeps_a_constant(self, options: Options) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class NaiveFacts(_ForecasterFacts):
    estimator = "forecasting.naive:NaiveForecaster"
    readers: ClassVar[Mapping[str, Reader]] = {
        "strategy": one_of(["last", "mean", "drift"]),
        "sp": whole(1, LONGEST_PERIOD),
        "window_length": whole(1, MAX_POINTS),
    }

    gives_quantiles: bool = True

    def conflict(self, options: Options) -> str | None:
        strategy, period = options.get("strategy", "last"), options.get("sp", 1)
        window = options.get("window_length")
        if strategy == "drift" and period > 1:
            return "Option sp needs strategy=last or strategy=mean."
        if window and strategy == "last":
            return "Option window_length needs strategy=mean or strategy=drift."
        if window and window < (least := 2 if strategy == "drift" else period):
            return f"Option window_length must be at least {least} with these options."
        return None

    def least_points(self, request: Request) -> int:
        options = request.options
        strategy, period = options.get("strategy", "last"), options.get("sp", 1)
        window = options.get("window_length", 1)
        if not request.quantiles:
            return max(period, window)
        # The band comes from past errors, so there must be one.
        return max(
            window, 3 if strategy == "drift" else period + (strategy == "last" or period > 1)
        )

    def forecasts_across_gaps(self, series: Series, options: Options) -> bool:
        """It needs a value for each phase of the season, and for both ends of a drift."""
        if options.get("strategy") == "drift":
            return False
        period = options.get("sp", 1)
        window = series[0, -options.get("window_length", series.shape[1]) :]
        known_phases = np.flatnonzero(~np.isnan(window)) % period
        return len(np.unique(known_phases)) == period

    def own_quantiles(self, values: Series, point: Series, request: Request) -> Series | None:
        """Of seasonal means, whose errors sktime takes out of phase."""
        options = request.options
        if options.get("strategy") != "mean" or (period := options.get("sp", 1)) == 1:
            return None
        window = options.get("window_length", len(values))
        read = values[-max(window, 2 * period) :]
        seasons = np.append(np.full(-len(read) % period, np.nan), read).reshape(-1, period)
        counts = np.count_nonzero(~np.isnan(seasons), axis=0)
        squares = np.nansum((seasons - np.nanmean(seasons, axis=0)) ** 2)
        variance = squares / (counts - 1).clip(0).sum()
        # The mean of each phase is itself uncertain.
        deviation = np.sqrt(variance * (1 + period / window))
        scores = np.array([NormalDist().inv_cdf(level) for level in request.quantiles])
        return point + deviation * scores[:, None]


def _component(text: str) -> str:
    """Python's None and SQL's NULL both switch it off."""
    names = ["add", "mul", "none", "additive", "multiplicative"]
    return "none" if text.lower() == "null" else one_of(names)(text)


@dataclass(frozen=True, kw_only=True)
class SmoothingFacts(_ForecasterFacts):
    estimator = "forecasting.exp_smoothing:ExponentialSmoothing"
    readers: ClassVar[Mapping[str, Reader]] = {
        "sp": whole(1, LONGEST_PERIOD),
        "seasonal": _component,
        "trend": _component,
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

    def arguments(self, options: Options) -> dict[str, Any]:
        """The library would ignore a period without a season, so one implies the other."""
        implied = {
            "seasonal": "add" if options.get("sp", 1) > 1 else None,
            "trend": "add" if options.get("damped_trend") else None,
        }
        given = {name: None if value == "none" else value for name, value in options.items()}
        return {"use_brute": False, **implied, **given}

    def conflict(self, options: Options) -> str | None:
        given = self.arguments(options)
        if given["seasonal"] and given.get("sp", 1) == 1:
            return "Option seasonal needs sp, the rows in one season, such as sp=24."
        if given.get("damped_trend") and not given["trend"]:
            return "Option damped_trend needs trend=add or trend=mul."
        for name, applies, needs in [
            ("smoothing_level", True, ""),
            ("smoothing_trend", given["trend"], "trend=add or trend=mul"),
            ("smoothing_seasonal", given["seasonal"], "a season, such as sp=24"),
            ("damping_trend", given.get("damped_trend"), "damped_trend=true"),
        ]:
            if name in given and not applies:
                return f"Option {name} needs {needs}."
            if applies and name not in given and not given.get("optimized", True):
                return f"Option optimized=false needs {name}."
        return None

    def least_points(self, request: Request) -> int:
        given = self.arguments(request.options)
        period = given["sp"] if given["seasonal"] else 1
        heuristic = given.get("initialization_method") == "heuristic"
        return max(2 * period, heuristic * (10 + 2 * (period // 2)))

    def check_values(self, series: Series, options: Options) -> None:
        multiplies = any(options.get(part, "").startswith("mul") for part in ("trend", "seasonal"))
        if (multiplies or options.get("use_boxcox")) and (lowest := series.min()) <= 0:
            raise ValueError(
                "a multiplicative trend or season, and use_boxcox, need values above zero, "
                f"but the input holds {lowest:g}."
            )


@dataclass(frozen=True, kw_only=True)
class ArimaFacts(_ForecasterFacts):
    estimator = "forecasting.arima:ARIMA"
    readers: ClassVar[Mapping[str, Reader]] = {
        "order": orders("2;1;2", p=50, d=5, q=50),
        "seasonal_order": orders("1;1;0;24", P=10, D=2, Q=10, sp=LONGEST_PERIOD),
        "trend": one_of(["n", "c", "t", "ct"]),
        "with_intercept": flag,
        "method": one_of(["lbfgs", "bfgs", "newton", "nm", "cg", "ncg", "powell"]),
        "maxiter": whole(1, 5000),
        "enforce_stationarity": flag,
        "enforce_invertibility": flag,
    }

    gives_quantiles: bool = True

    def conflict(self, options: Options) -> str | None:
        (p, _, q), (*seasonal, period) = _arima_orders(options)
        if period == 1 or (any(seasonal) and not period):
            return "Option seasonal_order must end in the rows of one season, such as 1;1;0;24."
        if (seasonal[0] and p >= period) or (seasonal[2] and q >= period):
            return f"Options order and seasonal_order both hold the lag {period}. Lower p or q."
        if (states := _arima_states(options)) > _MOST_ARIMA_STATES:
            return (
                f"Options order and seasonal_order reach back {states} rows; the limit is "
                f"{_MOST_ARIMA_STATES}. For a long season, use stl_forecaster or holtwinters."
            )
        return None

    def least_points(self, request: Request) -> int:
        (_, differences, _), (_, seasonal_differences, _, period) = _arima_orders(request.options)
        return differences + seasonal_differences * period + 2

    def most_points(self, options: Options) -> int:
        return _MOST_ARIMA_CELLS // _arima_states(options) ** 2

    def _keeps_a_constant(self, options: Options) -> bool:
        """Without an intercept, the forecast sinks to zero."""
        return "c" in options.get("trend", "c" if options.get("with_intercept", True) else "n")


def _arima_orders(options: Options) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return options.get("order", (1, 0, 0)), options.get("seasonal_order", (0, 0, 0, 0))


def _arima_states(options: Options) -> int:
    lags, (*seasonal, period) = _arima_orders(options)
    p, d, q = (own + period * seasons for own, seasons in zip(lags, seasonal, strict=True))
    return max(p, q + 1) + d


@dataclass(frozen=True, kw_only=True)
class StlFacts(_ForecasterFacts):
    estimator = "forecasting.trend:STLForecaster"
    readers: ClassVar[Mapping[str, Reader]] = {
        "sp": whole(2, LONGEST_PERIOD),
        **dict.fromkeys(["seasonal", "trend", "low_pass"], odd),
        "robust": flag,
        **dict.fromkeys(["seasonal_deg", "trend_deg", "low_pass_deg"], whole(0, 1)),
        **dict.fromkeys(["seasonal_jump", "trend_jump", "low_pass_jump"], whole(1, LONGEST_PERIOD)),
        "inner_iter": whole(1, 100),
        "outer_iter": whole(0, 100),
    }

    accepts_gaps: bool = False

    def conflict(self, options: Options) -> str | None:
        for name in ("trend", "low_pass"):
            if options.get(name, math.inf) <= options.get("sp", 2):
                return f"Option {name} must be greater than sp."
        return None

    def least_points(self, request: Request) -> int:
        return request.options.get("sp", 2)
