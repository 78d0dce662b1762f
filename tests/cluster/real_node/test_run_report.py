"""What `ainode-batching run` shows and tells, with the guide's jobs and the shipped units."""

import base64
import html
import re
import resource
import stat
import subprocess
import time

import numpy as np
import pandas as pd
import pytest

from support.fleet_sql import HOUR_MS, Sql
from support.manual import PAGES, statements
from support.runs import ended, start_run
from support.units import unit_options

DATABASE = "reported"
HOURS = np.arange(-12 * 24, 0)
MARKUP = "<b>$m&</b>"
DATA = (
    "data => (SELECT time, site, meter, kw FROM readings WHERE {slice}) "
    "ORDER BY (site, meter, time)"
)
COUNTER_JOB = f"""INSERT INTO results SELECT time, site, meter, kw FROM fleet_forecast({DATA},
  model_id => 'chronos2', counter => true, output_length => 24, details => true)"""
SCORING_JOB = f"""INSERT INTO scores
SELECT CAST({{now}} AS TIMESTAMP) AS time, site, meter, model, mae, mase FROM fleet_evaluate({DATA},
  models => 'chronos2', horizon => 1d, backtest => 2)"""


def manual_statement(page, beginning):
    return next(sql for sql in statements(PAGES[page]) if sql.startswith(beginning))


