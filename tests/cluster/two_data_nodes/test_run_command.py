"""`ainode-batching run`, on two real DataNodes with a short query timeout, and a real node."""

import base64
import contextlib
import json
import os
import pty
import re
import signal
import socket
import termios

import numpy as np
import pandas as pd
import pytest
from markupsafe import escape

from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching._run.progress import TABLE
from ainode_batching._sql.session import literal
from support.fleet_sql import texts_of
from support.nodes import eventually
from support.runs import ended

from .jobs import HORIZON, METERS, SITES, TAGS, TIMES, model_paused, readings_of

ODD = [
    *(
        "it's",
        'say "hi"',
        "{slice}",
        "{now}",
        "{0}",
        "back\\",
        "Zähler 电表 🔌",
        "",
        " ",
        None,
        "null",
    ),
    *("*", "**", "a*", "%", "a.b", "`", "$x$", "two\nlines\x1b[2J", "') OR ('1'='1", "<script>&"),
]


def answered(log, job):
    return sum(map(int, re.findall(rf"Run {job.name} ended a slice: ok=(\d+)", log)))


def lines_but_progress(run):
    """A slow machine makes the run add a line of progress, at most one in 30 s."""
    lines = run.output.splitlines()
    progress = [line for line in lines if re.search(r"[\d,]+ of [\d,]+ devices: ", line)]
    seconds = float(re.search(r"devices in ([\d.]+) s", run.output)[1])
    assert len(progress) <= seconds // 30
    return [line for line in lines if line not in progress]


def test_a_fleet_goes_from_table_to_table_and_the_next_start_is_a_new_run(job, node):
    dry = job.run("--dry-run")
    assert dry.status == 0 and "  16 devices, ('s0', 'm0') to" in dry.output
    assert job.stored().empty and not job.events("start")
    run = job.run()
    assert run.status == 0 and "999 ok, 0 failed, 0 with no rows" in run.output
    assert len(lines_but_progress(run)) == 2 and "\r" not in run.output
    job.assert_whole()
    assert node.metric("run_series_total", run=job.name) == answered(node.log(), job) == METERS
    terminal, its_side = pty.openpty()
    termios.tcsetwinsize(its_side, (24, 100))
    assert job.run(stdout=its_side, stderr=its_side).status == 0
    assert "100%|" in os.read(terminal, 1 << 16).decode()
    assert len({event["now"] for event in job.events("end")}) == 2


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_second_start_exits_and_an_ended_runner_is_resumed(job, node, ending):
    with job.in_mid_run(node) as first:
        second = job.run()
        assert second.status == 4 and f"already running, as process {first.pid} " in second.output
        first.send_signal(ending)
        assert ended(first).status == (3 if ending == signal.SIGTERM else -9)
    done, seen = job.recorded(), len(node.log())
    job.file.write_text(f"-- Only the layout is new.\n  {job.file.read_text()}")
    resumed = job.run()
    assert resumed.status == 0 and f"Resuming: {done:,} are done" in resumed.output
    assert "999 ok" in resumed.output and answered(node.log()[seen:], job) == METERS - done
    job.assert_whole()


def test_of_starts_at_one_time_one_runs(job, node):
    node.load("timer_xl")
    with model_paused(node):
        starts = [job.start() for _ in range(3)]
        eventually(lambda: [process.poll() for process in starts].count(4) == 2)
    assert sorted(ended(process).status for process in starts) == [0, 4, 4]
    job.assert_whole()


def test_a_second_start_on_one_machine_needs_no_iotdb(job, node, pair, tmp_path):
    here = {"XDG_CACHE_HOME": str(tmp_path)}
    with socket.create_server((LOOPBACK, 0)) as silent:
        address = "--address", f"{LOOPBACK}:{silent.getsockname()[1]}"
        first = job.start(*address, env=here)
        with silent.accept()[0]:
            second = job.run(*address, env=here)
            first.kill()
            ended(first)
    assert second.status == 4 and f"as process {first.pid} on this machine" in second.output
    assert "Cannot talk to IoTDB" in job.run(*address, env=here).output


def test_a_runner_that_was_paused_gives_way(job, node):
    with job.in_mid_run(node) as first:
        first.send_signal(signal.SIGSTOP)
    assert job.run().status == 0
    first.send_signal(signal.SIGCONT)
    assert ended(first).status == 4
    job.assert_whole()


