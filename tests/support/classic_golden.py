"""The classic models' golden cases: their inputs and options, and the recorded answers.

`python -m support.classic_golden`, run in tests/, records the answers of the code that is checked
out. tests/data/golden/README.md says which code gave the ones in the repository.
"""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from iotdb.ainode.core.inference.api import InvalidRequest
from iotdb.ainode.core.inference.families.classic import FACTS

from .classic import admitted, answer

FILE = Path(__file__).parent.parent / "data" / "golden" / "classic.npz"
HORIZON = 26
LEVELS = (0.9, 0.025, 0.5)

_SMOOTHING = [
    "sp=24",
    "sp=7 seasonal=additive",
    "sp=24 seasonal=none",
    "sp=24 use_brute=true",
    "sp=12 seasonal=mul",
    "trend=add",
    "trend=mul",
    "sp=12 trend=add",
    "damped_trend=true",
    "damped_trend=true damping_trend=0.9 smoothing_trend=0.1",
    "smoothing_level=0.4",
    "sp=12 smoothing_seasonal=0.2",
    "sp=12 optimized=false smoothing_level=0.5 smoothing_seasonal=0.1",
    "sp=12 initialization_method=heuristic",
    "sp=12 initialization_method=legacy-heuristic",
    "initialization_method=estimated",
    "remove_bias=true",
    "use_boxcox=true",
    "trend=add use_brute=true",
]
_HMM = [
    "n_components=3",
    *(f"n_components=2 covariance_type={kind}" for kind in ("spherical", "full", "tied")),
    "n_components=3 algorithm=map",
    "n_components=3 min_covar=5 n_iter=2",
    "n_components=3 n_iter=30 tol=5",
    "n_components=3 random_state=7",
    "n_components=3 seed=7",
]
# By model. The first two of each are recorded on every input, and the others on two.
OPTIONS = {
    "naive_forecaster": [
        "",
        "sp=24",
        "sp=7",
        "strategy=mean",
        "strategy=mean sp=24",
        "strategy=mean window_length=10",
        "strategy=mean sp=7 window_length=10",
        "strategy=mean sp=7 window_length=30",
        "strategy=drift",
        "strategy=drift window_length=10",
    ],
    "holtwinters": ["", *_SMOOTHING],
    "exponential_smoothing": ["", "sp=4"],
    "stl_forecaster": [
        "",
        "sp=24",
        "sp=7 seasonal=11 trend=15 low_pass=9",
        "sp=24 robust=true",
        "sp=12 seasonal_deg=0 trend_deg=0 low_pass_deg=0",
        "sp=12 seasonal_jump=2 trend_jump=3 low_pass_jump=4",
        "sp=12 inner_iter=1 outer_iter=2",
    ],
    "arima": [
        "",
        "order=0;1;1",
        "order=3;0;0",
        "order=0;0;0",
        "order=1;0;1",
        "order=2;1;2",
        "order=1;1;0",
        "seasonal_order=1;0;0;6",
        "seasonal_order=1;1;0;6",
        *(f"trend={trend}" for trend in ("c", "n", "t", "ct")),
        "with_intercept=false",
        "enforce_stationarity=false",
        "order=0;1;1 enforce_invertibility=false",
        *(f"method={name}" for name in ("bfgs", "newton", "nm", "cg", "ncg", "powell")),
        "maxiter=2",
    ],
    "gaussian_hmm": ["", "n_components=2", *_HMM],
    "gmm_hmm": ["", "n_components=2 n_mix=2", *_HMM],
    "stray": [
        "",
        "k=3 alpha=0.3",
        "k=1",
        "p=0.1 alpha=0.5",
        "p=1 alpha=0.5",
        "p=0",
        "size_threshold=5",
        "outlier_tail=min alpha=0.2",
        *(f"knn_algorithm={name}" for name in ("kd_tree", "ball_tree", "auto")),
    ],
}


@dataclass(frozen=True)
class Case:
    model: str
    options: str
    input_name: str

    def __str__(self):
        return f"{self.model}({self.options}) on {self.input_name}"

    @property
    def series(self):
        return recorded()[self.input_name]

    @property
    def expected(self):
        """A row of labels, or one of forecasts and one for each level. Empty if it was refused."""
        return recorded()[str(self)]


def cases(model, options):
    """Return a case for each input. The naive forecaster is cheap, so it always gets all inputs."""
    everywhere = model == "naive_forecaster" or options in OPTIONS[model][:2]
    usual = ["daily", "spiked"] if FACTS[model].labels_rows else ["daily", "walk"]
    return [Case(model, options, name) for name in (_inputs() if everywhere else usual)]


@functools.cache
def recorded():
    with np.load(FILE) as saved:
        return dict(saved)


def outcome(model, options, series):
    """What a caller gets, with quantiles where the model has them. Empty for an error."""
    facts = FACTS[model]
    try:
        levels = LEVELS if facts.gives_quantiles else ()
        request = admitted(model, options, series, levels, HORIZON)
        result = facts.known_answer(request)
        if result is None:
            result = answer(request)
    except (InvalidRequest, ValueError):
        return np.empty(0)
    return result if np.isfinite(result).all() else np.empty(0)


@functools.cache
def _inputs():
    rng = np.random.default_rng(34)
    time = np.arange(130)
    shifting_cycle = (3 + time / 40) * np.sin(2 * np.pi * time / 24 + time / 150)
    daily = 40 + shifting_cycle + np.cumsum(rng.normal(0, 0.2, 130)) + rng.normal(0, 0.4, 130)
    spiked = daily.copy()
    spiked[[20, 77, 78]] += [30, -25, -24]
    gappy = spiked.copy()
    gappy[[0, 9, 50, 51, 52, 110, 127]] = np.nan
    inputs = {
        "daily": daily,
        "walk": 200 + np.cumsum(rng.normal(0.3, 2, 97)),
        "noise": rng.normal(0, 1, 72),
        "counts": rng.poisson(0.7, 100),
        "spiked": spiked,
        "large": 1e6 + 1e3 * daily,
        "gappy": gappy,
        "gap at the end": np.append(daily[:70], [np.nan, np.nan]),
        "short": daily[:9],
        "two rows": daily[:2],
        "constant": np.full(50, 60),
        "two columns": np.stack([daily[:50], spiked[:50]]),
    }
    return {name: np.round(values.astype(float), 3) for name, values in inputs.items()}


if __name__ == "__main__":
    inputs = _inputs()
    answers = {
        str(case): outcome(model, options, inputs[case.input_name])
        for model in OPTIONS
        for options in OPTIONS[model]
        for case in cases(model, options)
    }
    np.savez_compressed(FILE, **inputs, **answers)
