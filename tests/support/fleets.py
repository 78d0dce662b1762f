"""Fleets, and a run of one through the fleet logic with a model that repeats its last value."""

import contextlib
from dataclasses import dataclass, fields, replace
from types import SimpleNamespace

import numpy as np
import pandas as pd

from iotdb.ainode.core.inference.api import Batch, ModelFacts, Params, Ragged
from iotdb.ainode.core.inference.api.call import Answer, Call
from iotdb.ainode.core.inference.api.ragged import spans
from iotdb.ainode.core.inference.fleet.dispatch import accept
from iotdb.ainode.core.inference.fleet.forecast.forecaster import Forecaster
from iotdb.ainode.core.inference.fleet.request.options import (
    ColumnSpec,
    Extent,
    ForecastOptions,
    ResampleOptions,
)
from iotdb.ainode.core.inference.fleet.request.series import SeriesRows
from iotdb.ainode.core.inference.fleet.resample.resampler import Resampler
from iotdb.ainode.core.inference.fleet.timegrid.wall_clock import Duration
from iotdb.ainode.core.inference.wire import frame
from iotdb.ainode.core.inference.wire.structs import ForecastRequest

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000
ANY_MODEL = ModelFacts(fills_horizon=True)
NO_GAPS = ModelFacts(univariate=True, accepts_gaps=False)


def ms(times, zone="UTC"):
    """Return the epoch milliseconds of one time as text, or of a DatetimeIndex."""
    if isinstance(times, str):
        return pd.Timestamp(times, tz=zone).value // 10**6
    return times.as_unit("ms").asi8


@dataclass(frozen=True)
class Fleet:
    rows: SeriesRows
    arguments: dict
    """Any fields of the columns, the extent and the options, by name."""

    def options(self, horizon):
        """Return the options for resampling, and those for forecasting."""
        unused = set(self.arguments)

        def build(kind, **parts):
            names = {field.name for field in fields(kind)} & self.arguments.keys()
            unused.difference_update(names)
            return kind(**parts, **{name: self.arguments[name] for name in names})

        shared = {"columns": build(ColumnSpec), "extent": build(Extent, horizon=horizon)}
        options = build(ResampleOptions, **shared), build(ForecastOptions, **shared)
        assert not unused, f"No option is called {unused}."
        return options


def fleet_of(*series, interval_ticks=0, interval_months=0, known=(), **arguments):
    """Build a fleet. Each series is (times, values), or only times, with values 0, 1, 2..."""
    pairs = [item if isinstance(item, tuple) else (item, range(len(item))) for item in series]
    interval = Duration(interval_ticks, interval_months)
    arguments |= {"interval": interval if any(interval) else None, "known_covariates": known}
    columns = arguments.get("targets", 1) + arguments.get("covariates", 0)
    rows = SeriesRows.from_arrays(
        np.concatenate([np.zeros(0, np.int64), *(np.array(t, np.int64) for t, _ in pairs)]),
        np.hstack([np.zeros((columns, 0)), *(np.array(v, float, ndmin=2) for _, v in pairs)]),
        np.cumsum([0, *(len(times) for times, _ in pairs)]),
    )
    return Fleet(rows, arguments)


def request_for(model, fleet, horizon=2, **options):
    """Return the `fleet_forecast` request of a fleet with only targets, and perhaps a backtest."""
    rows = fleet.rows
    backtest = fleet.arguments.get("backtest", 0)
    arguments = {"model_id": model, "output_length": horizon, "backtest": backtest}
    head = {
        "function": "fleet_forecast",
        "arguments": {name: str(value) for name, value in arguments.items()},
        "columns": [
            ["time", "TIMESTAMP"],
            *([f"v{n}", "DOUBLE"] for n in range(len(rows.values))),
        ],
        "times": {"unit": "ms"},
    }
    block = frame.encode(
        frame.Frame(rows.times.offset_array, rows.times.values, rows.values, (), head)
    )
    return ForecastRequest(model, block, 1, options=options)


def reply_to(request):
    """Return the block that a node would reply with, or raise InferenceError."""
    steps = accept(request, lambda _: ANY_MODEL, 2880).steps
    answer = None
    try:
        with np.errstate(all="ignore"):
            while True:
                asked = steps.send(answer)
                answer = asked and answer_to(asked)
    except StopIteration as finished:
        return finished.value[0]


class Job(Forecaster):
    """A forecaster with its resampler, as `fleet_forecast` runs it."""

    def __init__(self, fleet, horizon, model, max_horizon):
        resample_options, self.options = fleet.options(horizon)
        super().__init__(len(fleet.rows), self.options, model, max_horizon)
        self.resampler = Resampler(fleet.rows, resample_options, self.report)

    def steps(self, check):
        return self.forecast_all(self.resampler, check)


@dataclass
class Run:
    forecasts: SimpleNamespace
    parts: list
    numbers: list
    """The numbers of each part's windows, counted through the whole fleet."""
    job: Forecaster

    @property
    def notes(self):
        return self.job.report.notes()

    @property
    def doubts(self):
        return set(self.job.report.warnings().get("doubts", ()))

    @property
    def times(self):
        return self.forecasts.times.tolist()

    @property
    def inputs(self):
        """What the model saw of each window, with None for a gap."""
        return [
            [[None if np.isnan(value) else value for value in row] for row in window.tolist()]
            for part in self.parts
            for window in part.batch.history
        ]


def answer_to(part, failures=()):
    """The last value, plus 0.001 for each step ahead, plus the level for a quantile."""
    targets = part.values[: len(part.values) - part.covariates]
    ahead = np.concatenate([np.arange(1, horizon + 1) for horizon in part.horizons]) / 1000
    last = np.repeat(targets[:, np.cumsum(part.points) - 1], part.horizons, axis=1)
    values = np.array([row + ahead + level for row in last for level in (0, *part.quantiles)])
    return Answer(Ragged.from_lengths(values, part.horizons), dict(failures))


def turns(job, answer=answer_to):
    """Each call that the job makes with the answer that it will get, or two Nones for a pause."""
    columns = job.options.columns
    answered = None
    params = Params("m", columns.targets, columns.covariates, quantiles=job.options.quantiles)
    steps = job.steps(Call(Batch.empty(params)))
    with contextlib.suppress(StopIteration):
        while True:
            with np.errstate(all="ignore"):
                part = steps.send(answered)
                answered = part and answer(part)
            yield part, answered


def run(fleet, horizon=3, model=ANY_MODEL, max_horizon=2880, **answer):
    fleet = replace(fleet, arguments=fleet.arguments | {"details": True})
    job = Job(fleet, horizon, model, max_horizon)
    numbers = []
    store_answer = job._store_answer

    def record_and_store(values, windows, wall_order):
        numbers.append(windows.numbers)
        store_answer(values, windows, wall_order)

    job._store_answer = record_and_store
    parts = [part for part, _ in turns(job, **answer) if part]
    options = job.options
    kept = ~job.report.failed.any(axis=0)
    table = job.resampler.table
    first_rows, counts = table.series_rows()
    rows = spans(first_rows[kept], counts[kept])
    windows = table.numbers(np.flatnonzero(kept)).ravel()
    origins = table.origins[windows].repeat(table.lengths[windows])
    columns = options.columns.targets * options.columns_per_target
    forecasts = SimpleNamespace(
        times=table.times[rows],
        origins=origins if options.extent.backtest else None,
        values=job.values[..., rows].reshape(columns, len(rows)),
        row_counts=kept * counts,
        failures=job.report.statuses(),
    )
    return Run(forecasts, parts, numbers, job)