def test_a_run_that_was_killed_after_its_last_slice_ends_at_the_next_start(job):
    assert job.run("--where", "meter = 'm1'").status == 0
    (end,) = job.sql(f"SELECT job FROM {TABLE} WHERE name = '{job.name}' AND event = 'end'")["job"]
    job.sql.execute(f"DELETE FROM {TABLE} WHERE job = '{end}' AND event = 'end'")
    assert "Resuming: 1 are done" in job.run("--where", "meter = 'm1'").output
    assert len(job.events("end")) == 1


def test_an_old_run_is_not_resumed_and_a_later_format_is_refused(job):
    assert job.run("--where", "meter = 'm1'").status == 0
    (digest,) = set(job.sql(f"SELECT job FROM {TABLE} WHERE name = '{job.name}'")["job"])

    def left_unfinished(hours, turn, version=1):
        now = (pd.Timestamp.now("UTC") - pd.Timedelta(hours=hours)).isoformat(
            timespec="milliseconds"
        )
        detail = json.dumps({**job.events("start")[0], "now": now, "turn": turn, "run": turn})
        job.sql.execute(
            f"INSERT INTO {TABLE} (time, job, event, format, owner, detail) VALUES "
            f"({now}, '{digest}', 'start', {version}, 'o', '{detail}')"
        )
        return now, job.run("--where", "meter = 'm1'")

    for hours, turn, resumes in (11, 10, True), (13, 20, False):
        now, run = left_unfinished(hours, turn)
        assert (run.status, f"devices, as of {now}" in run.output) == (0, resumes)
    _, run = left_unfinished(1, 30, version=2)
    assert run.status == 2 and "in format 2" in run.output


def test_a_node_that_is_killed_loses_nothing(job, node):
    with job.in_mid_run(node) as process:
        node.process.kill()
    node.start()
    assert ended(process).status == 0
    job.assert_whole()
    assert answered(node.log(), job) == METERS


@pytest.mark.parametrize("data_node", [0, 1])
def test_a_data_node_that_is_killed_loses_nothing(job, node, pair, data_node):
    with job.in_mid_run(node) as process:
        pair.data_nodes[data_node].kill()
    pair.restart(data_node)
    run = ended(process)
    assert run.status == 0 and "will be tried again" in run.output
    assert job.stored()["meter"].value_counts().tolist() == [HORIZON] * METERS
    assert "999 ok" in run.output


def test_slices_that_time_out_are_halved_and_a_run_without_progress_ends(job, node, tmp_path):
    with job.in_mid_run(node, "--patience", "14", "--report", tmp_path / "r.html") as process:
        run = ended(process)
    assert run.status == 3 and re.search(r"halved\. (720|1522)", run.output)
    assert re.search(r"No slice has ended for 14 s\. (720|1522)", run.output)
    assert "The run has not ended" in (tmp_path / "r.html").read_text()
    assert job.run().status == 0
    job.assert_whole()


def test_odd_keys_select_their_own_series_and_stay_text(job, node, tmp_path):
    keys = [(site, meter) for site in ODD for meter in ODD]
    readings = readings_of(keys)
    short = (readings["site"] == "") & (readings["meter"] == "<script>&")
    short |= (readings["site"] == "") & readings["meter"].str.startswith("two")
    job.sql.store("odd", readings[~short | (readings["time"] == TIMES[0])], ["site", "meter"])
    job.write(table="odd")
    name = "<b>'it's'/{now}"
    run = job.run("--name", name, "--report", tmp_path / "r.html")
    assert run.status == 0 and f"{len(keys) - 2} ok, 2 failed, 0 with no rows" in run.output
    assert len(lines_but_progress(run)) == 4 and "\x1b" not in run.output
    assert node.metric("run_series_total", run=name) == len(keys)
    good = job.stored().query("status == 'ok'")
    assert len(good) == HORIZON * (len(keys) - 2)
    assert [keys[round(kw / 100)] for kw in good["kw"]] == [
        *zip(texts_of(good["site"]), texts_of(good["meter"]), strict=True)
    ]
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "<b>" not in page
    assert escape(literal("<script>&")) in page and escape(name) in page
    pictures = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)
    # The two that failed, and three usual ones.
    assert len(pictures) == page.count("src=") == 5 and "href" not in page
    assert all(b">readings<" in base64.b64decode(picture) for picture in pictures[2:])


