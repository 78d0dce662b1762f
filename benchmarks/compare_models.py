"""Compare the models in one node: their error on tasks with published scores, rate and memory.

python benchmarks/compare_models.py DATA.npz

Prices are fev-bench's tasks, on the data of Lago et al.'s epftoolbox: the last 20 days, each
forecast from the 8,192 hours before it, with two covariates whose future is known. M4 hourly, by
Makridakis et al., is GIFT-Eval's task: the last 48 steps of each series.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from ainode_batching._harness.bench.workloads import MIXES, as_frame, first_orders
from ainode_batching._harness.local.node import LocalNode, cached_model
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import fleet_evaluate, fleet_forecast

# Each model maps to the number of series that it forecasts in a few seconds on two cores.
MODELS = {"chronos2": 400, "timesfm": 130, "chronos_bolt": 1600}
TASKS = "BE", "DE", "m4_hourly"
ROUNDS = 7


def hourly(frame, number=0):
    """Return the frame with hourly times and a series id added."""
    return frame.assign(id=number, time=pd.date_range("2012", periods=len(frame), freq="h"))


def task(arrays, name):
    """Return a task's data, and the arguments of `fleet_evaluate` that define it."""
    values = arrays[name].astype(float)
    if name == "m4_hourly":
        series = enumerate(np.split(values, arrays["m4_hourly_ends"][:-1]))
        data = pd.concat(hourly(pd.DataFrame({"value": part}), number) for number, part in series)
        return data, {"output_length": 48, "backtest": 1}
    data = hourly(pd.DataFrame(values, columns=["x1", "x2", "price"]))
    return data, {"output_length": 24, "backtest": 20, "known_covariates": ["x1", "x2"]}


def scores(address, arrays, name):
    """Return each model's mean MASE on one task."""
    data, arguments = task(arrays, name)
    arguments |= {"keys": "id", "context_length": 8192, "on_error": "fail", "progress": False}
    result = fleet_evaluate(data, address, models=list(MODELS), **arguments)
    return result.groupby("model")["mase"].mean()


def rates(address):
    """Return the table's columns of rates: medians of rounds in which the models take turns."""
    fleets = {
        model: as_frame(first_orders(MIXES["fleet"], count)) for model, count in MODELS.items()
    }

    def rate(model):
        began_s = time.perf_counter()
        arguments = {"keys": "id", "output_length": 24, "on_error": "fail", "progress": False}
        fleet_forecast(fleets[model], address, model_id=model, **arguments)
        return MODELS[model] / (time.perf_counter() - began_s)

    rounds = [{model: rate(model) for model in MODELS} for _ in range(ROUNDS)]
    return {
        "series/s": {
            model: statistics.median(round_rates[model] for round_rates in rounds)
            for model in MODELS
        },
        "to chronos2": {
            model: statistics.median(
                round_rates[model] / round_rates["chronos2"] for round_rates in rounds
            )
            for model in MODELS
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    data_help = (
        "an .npz with BE and DE, each [hours, (x1, x2, price)], m4_hourly and m4_hourly_ends"
    )
    parser.add_argument("data", type=Path, help=data_help)
    options = parser.parse_args()
    with (
        np.load(options.data) as arrays,
        tempfile.TemporaryDirectory() as home,
        LocalNode(Path(home), {model: cached_model(model) for model in MODELS}) as node,
    ):
        for model in MODELS:
            node.load(model)
        address = f"{LOOPBACK}:{node.port}"
        columns = rates(address)
        columns["MiB"] = {
            model: node.metric("memory_bytes", model=model) / 2**20 for model in MODELS
        }
        table = pd.DataFrame(columns | {name: scores(address, arrays, name) for name in TASKS})
    print(table.round(4).to_string())
