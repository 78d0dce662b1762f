"""The Python call on the real fleet logic, in this process, with models that repeat a season."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ainode_batching._client import call as client_call
from ainode_batching.client import FleetWarning, fleet_evaluate, fleet_forecast
from iotdb.ainode.core.inference.api import InferenceError, ModelFacts, Ragged
from iotdb.ainode.core.inference.api.call import Answer
from iotdb.ainode.core.inference.api.options import whole_number
from iotdb.ainode.core.inference.fleet.dispatch import accept
from iotdb.ainode.core.inference.wire import frame
from iotdb.ainode.core.inference.wire.client import Refused
from iotdb.ainode.core.inference.wire.structs import ForecastRequest, Status


@dataclass(frozen=True)
class _Facts(ModelFacts):
    option: str = "sp"

    def option_readers(self):
        return {self.option: whole_number(1, 10_000)}


FACTS = {
    "repeater": _Facts(fills_horizon=True, gives_quantiles=True, takes_covariates=True),
    "no_gaps": _Facts(fills_horizon=True, univariate=True, accepts_gaps=False, option="lag"),
    "own_pipeline": ModelFacts(fills_horizon=True),
}


def repeat_season(call):
    """The last season again, plus the first covariate's future, plus the level of a quantile."""
    season = int(call.options.get("sp", call.options.get("lag", 1)))
    forecasts = []
    for history, future in zip(call.batch.history, call.batch.future, strict=True):
        last = history[: call.batch.params.targets, -season:]
        point = last[:, np.arange(future.shape[1]) % last.shape[1]]
        if len(future):
            point = point + np.nan_to_num(future[0])
        forecasts.append([row + level for row in point for level in (0, *call.quantiles)])
    return Answer(Ragged.from_lengths(np.hstack(forecasts), call.horizons), {})


@dataclass
class RepeatingNode:
    max_horizon: int = 2880
    calls: list = field(default_factory=list)
    """The calls that reached a model."""
    refusals: list = field(default_factory=list)
    """The status code of each frame that was refused."""

    def install(self, monkeypatch):
        monkeypatch.setattr(client_call, "NodeConnection", lambda *_: _Connection(self))
        return self

    def forecast(self, data, model_id="repeater", **arguments):
        return _quietly(fleet_forecast, data, model_id=model_id, **arguments)

    def evaluate(self, data, models="repeater", **arguments):
        return _quietly(fleet_evaluate, data, models=models, **arguments)

    def accept(self, block):
        return accept(ForecastRequest("", block, 1), FACTS.__getitem__, self.max_horizon)

    def finish(self, accepted):
        answer = None
        try:
            with np.errstate(all="ignore"):
                while True:
                    if call := accepted.steps.send(answer):
                        self.calls.append(call)
                    answer = call and repeat_season(call)
        except StopIteration as finished:
            return frame.decode(finished.value.block)


class _Connection:
    def __init__(self, node):
        self._node = node

    def close(self):
        pass

    def send(self, block):
        self._block = block

    def receive(self):
        try:
            return self._node.finish(self._node.accept(self._block))
        except InferenceError as error:
            self._node.refusals.append(error.code)
            raise Refused(Status(error.code, str(error))) from None


def _quietly(function, data, **arguments):
    with warnings.catch_warnings(action="ignore", category=FleetWarning):
        keys = ["meter"] if "meter" in data else None
        return function(data, keys=keys, progress=False, **arguments)


def until(end, days, step="h", zone="Europe/Berlin"):
    """The times of the last days before a local time."""
    end = pd.Timestamp(end)
    first = (end - pd.Timedelta(days=days)).tz_localize(zone)
    return pd.date_range(first, end.tz_localize(zone), freq=step, inclusive="left")


def meters(**series):
    """Return a frame of meters. Each is (times, values), or only times, with random values."""
    frames = []
    for name, rows in series.items():
        if not isinstance(rows, tuple):
            rows = rows, np.random.default_rng(len(rows)).normal(50, 5, len(rows))
        frames.append(pd.DataFrame({"meter": name, "time": rows[0], "kw": rows[1]}))
    return pd.concat(frames, ignore_index=True)


def opening_hours(times, weekend=60.0):
    level = np.where(times.day_of_week < 5, 100.0, weekend)
    return 20 + level * ((times.hour >= 8) & (times.hour < 18))