def test_failed_series_and_silent_devices_decide_the_status(job):
    keys = [("s", f"m{n}") for n in range(20)]
    parts = keys[:17], TIMES
    frames = [
        readings_of(*parts),
        readings_of(keys[17:19], TIMES[:9]),
        readings_of(keys[19:], TIMES[:2] - 10**10),
    ]
    job.sql.store("mixed", pd.concat(frames), ["site", "meter"])
    job.write((f"{HORIZON});", f"{HORIZON}) WHERE status = 'ok'"), table="mixed")
    for limit, status in ("1%", 1), ("2", 1), ("3", 0), ("15%", 0):
        run = job.run("--max-failed", limit)
        assert run.status == status and "17 ok, 2 failed, 1 with no rows" in run.output
    assert "1 series, such as ('s', 'm19'): The data query has no rows for" in run.output
    assert "2 series, such as ('s', 'm17'): The series is too short" in run.output
    assert "19 of 19 devices" in job.run("--where", "meter <> 'm19' -- retired").output
    job.write(("model_id", "on_error => 'fail', model_id"), table="mixed")
    run = job.run()
    assert run.status == 3 and "the series [s, m17]" in run.output


def test_a_series_that_spans_devices_is_not_cut(job):
    summed = "time, site, 'all' AS whole, avg(kw) AS kw"
    job.write(
        ("time, site, meter, kw FROM", f"{summed} FROM"),
        ("- 14d)", "- 14d GROUP BY 1, 2)"),
        ("(site, meter, time)", "(site, whole, time)"),
        ("site, meter, kw, status", "site, whole, kw, status"),
    )
    assert f"{SITES} of {SITES} devices" in job.run().output
    means = job.stored().groupby("site")["kw"].mean()
    assert (means / 100).tolist() == pytest.approx(
        [np.arange(n, METERS, SITES).mean() for n in range(SITES)], abs=0.1
    )


def test_a_view_of_the_tree_model(job, pair):
    with contextlib.closing(pair.tree_session()) as session:
        for path in [*(f"a.m{n}" for n in range(20)), "b", "c.`it's`", "c.`12`", "c.`x*`"]:
            rows = ", ".join(f"({t}, {n % 5}.5)" for n, t in enumerate(TIMES))
            session.execute_non_query_statement(
                f"INSERT INTO root.p.{path} (time, kw) VALUES {rows}"
            )
    job.sql.execute(f"CREATE VIEW plant ({TAGS}, kw DOUBLE FIELD) AS root.p.**")
    job.write(table="plant")
    run = job.run()
    assert run.status == 0 and "24 ok" in run.output and len(job.stored()) == 24 * HORIZON


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([("{slice} AND", "")], "has no {slice}"),
        ([("SELECT time, site, meter, kw,", "SELECT time site meter, kw,")], "700: line 2:"),
        ([("timer_xl", "nope")], "Model [nope] is not registered"),
        ([(", status, ", ", ")], "701: "),
        (
            [
                ("(site, meter, time)", "time"),
                ("time, site, meter, kw FROM", "time, kw FROM"),
                ("site, meter, kw, s", "'s', 'm', kw, s"),
            ],
            "cannot be sliced",
        ),
    ],
)
def test_a_wrong_statement_is_refused_before_any_work(job, changes, message):
    job.write(*changes)
    run = job.run()
    assert run.status == 2 and message in run.output and "Traceback" not in run.output
    assert job.stored().empty and not job.events("start")


def test_a_slice_that_restricts_nothing_is_noticed(job):
    job.write(("{slice} AND", "{slice} OR meter = 'm5' AND"))
    run = job.run()
    assert run.status == 2 and "outside its slice" in run.output


def test_each_missing_right_is_named_before_any_work(job):
    password = "a-Passw0rd-of-length"
    assert job.run("--where", "meter = 'm1'").status == 0
    job.sql.execute(f"DELETE FROM {job.name}")
    job.sql.execute(f"CREATE USER nightly '{password}'")

    def run(*options):
        return job.run("--user", "nightly", *options, env={"IOTDB_PASSWORD": password})

    for right in (
        "SELECT ON energy.readings",
        f"INSERT ON energy.{job.name}",
        f"SELECT, INSERT ON energy.{TABLE}",
    ):
        refused = run("--no-flush")
        assert refused.status == 2 and "803: Access Denied" in refused.output
        job.sql.execute(f"GRANT {right} TO USER nightly")
    refused = run()
    assert refused.status == 2 and re.search("--no-flush.*privilege SYSTEM", refused.output)
    assert job.stored().empty and run("--no-flush").status == 0
