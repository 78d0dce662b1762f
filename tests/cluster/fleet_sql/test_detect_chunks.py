"""How the SQL function sizes the chunks of fleet_detect, whose result depends on `since`."""

import numpy as np
import pandas as pd

from support.fleet_sql import START_MS, Sql
from support.fleets import MINUTE, reply_to

METERS = 60
ROWS = 4032
STEP = 5 * MINUTE


def test_since_alone_lets_a_chunk_hold_more_series(cluster, scripted):
    scripted.script = lambda seen: reply_to(seen.request)
    meter, row = np.divmod(np.arange(METERS * ROWS), ROWS)
    kw = np.random.default_rng(0).normal(size=len(row))
    readings = pd.DataFrame({"time": START_MS + row * STEP, "meter": meter.astype(str), "kw": kw})

    def judge_from(first_row):
        """Return the number of result rows, and the series in the largest chunk."""
        earlier_chunks = len(scripted.chunks)
        since = pd.Timestamp(START_MS + first_row * STEP, unit="ms", tz="UTC").isoformat()
        counts = sql(
            "SELECT count(score) AS scores FROM fleet_detect("
            f"data => readings ORDER BY (meter, time), since => {since})"
        )
        sizes = [chunk.rows.series for chunk in scripted.chunks[earlier_chunks:]]
        return counts["scores"].item(), max(sizes)

    with Sql(cluster, "detect_chunks") as sql:
        sql.store("readings", readings, ["meter"])
        last_hour_rows, last_hour_chunk = judge_from(ROWS - 12)
        all_rows, all_rows_chunk = judge_from(0)
    assert last_hour_rows == METERS * 12
    assert all_rows == METERS * (ROWS - 96)
    assert last_hour_chunk >= 4 * all_rows_chunk
