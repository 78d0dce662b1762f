"""Series with a working week, and models that see the week or its covariates."""

import warnings

import holidays
import numpy as np
import pandas as pd

from iotdb.ainode.core.inference.api import ModelFacts, Ragged
from iotdb.ainode.core.inference.api.call import Answer

from . import simple_node

WEEK = 168


def office(region, last_day, days=22, freq="h", zone=None, seed=0, noise=1.0, days_off=()):
    """Return an office's load through `last_day`. It is busy on the region's working days."""
    end = pd.Timestamp(last_day) + pd.Timedelta(days=1)
    start = end - pd.Timedelta(days=days)
    times = pd.date_range(start, end, freq=freq, tz=zone, inclusive="left")
    calendar = holidays.country_holidays(*region.split("-"), years=[start.year, end.year])
    is_open = {
        day: calendar.is_working_day(day) and f"{day}" not in days_off for day in set(times.date)
    }
    hump = 1 if freq == "D" else np.exp(-(((times.hour.to_numpy() - 13) / 4) ** 2))
    kw = 40 + 80 * hump * np.where([is_open[day] for day in times.date], 1, 0.1)
    kw += np.random.default_rng(seed).normal(0, noise, len(times))
    return pd.DataFrame({"meter": region, "time": times, "kw": kw})


def add_weekly_model(patch):
    """Gives the simple node the model `weekly`: each hour of the week's mean, plus a covariate."""
    other_models = simple_node.model

    def model(call):
        if call.model_id != "weekly":
            return other_models(call)
        parts = []
        for number, horizon in enumerate(call.horizons):
            past = call.batch.history[number]
            targets = past[: len(past) - call.covariates]
            effect = 0
            if call.batch.future_values is not None:
                targets = targets - past[-1]
                effect = np.nan_to_num(call.batch.future[number][-1])
            weeks = np.pad(targets, [(0, 0), (-past.shape[1] % WEEK, 0)], constant_values=np.nan)
            with warnings.catch_warnings(action="ignore"):
                hours = np.nanmean(weeks.reshape(len(targets), -1, WEEK), axis=1)
            point = np.nan_to_num(hours)[:, np.arange(horizon) % WEEK] + effect
            levels = np.array([0.5, *call.quantiles])[:, None]
            parts.append((point[:, None] + 4 * (levels - 0.5)).reshape(-1, horizon))
        return Answer(Ragged.from_lengths(np.hstack(parts), call.horizons), {})

    facts = ModelFacts(fills_horizon=True, gives_quantiles=True, takes_covariates=True)
    patch.setitem(simple_node.FACTS, "weekly", facts)
    patch.setattr(simple_node, "model", model)


def mean_error(result):
    """Return the mean absolute error of a backtest."""
    assert set(result["status"]) == {"ok"}
    return (result["kw"] - result["kw_actual"]).abs().mean()
