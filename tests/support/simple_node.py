"""The three Python calls without a node, on a model that forecasts each hour's median."""

import contextlib
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from ainode_batching._client import call as client_call
from ainode_batching.client import (
    FleetError,
    FleetWarning,
    fleet_detect,
    fleet_evaluate,
    fleet_forecast,
)
from iotdb.ainode.core.inference.api import InferenceError, ModelFacts
from iotdb.ainode.core.inference.api.call import Answer
from iotdb.ainode.core.inference.api.ragged import Ragged
from iotdb.ainode.core.inference.fleet.dispatch import accept
from iotdb.ainode.core.inference.wire import frame
from iotdb.ainode.core.inference.wire.structs import ForecastRequest

DAY = 24
FACTS = {
    "daily": ModelFacts(fills_horizon=True, gives_quantiles=True, takes_covariates=True),
    "fussy": ModelFacts(fills_horizon=True, univariate=True, accepts_gaps=False),
    "labels": ModelFacts(labels_rows=True),
}


def model(call):
    """Each hour's median, with quantiles at 10 times their level's distance from a half."""
    ends = np.cumsum(call.points)
    parts = []
    failures = {}
    for number, (end, points, horizon) in enumerate(
        zip(ends, call.points, call.horizons, strict=True)
    ):
        past = call.values[: len(call.values) - call.covariates, end - points : end]
        days = np.pad(past, [(0, 0), (-points % DAY, 0)], constant_values=np.nan)
        with warnings.catch_warnings(action="ignore"):
            hours = np.nanmedian(days.reshape(len(past), -1, DAY), axis=1)
        hours = np.where(np.isnan(hours), np.nanmean(past, axis=1, keepdims=True), hours)
        point = hours[:, np.arange(horizon) % DAY] + float(call.options.get("shift", 0))
        if call.batch.future_values is not None:
            point += call.batch.future[number][0]
        levels = np.array([0.5, *call.quantiles])[:, None]
        parts.append((point[:, None] + 10 * (levels - 0.5)).reshape(-1, horizon))
        if call.model_id == "fussy" and past.min() < 0:
            failures[number] = InferenceError("It takes no negative value.")
    return Answer(Ragged.from_lengths(np.hstack(parts), call.horizons), failures)


@contextlib.contextmanager
def simple_node():
    """Sends the Python calls to the fleet's code in this process."""
    node = SimpleNamespace(cache=None, windows=0, pauses=0, version=1)

    class Connection:
        def __init__(self, *_):
            pass

        close = __init__

        def send(self, block):
            self.block = block

        def receive(self):
            try:
                accepted = accept(ForecastRequest("", self.block, 1), FACTS.__getitem__, 2880)
            except InferenceError as error:
                raise FleetError(str(error)) from None
            steps = accepted.steps
            node.held_bytes = accepted.held_bytes
            if node.cache:
                steps = node.cache.wrap(steps, lambda call: (call.options, node.version), id)
            answer = None
            try:
                while True:
                    with np.errstate(all="ignore"):
                        asked = steps.send(answer)
                        node.windows += len(asked.points) if asked else 0
                        node.pauses += not asked
                        answer = asked and model(asked)
            except StopIteration as finished:
                reply = frame.decode(finished.value.block)
                node.layout = reply.head if "outputs" in reply.head else node.layout
                return reply

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(client_call, "NodeConnection", Connection)
        warnings.simplefilter("ignore", FleetWarning)
        yield node


def wave(rows, seed=0, noise=1.0):
    hours = np.arange(rows)
    return (
        50
        + 10 * np.sin(2 * np.pi * hours / DAY)
        + np.random.default_rng(seed).normal(0, noise, rows)
    )


def table(freq="h", **series):
    return pd.concat(
        pd.DataFrame(
            {"meter": name, "time": pd.date_range("2026", periods=len(kw), freq=freq), "kw": kw}
        )
        for name, kw in series.items()
    ).reset_index(drop=True)


def hour(number):
    return pd.Timestamp("2026") + pd.Timedelta(hours=number)


def forecast(data, **more):
    defaults = {"model_id": "daily", "keys": "meter", "output_length": DAY}
    return fleet_forecast(data, **defaults | more)


def evaluate(data, models="daily", **more):
    return fleet_evaluate(data, models=models, keys="meter", **{"output_length": DAY, **more})


def detect(data, **more):
    return fleet_detect(data, **{"model_id": "daily", "keys": "meter", **more})


def alarms(result):
    return [
        (time - hour(0)) // pd.Timedelta(hours=1)
        for time in result["time"][result["is_anomaly"].fillna(False)]
    ]


def changed(kw, where, values):
    kw = kw.copy()
    kw[where] = values
    return kw
