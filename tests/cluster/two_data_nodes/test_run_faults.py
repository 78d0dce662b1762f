"""What a run stores and says when devices, the target table or the statement are at fault."""

import json
import re

import pandas as pd
import pytest

from support.manual import PAGES, statements

from .jobs import HORIZON, TIMES, readings_of
from .starts import at_statement, start_here

DAY_MS = 86_400_000
KEYS = [("s", f"m{n:02}") for n in range(40)]
METERS = {meter for _, meter in KEYS}


@pytest.fixture
def small(job):
    """The job, on 40 meters of its own."""
    job.write(table=f"{job.name}_in")
    job.sql.store(job.table, readings_of(KEYS), ["site", "meter"])
    return job


def failures(job):
    """Each failed meter's status, by the manual's query."""
    (query,) = statements(PAGES["running-a-job.md"])
    details = map(json.loads, job.sql(query.replace("nightly", job.name))["detail"])
    return {detail["key"][1]: detail["status"] for detail in details}


def whole_meters(job):
    counts = job.stored().query("status == 'ok'")["meter"].value_counts()
    return set(counts.index[counts == HORIZON])


@pytest.mark.parametrize(
    ("arguments", "reason", "failure_rows"),
    [("output_start_time => {now}, max_staleness => 1d, ", "max_staleness", 3), ("", "TTL", 0)],
)
def test_meters_silent_for_longer_than_the_ttl_fail_alone(small, arguments, reason, failure_rows):
    dead = {"m03x", "m20x", "m39x"}
    old_readings = readings_of([("s", meter) for meter in dead], TIMES - 8 * DAY_MS)
    small.sql.store(small.table, old_readings, ["site", "meter"])
    small.sql.execute(f"ALTER TABLE {small.name} SET PROPERTIES TTL = {7 * DAY_MS}")
    small.write(("model_id", f"{arguments}model_id"), table=small.table)
    run = start_here(small, "--max-failed", "3")
    assert run.status == 0 and "40 ok, 3 failed" in run.output
    assert whole_meters(small) == METERS
    assert len(small.stored().query("status != 'ok'")) == failure_rows
    assert failures(small).keys() == dead
    assert all(reason in status for status in failures(small).values())


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        (
            "kw FROM",
            "kw + CAST(replace(replace(meter, 'm21', 'x'), 'm') AS DOUBLE) AS kw FROM",
            701,
        ),
        ("kw, status", "kw + 1 / (CAST(replace(meter, 'm') AS INT32) - 21), status", 751),
    ],
    ids=["before the function", "after it"],
)
def test_a_device_that_raises_an_error_fails_alone_by_name(small, old, new, code):
    small.write((old, new), table=small.table)
    run = start_here(small, "--max-failed", "1")
    assert run.status == 0 and "39 ok, 1 failed" in run.output
    assert f"1 series, such as ('s', 'm21'): {code}: " in run.output
    assert whole_meters(small) == METERS - {"m21"}
    assert failures(small).keys() == {"m21"}


def test_no_device_is_blamed_for_an_error_of_the_whole_statement(small):
    def add_a_column():
        small.sql.execute(f"ALTER TABLE {small.name} ADD COLUMN more DOUBLE FIELD")

    change = at_statement(3, "'m", add_a_column)
    run = start_here(small, "--parallel", "1", "--patience", "3", before=change)
    assert run.status == 3 and "701: " in run.output and " 0 failed" in run.output


def test_devices_whose_rows_overwrite_each_other_are_not_counted_as_stored(small):
    small.sql.execute(f"DROP TABLE {small.name}")
    small.sql.execute(
        f"CREATE TABLE {small.name} (site STRING TAG, meter STRING FIELD, kw DOUBLE FIELD, "
        "status STRING FIELD, issued TIMESTAMP FIELD)"
    )
    run = start_here(small, "--parallel", "1")
    assert run.status == 1 and "1 ok, 39 failed" in run.output
    assert failures(small).keys() == METERS - whole_meters(small)


def test_rows_that_are_deleted_during_the_run_are_stored_again(small):
    delete = at_statement(3, ", 'slice', ", lambda: small.sql.execute(f"DELETE FROM {small.name}"))
    run = start_here(small, "--parallel", "1", before=delete)
    assert run.status == 0 and "40 ok, 0 failed" in run.output
    assert whole_meters(small) == METERS


@pytest.mark.parametrize(("condition", "meters"), [("kw > 2950", 10), ("false", 0)])
def test_a_statement_may_filter_its_rows(small, condition, meters):
    small.write((f"{HORIZON});", f"{HORIZON}) WHERE {condition}"), table=small.table)
    run = start_here(small)
    assert run.status == 0 and "40 ok, 0 failed" in run.output
    assert len(whole_meters(small)) == meters


def test_a_statement_may_change_its_keys_and_times(small):
    changed = "SELECT time + 1d, site, upper(meter), kw, s"
    small.write(("SELECT time, site, meter, kw, s", changed), table=small.table)
    assert start_here(small).status == 0
    assert whole_meters(small) == {meter.upper() for meter in METERS}


def test_a_slice_whose_columns_are_ambiguous_is_refused_before_any_work(small):
    sites = pd.DataFrame({"time": [0], "site": "s", "size": 1.0})
    small.sql.store("sites", sites, ["site"])
    join = f"r.time, r.site, meter, kw FROM {small.table} r JOIN sites ON r.site = sites.site"
    small.write(
        (f"time, site, meter, kw FROM {small.table}", join),
        ("AND time", "AND r.time"),
        table=small.table,
    )
    for options in ["--dry-run"], []:
        run = start_here(small, *options)
        assert run.status == 2 and re.search("site.* is ambiguous", run.output)
    assert small.stored().empty and not small.events("start")
