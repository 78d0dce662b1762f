"""fleet_detect on files of the Numenta Anomaly Benchmark, on noise, and when it is run again.

The score is NAB's standard one: 0 for a detector that never fires, and 100 for a perfect one.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from ainode_batching._harness.local.node import LocalNode, cached_model
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import FleetWarning, fleet_detect

MODEL, LEVELS = "chronos2", ("low", "medium", "high")
FALSE_ALARM_COST, DAY, WINDOW = 0.11, 288, 16


def worth(position):
    """Of an alarm this many windows after a window's end, or before it."""
    return -1.0 if position > 3 else 2 / (1 + np.exp(5 * position)) - 1


def tally(alarms, rows, windows):
    """One file's raw score, the anomalies found, the false alarms and the rows that count."""
    unscored = min(rows * 15 // 100, 750)
    earliest, cost, false = {}, 0.0, 0
    for row in alarms[alarms >= unscored]:
        first, last = max((each for each in windows if each[0] <= row), default=(-2, -1))
        if row <= last:
            earliest.setdefault(first, worth((row - last - 1) / (last - first + 1)) / worth(-1))
        else:
            cost += FALSE_ALARM_COST * (worth((row - last) / (last - first)) if first >= 0 else -1)
            false += 1
    missed = sum(last >= unscored for _, last in windows) - len(earliest)
    return sum(earliest.values()) + cost - missed, len(earliest), false, rows - unscored


def on_nab(detect, arrays, level):
    totals, anomalies = np.zeros(4), 0
    for name in sorted({key.rpartition(":")[0] for key in arrays}):
        times, values, windows = (arrays[f"{name}:{n}"] for n in ("times", "values", "windows"))
        result = detect(pd.DataFrame({"time": times, "value": values}), sensitivity=level)
        alarms = result["time"][result["is_anomaly"].fillna(False)].to_numpy(times.dtype)
        # A row may lie up to half a step before its slot. Its alarm counts for no earlier row.
        totals += tally(times.searchsorted(alarms), len(times), [*map(tuple, windows)])
        anomalies += len(windows)
    raw, found, false, rows = totals
    print(
        f"NAB, {level}: {50 * (raw + anomalies) / anomalies:.1f}. It found {found:.0f} of "
        f"{anomalies}, with {false:.0f} false alarms in {rows:,.0f} rows"
    )


def noisy_waves(seed, series, rows, day):
    noise = np.random.default_rng(seed).normal(size=(series, rows))
    values = 10 * np.sin(2 * np.pi * np.arange(rows) / day) + noise
    times = pd.date_range("2026", periods=rows, freq=pd.Timedelta(days=1) / day)
    columns = {"id": np.arange(series).repeat(rows), "time": np.tile(times, series)}
    return pd.DataFrame({**columns, "value": values.ravel()})


def on_noise(detect, level):
    fleets = noisy_waves(1, 5, 14 * DAY, DAY), noisy_waves(2, 30, 28 * 24, 24)
    alarms = pd.concat(detect(each, keys="id", sensitivity=level) for each in fleets)["is_anomaly"]
    print(f"Noise, {level}: {alarms.sum()} alarms in {len(alarms):,} rows")


def again(detect):
    """Two weeks of five-minute steps, and then the two weeks up to one window later."""
    ratios = []
    for seed in range(3, 6):
        data, seconds = noisy_waves(seed, 3, 14 * DAY + WINDOW, DAY), []
        steps = data.groupby("id").cumcount()
        for rows in steps < 14 * DAY, steps >= WINDOW:
            began_s = time.perf_counter()
            detect(data[rows], keys="id")
            seconds.append(time.perf_counter() - began_s)
        ratios.append(seconds[1] / seconds[0])
        print(f"First {seconds[0]:.1f} s, one window later {seconds[1]:.2f} s")
    print(f"Again: {statistics.median(ratios):.3f} of the first time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    what = "an .npz with NAME:times, NAME:values and NAME:windows (first and last rows)"
    parser.add_argument("data", type=Path, help=what)
    warnings.simplefilter("ignore", FleetWarning)
    with (
        np.load(parser.parse_args().data) as arrays,
        tempfile.TemporaryDirectory() as home,
        LocalNode(Path(home), {MODEL: cached_model(MODEL)}) as node,
    ):
        node.load(MODEL)
        address = f"{LOOPBACK}:{node.port}"
        detect = partial(fleet_detect, address=address, model_id=MODEL, progress=False)
        again(detect)
        for level in LEVELS:
            on_nab(detect, arrays, level)
            on_noise(detect, level)
