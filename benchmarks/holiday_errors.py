"""Measure what the argument `holidays` does to the error of day-ahead forecasts.

python benchmarks/holiday_errors.py [MODEL ...] [--load DATA.npz]

Each seeded hourly series has a working day's hump, a slow drift and noise. Offices rest on their
region's weekends and holidays, and plants never do. With --load, the series are the grid operators'
forecasts of electricity load in Lago et al.'s epftoolbox, as percentages of their means.

Every holiday on a working day is forecast from the 21 days before it, and so are the working day
after it and the one a week later. That covers 2025, or the last two years of the load.
"""

import argparse
import tempfile
from pathlib import Path

import holidays
import numpy as np
import pandas as pd

from ainode_batching._harness.local.node import LocalNode, cached_model
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import fleet_forecast

REGIONS = "DE-BY", "US", "SA"
HISTORY = pd.Timedelta(days=21)
DAY = pd.Timedelta(days=1)
TIMES = pd.date_range("2024-12-01", "2026-01-20", freq="h")
# Each load has its market, its column there, its first day and its region.
LOADS = {
    "Germany, Amprion": ("DE", 1, "2012-01-09", "DE-NW"),
    "France": ("BE", 1, "2011-01-09", "FR"),
    "Nord Pool": ("NP", 0, "2013-01-01", "NO"),
    "PJM": ("PJM", 0, "2013-01-01", "US"),
    "PJM, ComEd": ("PJM", 1, "2013-01-01", "US"),
}
SCORED_LOAD_DAYS = 730


def cut_windows(series, name, region, days):
    """Yield a series that ends on each holiday among the days, or on a working day after one."""
    calendar = holidays.country_holidays(*region.split("-"))
    days_off = [day for day in days if day in calendar and not calendar.is_weekend(day)]
    later = {
        pd.Timestamp(calendar.get_nth_working_day(day, ahead))
        for day in days_off
        for ahead in (1, 5)
    }
    for day in sorted([*days_off, *later]):
        if day <= series["time"].max():
            rows = series[series["time"].between(day - HISTORY, day + DAY, inclusive="left")]
            yield rows.assign(name=name, region=region, day=day, is_holiday=day in days_off)


def generated_windows():
    """Yield the windows of an office and of a plant in each region."""
    hump = np.exp(-(((TIMES.hour.to_numpy() - 13) / 4) ** 2))
    days = pd.date_range("2025-01-01", "2025-12-31")
    for seed, region in enumerate(REGIONS):
        rng = np.random.default_rng(seed)
        calendar = holidays.country_holidays(*region.split("-"))
        is_open = np.array([calendar.is_working_day(day) for day in TIMES.date])
        for kind, activity in ("office", np.where(is_open, 1, 0.1)), ("plant", 1):
            drift = rng.normal(0, 0.05, len(TIMES)).cumsum()
            values = 40 + drift + 80 * hump * activity + rng.normal(0, 2, len(TIMES))
            series = pd.DataFrame({"time": TIMES, "kw": values})
            yield from cut_windows(series, f"{kind} in {region}", region, days)


def load_windows(path):
    """Yield the windows of each series of electricity load."""
    with np.load(path) as arrays:
        for name, (market, column, first_day, region) in LOADS.items():
            values = arrays[market][:, column].astype(float)
            times = pd.date_range(first_day, periods=len(values), freq="h")
            series = pd.DataFrame({"time": times, "kw": 100 * values / values.mean()})
            yield from cut_windows(series, name, region, times[::24][-SCORED_LOAD_DAYS:])


def mean_errors(address, data, model, **arguments):
    """Return the mean absolute error for each series, on holidays and on the other days."""
    result = fleet_forecast(
        data,
        address,
        model_id=model,
        keys=["region", "name", "is_holiday", "day"],
        output_length=24,
        backtest=1,
        on_error="fail",
        progress=False,
        **arguments,
    )
    errors = (result["kw"] - result["kw_actual"]).abs()
    return errors.groupby([result["is_holiday"], result["name"]]).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["chronos2"], help="each as a model_id")
    load_help = "an .npz with BE, DE, NP and PJM, each [hours, (x1, x2, price)]"
    parser.add_argument("--load", type=Path, metavar="DATA.npz", help=load_help)
    options = parser.parse_args()
    models = options.models
    data = pd.concat(load_windows(options.load) if options.load else generated_windows())
    pretrained = {"chronos2", "chronos_bolt", "timesfm"}.intersection(models)
    with (
        tempfile.TemporaryDirectory() as home,
        LocalNode(Path(home), {model: cached_model(model) for model in pretrained}) as node,
    ):
        address = f"{LOOPBACK}:{node.port}"
        columns = {
            (model, label): mean_errors(address, data, model, holidays=argument)
            for model in models
            for label, argument in [("without", None), ("with", "region")]
        }
    print(pd.DataFrame(columns).round(2).to_string())
