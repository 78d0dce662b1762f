"""Chronos-2's scaled error (MASE) on day-ahead electricity prices, from one backtest call.

The tasks are fev-bench's: the last 20 days, each forecast from the 8,192 hours before it, with two
covariates whose future is known. The data is that of Lago et al.'s epftoolbox.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from ainode_batching._harness.local.node import LocalNode, cached_model
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import fleet_forecast

MODEL, SEASON, WINDOWS = "chronos2", 24, 20
# fev-bench has other German covariates, so that score is chronos-forecasting's on these.
PUBLISHED = {"BE": 0.6470, "DE": 0.6418}


def market(name: str, columns: np.ndarray) -> pd.DataFrame:
    frame = pd.DataFrame(columns.astype(float), columns=["x1", "x2", "price"])
    return frame.assign(market=name, time=pd.date_range("2012", periods=len(frame), freq="h"))


def mase(prices: np.ndarray, result: pd.DataFrame) -> float:
    """Each window's error is scaled by that of seasonal naive on all the history before it."""
    errors = np.abs(result["price"] - result["price_actual"]).to_numpy().reshape(WINDOWS, -1)
    naive = np.abs(prices[SEASON:] - prices[:-SEASON])
    scales = [naive[: -SEASON * left].mean() for left in range(WINDOWS, 0, -1)]
    return float(np.mean(errors.mean(axis=1) / scales))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="an .npz with BE and DE, each [hours, (x1, x2, price)]"
    )
    with np.load(parser.parse_args().data) as arrays:
        data = pd.concat(market(name, arrays[name]) for name in PUBLISHED)
    with (
        tempfile.TemporaryDirectory() as home,
        LocalNode(Path(home), {MODEL: cached_model(MODEL)}) as node,
    ):
        node.load(MODEL)
        results = fleet_forecast(
            data,
            f"{LOOPBACK}:{node.port}",
            model_id=MODEL,
            keys="market",
            known_covariates=["x1", "x2"],
            output_length=SEASON,
            backtest=WINDOWS,
            context_length=8192,
            on_error="fail",
        )
    for name, result in results.groupby("market"):
        score = mase(data["price"][data["market"] == name].to_numpy(), result)
        print(
            f"{name}: {score:.4f}, against {PUBLISHED[name]} ({score / PUBLISHED[name] - 1:+.2%})"
        )
