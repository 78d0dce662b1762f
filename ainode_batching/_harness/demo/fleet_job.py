"""The nightly job: every meter forecast at once, and stored in a table."""

from __future__ import annotations

import contextlib
import textwrap
import time
from pathlib import Path

import pandas as pd

from iotdb.ainode.core.inference.families.registry import default_model

from ..._sql.install import install_function
from ..._sql.query import query
from ..._sql.session import Server
from ..local.cluster import LocalCluster
from ..local.tables import store
from .meters import readings
from .picture import draw

MODEL = default_model()
DATABASE, METERS = "energy", 64
STATEMENT = f"""INSERT INTO forecasts
SELECT time, site, meter, CAST(status = 'ok' AS STRING) AS succeeded,
  CAST(now() AS TIMESTAMP) AS issued, kw, kw_p10, kw_p90, status, note
FROM fleet_forecast(
  data => (SELECT time, site, meter, kw, temperature FROM readings WHERE time > now() - 14d)
          ORDER BY (site, meter, time),
  model_id => '{MODEL}', targets => 'kw', covariates => 'temperature',
  output_start_time => now(), align_to => 1d, max_staleness => 2d,
  output_length => 24, quantiles => '0.1,0.9', details => true)"""
_BAD_METERS = 2
_PICTURE = Path("fleet-forecast.png")
_TABLES = (
    "readings (site STRING TAG, meter STRING TAG, kw DOUBLE FIELD, temperature DOUBLE FIELD)",
    "forecasts (site STRING TAG, meter STRING TAG, succeeded STRING TAG, issued TIMESTAMP FIELD, "
    "kw DOUBLE FIELD, kw_p10 DOUBLE FIELD, kw_p90 DOUBLE FIELD, status STRING FIELD, "
    "note STRING FIELD)",
)


def forecast_the_fleet(cluster: LocalCluster) -> bool:
    """Whether every meter but the bad ones has its forecast."""
    history = readings(METERS)
    print(f"\n{METERS} meters, {len(history):,} readings with gaps, NULLs, jitter and duplicates")
    forecasts = _in_iotdb(cluster, history)
    good, bad = (forecasts[(forecasts["status"] == "ok") == ok] for ok in (True, False))
    print(f"{good['meter'].nunique()} meters have {len(good):,} rows of forecast, which begin:\n")
    print(
        good.drop(columns=["succeeded", "issued", "note"])
        .head(3)
        .to_string(index=False, float_format="{:.1f}".format)
    )
    print(f"\n{_BAD_METERS} meters were made unusable. Each that failed has a row that says why:")
    for meter, status in zip(bad["meter"], bad["status"], strict=True):
        print(f"  {meter}: {status}")
    print(f"Wrote {_PICTURE}" if draw(history, good, _PICTURE) else "The picture needs matplotlib.")
    return good["meter"].nunique() == METERS - _BAD_METERS


def _in_iotdb(cluster: LocalCluster, history: pd.DataFrame) -> pd.DataFrame:
    with contextlib.closing(cluster.table_session()) as session:
        creations = (f"CREATE TABLE {table}" for table in _TABLES)
        for statement in f"CREATE DATABASE {DATABASE}", f"USE {DATABASE}", *creations:
            session.execute_non_query_statement(statement)
        store(session, "readings", history, ["site", "meter"])
        print(install_function(Server(port=cluster.sql_port), cluster.jars))
        print(f"\n{textwrap.indent(STATEMENT, '  ')};\n")
        began_s = time.perf_counter()
        session.execute_non_query_statement(STATEMENT)
        print(f"One statement took {time.perf_counter() - began_s:.1f} s")
        print(f"The forecasts are stored in the table {DATABASE}.forecasts")
        return query(session, "SELECT * FROM forecasts ORDER BY meter, time")
