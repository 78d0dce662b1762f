"""A small fleet and a job on it, for the tests of `ainode-batching run`."""

import contextlib
import json
import tempfile
import time

import numpy as np
import pandas as pd
import psutil

from ainode_batching._run.progress import TABLE
from support.nodes import eventually, pools_of
from support.runs import ended, start_run

# A slice stays within a site or takes whole ones, so these make at least four slices.
METERS, SITES = 999, 3
POINTS, HORIZON = 112, 4
TAGS = "site STRING TAG, meter STRING TAG"
JOB = f"""INSERT INTO forecasts
SELECT time, site, meter, kw, status, CAST({{now}} AS TIMESTAMP) AS issued FROM fleet_forecast(
  data => (SELECT time, site, meter, kw FROM readings WHERE {{slice}} AND time > {{now}} - 14d)
          ORDER BY (site, meter, time),
  model_id => 'timer_xl', output_length => {HORIZON});
"""
MINUTE_MS = 60_000
TIMES = (int(time.time()) // 60 - np.arange(POINTS, 0, -1)) * MINUTE_MS


def readings_of(keys, times=TIMES):
    """Series n lies near 100 n."""
    frame = pd.DataFrame(keys, columns=["site", "meter"]).loc[
        np.arange(len(keys)).repeat(len(times))
    ]
    return frame.assign(
        time=np.tile(times, len(keys)), kw=100 * frame.index + np.sin(np.arange(len(frame)))
    )


@contextlib.contextmanager
def model_paused(node):
    (pool,) = pools_of(node)
    pool.suspend()
    try:
        yield
    finally:
        # The node replaces one that stalls for long.
        with contextlib.suppress(psutil.NoSuchProcess):
            pool.resume()


class Job:
    """Each test has a table of its own to write to, and so a job of its own."""

    def __init__(self, pair, sql, file):
        self.pair, self.sql, self.file, self.table = pair, sql, file, "readings"
        self.name = file.stem
        self.create_target()
        self.write()

    def create_target(self):
        self.sql.execute(
            f"CREATE TABLE {self.name} ({TAGS}, kw DOUBLE FIELD, status STRING FIELD, "
            "issued TIMESTAMP FIELD)"
        )

    def write(self, *changes, table="readings"):
        self.table, text = table, JOB.replace("forecasts", self.name).replace("readings", table)
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        self.file.write_text(text)

    def start(self, *options, env=None, **more):
        """As if each were on a machine of its own."""
        env = {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=self.file.parent), **(env or {})}
        return start_run(self.pair, self.file, "energy", self.table, *options, env=env, **more)

    def run(self, *options, **more):
        return ended(self.start(*options, **more))

    def stored(self):
        return self.sql(f"SELECT * FROM {self.name}")

    def events(self, event):
        if TABLE not in self.sql("SHOW TABLES")["TableName"].tolist():
            return []
        rows = self.sql(
            f"SELECT detail FROM {TABLE} WHERE name = '{self.name}' AND event = '{event}'"
        )
        return list(map(json.loads, rows["detail"]))

    def recorded(self):
        return sum(group["count"] for part in self.events("slice") for group in part["statuses"])

    @contextlib.contextmanager
    def in_mid_run(self, node, *options):
        """Some slices have ended, and the model stands still."""
        before = node.log().count(f"Run {self.name} ended")
        process = self.start(*options)
        eventually(lambda: node.log().count(f"Run {self.name} ended") >= before + 2)
        with model_paused(node):
            eventually(lambda: len(self.events("slice")) >= 2)
            assert self.recorded() < METERS
            yield process

    def assert_whole(self):
        stored = self.stored()
        assert set(stored["status"]) == {"ok"} and stored["issued"].nunique() == 1
        assert stored["meter"].value_counts().tolist() == [HORIZON] * METERS
        assert ((stored["kw"] / 100).round() == stored["meter"].str[1:].astype(int)).all()
        assert self.recorded() == METERS and len(self.events("end")) == 1