@pytest.fixture(scope="module")
def sql(cluster, node):
    random = np.random.default_rng(0)
    times = (int(time.time() * 1000) // HOUR_MS + HOURS) * HOUR_MS

    def wave():
        return 20 + 5 * np.sin(2 * np.pi * HOURS / 24) + random.normal(0, 0.5, len(HOURS))

    values = {
        ("north", "usual"): wave(),
        ("north", "spiking"): wave() + 40 * (HOURS == -2),
        ("totals", "usual"): wave().cumsum(),
        ("totals", MARKUP): wave().cumsum() + 1e6 * (HOURS > -80),
        ("totals", "new"): np.array([7.0]),
    }
    readings = pd.concat(
        pd.DataFrame({"time": times[-len(kw) :], "site": site, "meter": meter, "kw": kw})
        for (site, meter), kw in values.items()
    )
    tags = "site STRING TAG, meter STRING TAG"
    with Sql(cluster, DATABASE) as sql:
        sql.execute(manual_statement("fleet.md", "CREATE TABLE readings"))
        sql.execute(manual_statement("fleet.md", "CREATE TABLE forecasts"))
        sql.execute(f"CREATE TABLE results ({tags}, kw DOUBLE FIELD)")
        sql.execute(
            f"CREATE TABLE scores ({tags}, model STRING TAG, mae DOUBLE FIELD, mase DOUBLE FIELD)"
        )
        sql.store("readings", readings.assign(temperature=10.0), ["site", "meter"])
        yield sql


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.html"


@pytest.fixture
def run(sql, cluster, tmp_path):
    """Runs a statement for one site, under the test's name."""

    def run(statement, site, *options, env=None, **more):
        file = tmp_path / f"{tmp_path.name}.sql"
        file.write_text(statement)
        options = "--where", f"site = '{site}'", *options
        return ended(start_run(cluster, file, DATABASE, "readings", *options, env=env, **more))

    return run


def section(report, title):
    """Returns the text under a heading, and the SVG of each picture there by its series."""
    page = report.read_text()
    assert "<b>" not in page and "No picture" not in page
    markup = page.partition(f"<h2>{title}</h2>")[2].partition("<h2>")[0]
    images = re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', markup)
    pictures = {html.unescape(name): base64.b64decode(svg).decode() for name, svg in images}
    return html.unescape(" ".join(re.sub("<[^>]*>", " ", markup).split())), pictures


def test_failed_and_doubtful_series_are_named_and_drawn(run, report):
    result = run(COUNTER_JOB, "totals", "--report", report)
    doubtful = f"('totals', '{MARKUP}')"
    assert re.search(rf"In doubt, {re.escape(doubtful)}: .*jumped", result.output)
    assert result.status == 1 and "details" not in result.output
    text, pictures = section(report, "In doubt")
    assert doubtful in text and "jumped" in text and list(pictures) == [doubtful]
    text, pictures = section(report, "Failures")
    assert "('totals', 'new')" in text and ">kw<" in pictures["('totals', 'new')"]
    assert ">forecast<" in section(report, "Some other series")[1]["('totals', 'usual')"]
    assert stat.S_IMODE(report.stat().st_mode) == 0o600


def test_a_scoring_run_shows_the_means_of_what_it_stored(run, sql, report):
    result = run(SCORING_JOB, "north", "--report", report, env={"AINODE_UMASK": "027"})
    stored = sql("SELECT * FROM scores")
    text, _ = section(report, "Scores")
    for model, means in stored.groupby("model")[["mae", "mase"]].mean().iterrows():
        mae, mase = (f"{mean:#.3g}" for mean in means)
        assert f"{model} on kw: MAE {mae}, MASE {mase}" in result.output
        assert re.search(rf"{model} \d {mase} {mae} ", text)
    assert stored["model"].nunique() == 2
    assert next(iter(section(report, "The hardest series")[1])) == "('north', 'spiking')"
    assert stat.S_IMODE(report.stat().st_mode) == 0o640


def test_the_alert_job_shows_and_counts_its_events(run, sql, node, report, tmp_path):
    sql.execute(manual_statement("scheduling-a-job.md", "CREATE TABLE alerts"))
    job = manual_statement("scheduling-a-job.md", "INSERT INTO alerts")
    before = node.metric("fleet_anomalies_total")
    result = run(job, "north", *unit_options("alerts", report), env={"TZ": "Asia/Tokyo"})
    (stored,) = sql("SELECT * FROM alerts").itertuples()
    event = f"{stored.time.tz_convert('Asia/Tokyo'):%Y-%m-%d %H:%M:%S}"
    assert result.status == 0 and f"Alarm at {event}, ('north', 'spiking')" in result.output
    text, pictures = section(report, "Events")
    assert f"{event} ('north', 'spiking')" in text
    assert ">alarm<" in pictures["('north', 'spiking')"]
    assert node.metric("fleet_anomalies_total") > before
    assert node.metric("run_interval_seconds", run=tmp_path.name) == 300


def test_after_a_missed_evening_today_gets_its_forecast(run, sql, report):
    job = manual_statement("fleet.md", "INSERT INTO forecasts")
    # A zone in which it is about noon, so that the day does not end during the test.
    zone = f"Etc/GMT{time.gmtime().tm_hour - 12:+}"
    sql.execute("DELETE FROM forecasts")
    assert run(job, "north", *unit_options("run", report), env={"TZ": zone}).status == 0
    stored = sql("SELECT * FROM forecasts WHERE meter = 'usual' AND status = 'ok' ORDER BY time")
    midnight = pd.Timestamp.now(zone).normalize()
    assert stored["time"].tolist() == pd.date_range(midnight, periods=48, freq="h").tolist()
    again = run(job, "north", "--every", "1d", env={"TZ": zone})
    assert again.status == 0 and again.output.count("devices, as of") == 1


def test_the_guide_reads_each_meters_latest_run(run, sql):
    job = manual_statement("fleet.md", "INSERT INTO forecasts")
    sql.execute("DELETE FROM forecasts")
    run(job, "north")
    run(job, "north", "--where", "site = 'north' AND meter = 'usual'")
    latest = sql(manual_statement("fleet.md", "SELECT time, site, meter, kw, kw_p10"))
    assert latest["meter"].value_counts().to_dict() == {"usual": 24, "spiking": 24}
    to_check = sql(manual_statement("fleet.md", "SELECT site, meter, coalesce(status"))
    assert set(to_check.query("status == 'no forecast'")["site"]) == {"totals"}


def test_a_full_disk_keeps_the_true_status_and_the_old_report(run, node, report, tmp_path):
    def refuse_writes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    full = {"env": {"XDG_CACHE_HOME": str(tmp_path / "cache")}, "preexec_fn": refuse_writes}
    full |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    assert run(COUNTER_JOB, "totals", "--max-failed", "1", **full).status == 0
    assert node.metric("run_exit_status", run=tmp_path.name) == 0
    report.write_text("The old report.")
    result = run(COUNTER_JOB, "totals", "--max-failed", "1", "--report", report, **full)
    assert result.status == 1 and f"Cannot write {report}" in result.output
    assert report.read_text() == "The old report." and not list(tmp_path.glob(".*"))
    assert node.metric("run_exit_status", run=tmp_path.name) == 1


@pytest.mark.parametrize("zone", ["Europe/Berln", "EST"])
def test_a_zone_that_iotdb_cannot_use_is_refused_by_name(run, node, zone, tmp_path):
    result = run(COUNTER_JOB, "totals", env={"TZ": zone})
    assert result.status == 2 and zone in result.output and "Set TZ" in result.output
    assert node.metric("run_exit_status", run=tmp_path.name) == 2
