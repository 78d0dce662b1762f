"""How the SQL function sends series whose results have a length that only the node finds."""

import numpy as np
import pandas as pd
import pytest

from iotdb.ainode.core.inference.api.errors import TooManyRows
from iotdb.utils.exception import StatementExecutionException as SqlError
from support.fleet_sql import START_MS, Sql
from support.fleets import DAY, HOUR, MINUTE, SECOND, reply_to

# The slow meters come first, so that chunks have grown large when the fast ones begin.
STEPS = [HOUR] * 300 + [15 * MINUTE] * 30 + [30 * SECOND] * 60 + [SECOND]
ROWS = 400


@pytest.fixture(scope="module")
def sql(cluster):
    meter, row = np.divmod(np.arange(len(STEPS) * ROWS), ROWS)
    times = START_MS + row * np.array(STEPS)[meter]
    # Some rows were sent again a moment later, which is no step.
    times = np.where(row % 5 == 1, np.roll(times, 1) + 7, times)
    readings = pd.DataFrame({"time": times, "meter": [f"{n:03}" for n in meter], "kw": 1.0})
    with Sql(cluster, "horizon") as sql:
        sql.store("readings", readings, ["meter"])
        yield sql


@pytest.fixture
def node(scripted):
    scripted.script = lambda seen: reply_to(seen.request)
    return scripted


def rows_of_meters(sql, arguments="horizon => 1d"):
    counts = sql(
        "SELECT meter, count(kw) AS steps, max(status) AS status FROM fleet_forecast("
        f"data => readings ORDER BY (meter, time), model_id => 'm', {arguments}) "
        "GROUP BY meter ORDER BY meter"
    )
    return counts["steps"].tolist(), counts["status"].tolist()


def test_chunks_are_sized_by_each_series_step(sql, node):
    steps, statuses = rows_of_meters(sql, "horizon => 1d, details => true")
    assert steps == [DAY // step for step in STEPS[:-1]] + [0]
    assert set(statuses[:-1]) == {"ok"} and "86,400 of its steps of 1s" in statuses[-1]
    sizes = [chunk.rows.series for chunk in node.chunks]
    # None had to be sent again, and the limit for one series did not make them all small.
    assert sum(sizes) == len(STEPS) and max(sizes) >= 32


def test_a_chunk_with_too_many_rows_is_sent_in_halves(sql, node):
    def script(seen):
        if seen.rows.series > 10:
            raise TooManyRows(1)
        return reply_to(seen.request)

    node.script = script
    steps, _ = rows_of_meters(sql, "horizon => 40m")
    assert steps == [-(-40 * MINUTE // step) for step in STEPS]
    assert max(chunk.rows.series for chunk in node.chunks) > 10


def test_a_series_whose_result_fits_no_block_fails_alone(sql, node):
    data = "(SELECT * FROM readings WHERE meter IN ('000', '340')) ORDER BY (meter, time)"
    result = sql(
        f"SELECT DISTINCT meter, status FROM fleet_forecast(data => {data}, model_id => 'm', "
        "horizon => 12h, backtest => 30, details => true) ORDER BY meter"
    )
    limit = node.chunks[0].rows.head["most_result_rows"] // 30
    assert result["status"][0] == "ok"
    assert f"1,440 of its steps of 30s, and the limit is {limit:,}." in result["status"][1]


def test_an_output_interval_makes_the_rows_known(sql, node):
    steps, _ = rows_of_meters(sql, "horizon => 1h, output_interval => 1m")
    assert set(steps) == {60} and "most_result_rows" not in node.chunks[0].rows.head


def test_horizon_and_output_length_are_refused_together(sql, node):
    with pytest.raises(SqlError, match=r"701: .*Give horizon or output_length, not both"):
        rows_of_meters(sql, "horizon => 1d, output_length => 96")
    assert not node.chunks
