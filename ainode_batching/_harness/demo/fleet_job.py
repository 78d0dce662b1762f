"""The nightly job: every meter forecast at once, and stored in a table."""

from __future__ import annotations

import contextlib
import textwrap
import time
from pathlib import Path
from typing import Any

import pandas as pd

from ..._errors import CommandError
from ..._sql.install import CheckFailed, Server, install_function
from ..._sql.query import query
from ...client import fleet_forecast
from ..local.cluster import LocalCluster
from ..local.node import LocalNode
from ..local.processes import LOOPBACK
from ..local.tables import store
from .meters import readings
from .picture import draw
from .stage import MODEL, Stage, say

DATABASE, METERS = "energy", 64
KEYS = ["site", "meter"]
STATEMENT = f"""INSERT INTO forecasts
SELECT time, site, meter, kw, kw_p10, kw_p90, status FROM fleet_forecast(
  data => (SELECT time, site, meter, kw, temperature FROM readings WHERE time > now() - 14d)
          ORDER BY (site, meter, time),
  model_id => '{MODEL}', targets => 'kw', covariates => 'temperature',
  output_length => 24, quantiles => '0.1,0.9')"""
_BAD_METERS = 2
_TABLES = (
    "readings (site STRING TAG, meter STRING TAG, kw DOUBLE FIELD, temperature DOUBLE FIELD)",
    "forecasts (site STRING TAG, meter STRING TAG, kw DOUBLE FIELD, kw_p10 DOUBLE FIELD, "
    "kw_p90 DOUBLE FIELD, status STRING FIELD)",
)


def forecast_the_fleet(stage: Stage, picture: Path) -> bool:
    """Whether every meter but the bad ones has its forecast."""
    history = readings(METERS)
    say(f"\n{METERS} meters, {len(history):,} readings with gaps, NULLs, jitter and duplicates")
    if stage.cluster is None:
        forecasts = _in_python(stage.node, history)
    else:
        with contextlib.closing(stage.cluster.table_session()) as session:
            forecasts = _in_iotdb(stage.node, stage.cluster, session, history)
    good, bad = (forecasts[(forecasts["status"] == "ok") == ok] for ok in (True, False))
    say(f"{good['meter'].nunique()} meters have {len(good):,} rows of forecast, which begin:\n")
    say(good.head(3).to_string(index=False, float_format="{:.1f}".format))
    say(f"\n{_BAD_METERS} meters were made unusable. Each that failed has a row that says why:")
    for meter, status in zip(bad["meter"], bad["status"], strict=True):
        say(f"  {meter}: {status}")
    say(f"Wrote {picture}" if draw(history, good, picture) else "The picture needs matplotlib.")
    return good["meter"].nunique() == METERS - _BAD_METERS


def _in_iotdb(
    node: LocalNode, cluster: LocalCluster, session: Any, history: pd.DataFrame
) -> pd.DataFrame:
    creations = (f"CREATE TABLE {table}" for table in _TABLES)
    for statement in f"CREATE DATABASE {DATABASE}", f"USE {DATABASE}", *creations:
        session.execute_non_query_statement(statement)
    store(session, "readings", history, KEYS)
    try:
        say(install_function(Server(port=cluster.sql_port), cluster.jars))
    except CheckFailed:
        # That is a fault, where a missing compiler is not.
        raise
    except CommandError as reason:
        say(f"{reason}\nGoing on without the SQL function.")
        stored = query(session, "SELECT time, site, meter, kw, temperature FROM readings")
        store(session, "forecasts", _in_python(node, stored), KEYS)
    else:
        say(f"\n{textwrap.indent(STATEMENT, '  ')};\n")
        began_s = time.perf_counter()
        session.execute_non_query_statement(STATEMENT)
        say(f"One statement took {time.perf_counter() - began_s:.1f} s")
    say(f"The forecasts are stored in the table {DATABASE}.forecasts")
    return query(session, "SELECT * FROM forecasts ORDER BY meter, time")


def _in_python(node: LocalNode, history: pd.DataFrame) -> pd.DataFrame:
    began_s = time.perf_counter()
    forecasts = fleet_forecast(
        history,
        f"{LOOPBACK}:{node.port}",
        model_id=MODEL,
        keys=KEYS,
        targets="kw",
        covariates="temperature",
        output_length=24,
        quantiles=[0.1, 0.9],
    )
    say(f"One Python call took {time.perf_counter() - began_s:.1f} s")
    return forecasts
