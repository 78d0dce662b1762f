"""Print the F1 score of `fleet_detect` on sets of series whose anomalies are labelled.

python benchmarks/anomaly_f1.py DATA.npz

The manual's scores are on half of Microsoft's cloud-monitoring-dataset and half of Katser and
Kozitsin's SKAB, with their authors' labels. An event is a stretch of labelled rows. It counts as
found if an alarm lies in it or within three rows of it, and any other alarm is false.
"""

import argparse
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from ainode_batching._harness.local.node import LocalNode, cached_model
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import FleetWarning, fleet_detect

MODEL = "chronos2"
LEVELS = ("low", "medium", "high")
TOLERANCE_ROWS = 3
# A detector may learn on the start of each series, which is not scored.
UNSCORED_ROWS = defaultdict(lambda: 96, skab=400)


def read_sets(path):
    """Return each set's series, as pairs of a frame and its rows' labels."""
    sets = defaultdict(list)
    with np.load(path) as arrays:
        for name in sorted({key.rpartition(":")[0] for key in arrays}):
            frame = pd.DataFrame(arrays[f"{name}:values"], dtype=float).add_prefix("value")
            frame["time"] = arrays[f"{name}:gaps"].cumsum().astype("datetime64[s]")
            sets[name.partition("/")[0]].append((frame, arrays[f"{name}:labels"]))
    return sets


def find_events(labels):
    """Return the first and the last row of each event. A short break does not end one."""
    events = []
    for row in np.flatnonzero(labels):
        if events and row - events[-1][1] - 1 <= TOLERANCE_ROWS:
            events[-1][1] = row
        else:
            events.append([row, row])
    return events


def f1_score(series, find_alarms, unscored_rows):
    """Return the F1 score over a set. `find_alarms` gives the row numbers of a frame's alarms."""
    hits = misses = false_alarms = 0
    for frame, labels in series:
        alarms = np.unique(find_alarms(frame))
        is_false = alarms >= unscored_rows
        for first, last in find_events(labels):
            is_near = (alarms >= first - TOLERANCE_ROWS) & (alarms <= last + TOLERANCE_ROWS)
            is_false &= ~is_near
            if last >= unscored_rows:
                hits += is_near.any()
                misses += not is_near.any()
        false_alarms += is_false.sum()
    return 2 * hits / (2 * hits + misses + false_alarms)


def our_alarms(frame, **arguments):
    """Return the rows at which `fleet_detect` raises an alarm."""
    result = fleet_detect(frame, progress=False, **arguments)
    times = frame["time"].to_numpy("datetime64[ms]")
    alarm_times = result["time"][result["is_anomaly"].fillna(False)].to_numpy(times.dtype)
    return times.searchsorted(alarm_times).clip(max=len(times) - 1)


def baseline_alarms(frame):
    """Return the rows that are four deviations from the running mean, after 32 that are not."""
    values = frame.drop(columns="time")
    earlier = values.shift().rolling(1024, min_periods=48)
    # The small constant keeps the rounding in a flat series from counting as a deviation.
    is_far = (values - earlier.mean()).abs() > 4 * earlier.std() + 1e-9
    far_rows = np.flatnonzero(is_far.any(axis=1))
    return far_rows[np.diff(far_rows, prepend=-np.inf) > 32]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    data_help = (
        "an .npz with SET/NAME:values as [rows, columns], SET/NAME:labels as a flag for each row, "
        "and SET/NAME:gaps as the seconds from the row before"
    )
    parser.add_argument("data", type=Path, help=data_help)
    sets = read_sets(parser.parse_args().data)
    warnings.simplefilter("ignore", FleetWarning)
    with (
        tempfile.TemporaryDirectory() as home,
        LocalNode(Path(home), {MODEL: cached_model(MODEL)}) as node,
    ):
        address = f"{LOOPBACK}:{node.port}"
        detectors = {"running mean": baseline_alarms}
        for model in None, MODEL:
            for level in LEVELS:
                arguments = {"address": address, "model_id": model, "sensitivity": level}
                detectors[f"{model or 'no model'}, {level}"] = partial(our_alarms, **arguments)
        for label, find_alarms in detectors.items():
            scores = (
                f"{name} {f1_score(series, find_alarms, UNSCORED_ROWS[name]):.2f}"
                for name, series in sets.items()
            )
            print(f"{label}: {', '.join(scores)}", flush=True)
