"""Compare a blend with its members in one node: the scaled error (MASE), and the cost.

python benchmarks/blend_scores.py DATA.npz ETTh1.csv [--only PART ...]

M4 hourly and the prices are the tasks of compare_models.py. On ETTh1, by Zhou et al., each of the
seven columns is a series, whose last 20 days are forecast one by one. The cost is the time that
fleet_forecast takes for some of the M4 series.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from compare_models import hourly, task

from ainode_batching._harness.local.node import LocalNode, cached_model
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import fleet_evaluate, fleet_forecast

PRETRAINED = "chronos2", "timesfm"
NAIVE = "seasonal_naive"
BLEND = " + ".join([*PRETRAINED, NAIVE])
PARTS = "cost", "m4_hourly", "ETTh1", "BE", "DE", "NP", "PJM"
SERIES_FOR_THE_COST = 32
ARGUMENTS = {"keys": "id", "on_error": "fail", "progress": False}


def scores(address, data, arguments):
    """Return the mean MASE of the blend and of each member."""
    result = fleet_evaluate(data, address, models=[*PRETRAINED, BLEND], **ARGUMENTS, **arguments)
    return result.groupby("model", sort=False)["mase"].mean()


def series_a_second(address, data):
    """Return the rate of the blend and of each member."""
    data = data[data["id"] < SERIES_FOR_THE_COST]
    rates = {}
    for model in *PRETRAINED, BLEND, NAIVE:
        # The first call warms the model up.
        for rows in data[data["id"] == 0], data:
            began_s = time.perf_counter()
            fleet_forecast(rows, address, model_id=model, output_length=48, **ARGUMENTS)
        rates[model] = SERIES_FOR_THE_COST / (time.perf_counter() - began_s)
    return pd.Series(rates)


def measure(address, arrays, ett_file, part):
    """Return the rates or the scores of one of `PARTS`."""
    if part == "cost":
        return series_a_second(address, task(arrays, "m4_hourly")[0])
    if part == "ETTh1":
        columns = pd.read_csv(ett_file, index_col="date").items()
        data = pd.concat(hourly(values.to_frame("value"), name) for name, values in columns)
        return scores(address, data, {"output_length": 24, "backtest": 20})
    data, arguments = task(arrays, part)
    return scores(address, data, arguments | {"context_length": 8192})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="as for compare_models.py, with NP and PJM too")
    parser.add_argument("ett", type=Path, help="ETTh1.csv")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    with (
        np.load(options.data) as arrays,
        tempfile.TemporaryDirectory() as home,
        LocalNode(Path(home), {model: cached_model(model) for model in PRETRAINED}) as node,
    ):
        for part in options.only:
            column = measure(f"{LOOPBACK}:{node.port}", arrays, options.ett, part)
            unit = "series/s" if part == "cost" else "MASE"
            print(f"{part}, {unit}\n{column.round(4).to_string(header=False)}\n", flush=True)
