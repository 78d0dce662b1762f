"""fleet_evaluate's scaled error (MASE) on tasks with published scores.

Prices are fev-bench's tasks, on the data of Lago et al.'s epftoolbox: the last 20 days, each
forecast from the 8,192 hours before it, with two covariates whose future is known. M4 hourly, by
Makridakis et al., is GIFT-Eval's task: the last 48 steps of each series.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from ainode_batching._harness.local.node import LocalNode, cached_model
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import fleet_evaluate

MODEL = "chronos2"
# fev-bench has other German covariates, so that score is chronos-forecasting's on these.
# GIFT-Eval lets Chronos-2's series share attention, which would make one depend on its batch.
PUBLISHED = {
    "BE": {"seasonal_naive": 1.0271, MODEL: 0.6470},
    "DE": {"seasonal_naive": 1.7086, MODEL: 0.6418},
    "m4_hourly": {"seasonal_naive": 1.1932, MODEL: 0.7884},
}


def hourly(frame, number=0):
    return frame.assign(id=number, time=pd.date_range("2012", periods=len(frame), freq="h"))


def task(arrays, name):
    values = arrays[name].astype(float)
    if name == "m4_hourly":
        series = enumerate(np.split(values, arrays["m4_hourly_ends"][:-1]))
        data = pd.concat(hourly(pd.DataFrame({"value": each}), number) for number, each in series)
        return data, {"output_length": 48, "backtest": 1}
    data = hourly(pd.DataFrame(values, columns=["x1", "x2", "price"]))
    return data, {"output_length": 24, "backtest": 20, "known_covariates": ["x1", "x2"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    what = "an .npz with BE and DE, each [hours, (x1, x2, price)], m4_hourly and m4_hourly_ends"
    parser.add_argument("data", type=Path, help=what)
    with (
        np.load(parser.parse_args().data) as arrays,
        tempfile.TemporaryDirectory() as home,
        LocalNode(Path(home), {MODEL: cached_model(MODEL)}) as node,
    ):
        node.load(MODEL)
        for name, published in PUBLISHED.items():
            data, arguments = task(arrays, name)
            arguments |= {"keys": "id", "context_length": 8192, "on_error": "fail"}
            result = fleet_evaluate(data, f"{LOOPBACK}:{node.port}", models=MODEL, **arguments)
            for model, score in result.groupby("model")["mase"].mean().items():
                beside = f"{published[model]} ({score / published[model] - 1:+.2%})"
                print(f"{name}, {model}: {score:.4f}, against {beside}")
