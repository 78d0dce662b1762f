"""Measure the accuracy that each arithmetic of the fast precision costs a model, on real series.

python benchmarks/precision.py ETTh1.csv [DEVICE] [--model MODEL]

A CPU keeps the products after a ReLU sparse and in float32. The rows marked "dense" compute them in
the narrower type too, as a GPU does.
"""

import argparse
from unittest import mock

import numpy as np
import pandas as pd

from ainode_batching._harness.local.node import cached_model
from iotdb.ainode.core.inference.api import Request
from iotdb.ainode.core.inference.families.registry import families
from iotdb.ainode.core.inference.nn.checkpoint import Setup, cpu_kernels, open_executor
from iotdb.ainode.core.inference.nn.kernels import Kernels
from iotdb.ainode.core.inference.nn.packer import ExecutorPipeline
from iotdb.ainode.core.inference.store.files import read_config
from iotdb.ainode.core.inference.worker.acceleration import FAST_SHIFTS

POINTS = 512
HORIZON = 48
WINDOWS_PER_COLUMN = 30
BATCH = 15
LEVELS = np.arange(1, 10) / 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="a CSV with a time column and then series, as ETTh1 has")
parser.add_argument("device", nargs="?", default="cpu", help="or cuda:0")
parser.add_argument("--model", default="chronos2")
arguments = parser.parse_args()
DEVICE = arguments.device
MODEL = arguments.model

columns = pd.read_csv(arguments.file, index_col=0).to_numpy(float).T
starts = np.linspace(0, columns.shape[1] - POINTS - HORIZON, WINDOWS_PER_COLUMN).astype(int)
windows = np.concatenate([columns[:, start : start + POINTS + HORIZON] for start in starts])
history, truth = np.split(windows[:, None], [POINTS], axis=2)
spread = history.std(axis=2, keepdims=True)
requests = [Request(0, MODEL, series, HORIZON, quantiles=tuple(LEVELS)) for series in history]
folder = cached_model(MODEL)
facts = families()[MODEL].read_facts(read_config(folder))


def forecast(arithmetic: str) -> np.ndarray:
    """Return the forecasts of all windows in one arithmetic."""
    setup = Setup(arithmetic, fused=DEVICE != "cpu")
    run = ExecutorPipeline(facts, open_executor(facts, folder, DEVICE, setup)).forecast
    return np.concatenate(
        [run(requests[first : first + BATCH]) for first in range(0, len(requests), BATCH)]
    )


def losses(answers: np.ndarray) -> np.ndarray:
    """Return the mean absolute error and quantile loss, in standard deviations of the history."""
    errors = (truth - answers) / spread
    pinball = np.maximum(LEVELS[:, None] * errors[:, 1:], (LEVELS[:, None] - 1) * errors[:, 1:])
    return np.array([np.abs(errors[:, 0]).mean(), 2 * pinball.mean()])


def report(name: str, answers: np.ndarray) -> None:
    """Print how these answers differ from those of float32."""
    error, loss = losses(answers) / losses(exact) - 1
    shift = (np.abs(answers - exact) / spread).max()
    print(f"{name:22} error {error:+.3%}  quantile loss {loss:+.3%}  largest shift {shift:.1e}")


exact = forecast("float32")
print("{} windows: error {:.4f}, quantile loss {:.4f}".format(len(requests), *losses(exact)))
for arithmetic in reversed(["split float16", *FAST_SHIFTS]):
    report(arithmetic, forecast(arithmetic))
    if DEVICE == "cpu":
        with mock.patch.object(cpu_kernels(), "linear_after_relu", Kernels.linear):
            report(f"{arithmetic}, dense", forecast(arithmetic))
