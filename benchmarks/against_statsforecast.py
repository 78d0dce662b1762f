"""The classic forecasters through the Python call, against statsforecast in memory.

    against_statsforecast.py PYTHON_THAT_HAS_STATSFORECAST

Both forecast 24 steps from the same frame, which has 336 hourly rows for each series. They take
turns, after a warm-up. statsforecast runs with one job and with one for each core, and the faster
of the two counts.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ainode_batching._harness.local.fleet import sensor
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import fleet_forecast

POINTS = 336
HORIZON = 24
WARM_UP_SERIES = 2

# This program reads lines of MODEL SERIES JOBS, and prints the seconds that each forecast took.
THEIR_PROGRAM = f"""
import sys, time, warnings
import numpy as np
import pandas as pd
from statsforecast import StatsForecast, models

warnings.simplefilter("ignore")
fleet = pd.DataFrame(dict(np.load(sys.argv[1])))
for line in sys.stdin:
    model, series, jobs = line.rsplit(maxsplit=2)
    frame = fleet.iloc[: int(series) * {POINTS}]
    forecaster = StatsForecast([eval(model, vars(models))], freq="h", n_jobs=int(jobs))
    began_s = time.perf_counter()
    rows = forecaster.forecast(df=frame, h={HORIZON})
    seconds = time.perf_counter() - began_s
    assert len(rows) == int(series) * {HORIZON}
    print(seconds, flush=True)
"""


class Pair(NamedTuple):
    """Two models to compare, and how many series take each of them a second or two."""

    our_model: str
    our_options: str
    our_series: int
    their_model: str
    their_series: int


PAIRS = [
    Pair("naive_forecaster", "sp=24", 30_000, "SeasonalNaive(24)", 30_000),
    Pair("exponential_smoothing", "", 15_000, "SimpleExponentialSmoothingOptimized()", 15_000),
    Pair("holtwinters", "sp=24", 2_000, "HoltWinters(24)", 40),
    Pair("stl_forecaster", "sp=24", 600, "MSTL(24)", 120),
    Pair("arima", "", 4_000, "ARIMA((1, 0, 0))", 200),
]


def make_columns(series: int) -> dict[str, np.ndarray]:
    """Return the fleet's columns, with the names that statsforecast expects."""
    hours = np.datetime64("2026-01-01", "ns") + np.arange(POINTS) * np.timedelta64(1, "h")
    return {
        "unique_id": np.arange(series).repeat(POINTS),
        "ds": np.tile(hours, series),
        "y": np.concatenate([sensor(number, POINTS) for number in range(series)]),
    }


def our_rate(node: LocalNode, fleet: pd.DataFrame, pair: Pair, series: int) -> float:
    """Return the series a second of one `fleet_forecast`."""
    frame = fleet.iloc[: series * POINTS]
    began_s = time.perf_counter()
    rows = fleet_forecast(
        frame,
        f"{LOOPBACK}:{node.port}",
        model_id=pair.our_model,
        model_options=pair.our_options,
        keys="unique_id",
        timecol="ds",
        output_length=HORIZON,
        on_error="fail",
        progress=False,
    )
    seconds = time.perf_counter() - began_s
    assert len(rows) == series * HORIZON
    return series / seconds


def their_rate(process: subprocess.Popen, pair: Pair, series: int, jobs: int) -> float:
    """Return the series a second of one `StatsForecast.forecast`. With -1 jobs, on every core."""
    print(pair.their_model, series, jobs, file=process.stdin, flush=True)
    return series / float(process.stdout.readline())


def compare(
    node: LocalNode,
    process: subprocess.Popen,
    fleet: pd.DataFrame,
    pair: Pair,
    arguments: argparse.Namespace,
) -> None:
    """Print the median rates, and their ratio."""
    our_series = max(WARM_UP_SERIES, int(pair.our_series * arguments.scale))
    their_series = max(WARM_UP_SERIES, int(pair.their_series * arguments.scale))
    node.load(pair.our_model)
    our_rate(node, fleet, pair, our_series)
    their_rate(process, pair, WARM_UP_SERIES, 1)
    turns = [
        partial(our_rate, node, fleet, pair, our_series),
        partial(their_rate, process, pair, their_series, 1),
        partial(their_rate, process, pair, their_series, -1),
    ]
    rounds = [[turn() for turn in turns] for _ in range(arguments.rounds)]
    ours, one_job, all_jobs = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{pair.our_model}({pair.our_options}): {ours:,.0f} series/s. {pair.their_model}: "
        f"{one_job:,.0f} in one job, {all_jobs:,.0f} on all cores. "
        f"Ratio {ours / max(one_job, all_jobs):.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has statsforecast")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the fleets' sizes")
    parser.add_argument("--models", nargs="+", default=[pair.our_model for pair in PAIRS])
    arguments = parser.parse_args()
    pairs = [pair for pair in PAIRS if pair.our_model in arguments.models]
    most_series = int(arguments.scale * max(pair.our_series for pair in pairs))
    columns = make_columns(max(WARM_UP_SERIES, most_series))
    fleet = pd.DataFrame(columns)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "fleet.npz"
        np.savez(file, **columns)
        command = [arguments.python, "-c", THEIR_PROGRAM, str(file)]
        pipe = subprocess.PIPE
        with (
            subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process,
            LocalNode(Path(scratch) / "home", {}) as node,
        ):
            for pair in pairs:
                compare(node, process, fleet, pair, arguments)


if __name__ == "__main__":
    main()
