"""Readers for the classic models' options, and the names that must not be ignored."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable

from ...api.options import whole

LONGEST_PERIOD = 5000

ESTIMATOR_ARGUMENTS = frozenset(
    re.findall(
        r"\w+",
        """
        algorithm alpha concentrate_scale covariance_type covars_prior covars_weight damped_trend
        damping_trend enforce_invertibility enforce_stationarity forecaster_resid
        forecaster_seasonal forecaster_trend hamilton_representation implementation init_params
        initial_level initial_seasonal initial_trend initialization_method inner_iter k
        knn_algorithm low_pass low_pass_deg low_pass_jump maxiter means_prior means_weight
        measurement_error method min_covar minimize_kwargs mle_regression n_components n_iter n_mix
        optimized order out_of_sample_size outer_iter outlier_tail p params random_state
        remove_bias robust scoring scoring_args seasonal seasonal_deg seasonal_jump seasonal_order
        simple_differencing size_threshold smoothing_level smoothing_seasonal smoothing_trend sp
        start_params startprob_prior strategy time_varying_regression tol transmat_prior trend
        trend_deg trend_jump use_boxcox use_brute weights_prior window_length with_intercept
        m period season_length seasonal_period seasonal_periods
        """,
    )
)
"""What changes the answer of one of the estimators, and other libraries' names for `sp`.

Whoever gives one expects it to count, so a model that does not take it refuses it.
"""


def number(lowest: float, highest: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        with contextlib.suppress(ValueError):
            if lowest <= float(text) <= highest:
                return float(text)
        raise ValueError(f"a number from {lowest:g} to {highest:g}")

    return read


def odd(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (value := whole(3, 2 * LONGEST_PERIOD + 1)(text)) % 2:
            return value
    raise ValueError(f"an odd number from 3 to {2 * LONGEST_PERIOD + 1}")


def orders(example: str, **highest: int) -> Callable[[str], tuple[int, ...]]:
    """Whole numbers from zero, one for each keyword."""

    def read(text: str) -> tuple[int, ...]:
        # FORECAST splits its options at commas, so other separators must work too.
        words = re.findall(r"[^\s,;|\[\]()]+", text)
        with contextlib.suppress(ValueError):
            pairs = zip(words, highest.values(), strict=True)
            return tuple(whole(0, most)(word) for word, most in pairs)
        raise ValueError(
            f"the whole numbers {';'.join(highest)} with semicolons between them, "
            f"such as {example}, and at most {';'.join(map(str, highest.values()))}"
        )

    return read
