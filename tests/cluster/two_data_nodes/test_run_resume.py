"""A start resumes only the work that is still valid, and still wanted.

RESUME_SEEDS=40 pytest tests/cluster/two_data_nodes/test_run_resume.py -k seeded
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

from ainode_batching._run.progress import TABLE
from iotdb.ainode.core.inference.wire import structs
from support.releases import checkout

from .jobs import HORIZON, MINUTE_MS, TIMES, readings_of
from .starts import SLICE_DEVICES, at_statement, interrupt, start_here

SEEDS = int(os.environ.get("RESUME_SEEDS", "6"))
# Far more than batching moves a forecast, and far less than other weights do.
TOLERANCE = 0.01


class Scene:
    """A job on a fleet of its own, and the things that may change between two starts."""

    def __init__(self, job, node, weights, seed=0):
        self.job, self.node, self.weights = job, node, weights
        self.random = random.Random(seed)
        self.model = "timer_xl"
        self.unused_keys = [(f"s{n % 2}", f"m{n:03}") for n in range(200)]
        self.random.shuffle(self.unused_keys)
        job.write(table=f"{job.name}_in")
        self.add_devices(40)

    def add_devices(self, count=3):
        keys = [self.unused_keys.pop() for _ in range(count)]
        self.job.sql.store(self.job.table, readings_of(keys), ["site", "meter"])

    def swap_a_device(self):
        """The number of devices stays the same."""
        meters = self.job.sql(f"SHOW DEVICES FROM {self.job.table}")["meter"]
        gone = self.random.choice(sorted(meters))
        self.job.sql.execute(f"DELETE DEVICES FROM {self.job.table} WHERE meter = '{gone}'")
        self.add_devices(1)

    def create_the_target_anew(self):
        self.job.sql.execute(f"DROP TABLE {self.job.name}")
        self.job.create_target()

    def delete_the_last_step(self):
        last_ms = TIMES[-1] + HORIZON * MINUTE_MS
        self.job.sql.execute(f"DELETE FROM {self.job.name} WHERE time = {last_ms}")

    def replace_the_model(self):
        folder = self.job.file.with_name(f"model-{self.random.random()}")
        folder.mkdir()
        shutil.copy(self.weights / "config.json", folder)
        scale = self.random.uniform(1.5, 3)
        tensors = load_file(self.weights / "model.safetensors")
        scaled = {name: scale * tensor for name, tensor in tensors.items()}
        save_file(scaled, folder / "model.safetensors", {"format": "pt"})
        self.drop_the_model()
        self.model = "replaceable"
        with self.node.client() as client:
            client.call("registerModel", structs.RegisterRequest(self.model, folder.as_uri()))
        self.job.write(("timer_xl", self.model), table=self.job.table)

    def drop_the_model(self):
        if self.model != "timer_xl":
            with self.node.client() as client:
                client.call("deleteModel", structs.ModelRequest(self.model))

    def change_nothing(self):
        pass

    def assert_as_if_uninterrupted(self, run):
        expected = self.job.sql(
            f"SELECT time, meter, kw FROM fleet_forecast(data => {self.job.table} ORDER BY "
            f"(site, meter, time), model_id => '{self.model}', output_length => {HORIZON})"
        )
        both = expected.merge(self.job.stored(), "left", on=["time", "meter"])
        assert ((both["kw_x"] - both["kw_y"]).abs() < TOLERANCE).all()
        assert both["issued"].nunique() == 1
        assert f"{expected['meter'].nunique()} ok, 0 failed, 0 with no rows" in run.output


@pytest.fixture
def scene(job, node, weights, request):
    scene = Scene(job, node, weights["timer_xl"], getattr(request, "param", 0))
    yield scene
    scene.drop_the_model()


CHANGES = [
    Scene.change_nothing,
    Scene.add_devices,
    Scene.swap_a_device,
    Scene.create_the_target_anew,
    Scene.delete_the_last_step,
    Scene.replace_the_model,
]


def meters_forecast(run):
    slices = (sql for sql in run.statements if "fleet_forecast" in sql and "false" not in sql)
    return sum(len(re.findall(r"'m\d+'", sql)) for sql in slices)


def instant_of(run):
    return pd.Timestamp(re.search(r"devices, as of (\S+)\.", run.output)[1])


@pytest.mark.parametrize(("scene", "seed"), [(n, n) for n in range(SEEDS)], indirect=["scene"])
def test_seeded_interruptions_and_changes(scene, seed):
    job, main_change = scene.job, CHANGES[seed % len(CHANGES)]
    if main_change is Scene.replace_the_model:
        scene.replace_the_model()
    # A whole start sends about 40 statements, of which the first 15 come before any slice.
    run = start_here(job, before=at_statement(scene.random.randint(3, 5), ", 'slice', "))
    change = main_change
    for _ in range(4):
        if run.status == 0:
            break
        change(scene)
        run = start_here(job, before=at_statement(scene.random.randint(1, 40)))
        change = scene.random.choice([main_change, *CHANGES[:-1]])
        if main_change is Scene.change_nothing:
            change = main_change
    if run.status != 0:
        recorded = job.recorded()
        has_ended = job.events("end")
        run = start_here(job)
        if main_change is Scene.change_nothing and not has_ended:
            assert meters_forecast(run) == 40 - recorded
    assert run.status == 0
    scene.assert_as_if_uninterrupted(run)


def test_a_resume_repeats_only_the_open_slices_and_those_with_new_devices(scene):
    job = scene.job
    interrupt(job, "--parallel", "1")
    job.sql.store(job.table, readings_of([("s9", "m999")]), ["site", "meter"])
    first = job.events("slice")[0]
    job.sql.store(job.table, readings_of([("s0", f"{first['first'][1]}0")]), ["site", "meter"])
    run = start_here(job)
    assert run.status == 0 and f"Resuming: {SLICE_DEVICES} are done" in run.output
    scene.assert_as_if_uninterrupted(run)


def test_a_statement_that_filters_is_resumed_unless_its_table_was_emptied(scene):
    job = scene.job
    job.write((f"{HORIZON});", f"{HORIZON}) WHERE kw > -1000"), table=job.table)
    interrupt(job)
    assert "Resuming" in start_here(job, before=at_statement(1, ", 'slice', ")).output
    scene.create_the_target_anew()
    scene.assert_as_if_uninterrupted(start_here(job))


def test_an_alert_job_judges_the_present(scene):
    job = scene.job
    job.write(
        ("fleet_forecast", "fleet_detect"),
        (f"output_length => {HORIZON});", "since => {now} - 1d) WHERE is_anomaly"),
        ("time > {now} - 14d", "time <= {now}"),
        ("model_id => 'timer_xl'", "model_id => 'naive_forecaster'"),
        table=f"{job.name}_long",
    )
    now_ms = pd.Timestamp.now("UTC").value // 10**6
    keys = [("s", f"m{n:02}") for n in range(30)]
    times = [now_ms - MINUTE_MS * n for n in range(400, 0, -1)]
    job.sql.store(job.table, readings_of(keys, times), ["site", "meter"])
    interrupt(job, "--parallel", "1")
    job.sql.execute(
        f"INSERT INTO {job.table} (time, site, meter, kw) VALUES ({now_ms}, 's', 'm00', 500)"
    )
    assert start_here(job).status == 0
    assert ("m00", 500) in zip(job.stored()["meter"], job.stored()["kw"], strict=True)


def add_start(job, instant, turn):
    """As if an earlier start, otherwise like the job's first, had begun a run and been killed."""
    (digest,) = set(job.sql(f"SELECT job FROM {TABLE} WHERE name = '{job.name}'")["job"])
    now = instant.isoformat(timespec="milliseconds")
    detail = json.dumps({**job.events("start")[0], "now": now, "turn": turn, "run": turn})
    job.sql.execute(
        f"INSERT INTO {TABLE} (time, job, event, format, owner, detail) VALUES "
        f"({now}, '{digest}', 'start', 1, 'o', '{detail}')"
    )


@pytest.mark.parametrize(
    ("minutes_ago", "resumes"), [([55, 40, 25, 10], False), ([55, 50, 25, 10], True)]
)
def test_a_job_that_a_timer_starts_often_is_not_resumed_late(scene, minutes_ago, resumes):
    job, present = scene.job, pd.Timestamp.now("UTC")
    assert start_here(job, "--where", "site = 's0'").status == 0
    for turn, minutes in enumerate(minutes_ago, 10):
        add_start(job, present - pd.Timedelta(minutes=minutes), turn)
    run = start_here(job, "--where", "site = 's0'")
    assert run.status == 0 and (instant_of(run) < present) == resumes


def test_a_run_from_when_the_clock_was_ahead_is_not_resumed(scene):
    job = scene.job
    interrupt(job)
    ahead = pd.Timestamp.now("UTC") + pd.Timedelta(hours=2)
    for turn in range(10, 30):
        add_start(job, ahead + pd.Timedelta(seconds=turn), turn)
    runs = [start_here(job), start_here(job)]
    assert [run.status for run in runs] == [0, 0]
    assert instant_of(runs[0]) < instant_of(runs[1]) < pd.Timestamp.now("UTC")


LEAVE_AN_UNFINISHED_RUN = """
import sys
from ainode_batching._run.database import Database
from ainode_batching._run.progress import Progress
from ainode_batching._run.totals import Totals
from ainode_batching._sql.session import Server

port, digest, name = sys.argv[1:]
database = Database([Server(port=int(port))], "energy", "UTC", 60)
progress, totals = Progress(database, digest, name), Totals()
totals.add("ok", [["s0", "m000"]], 20)
with progress.hold(database.clock().isoformat(timespec="milliseconds")) as (now, _):
    ends = {"first": ["s0", "m000"], "last": ["s0", "m999"]}
    progress.record("slice", {"now": now, **ends, **totals.as_json()})
print(progress.unfinished()[0])
"""


def test_a_progress_table_of_the_last_release_opens_whole(scene, tmp_path):
    job = scene.job
    earlier_release = os.environ | checkout("0126582", tmp_path / "earlier")
    assert start_here(job).status == 0
    (digest,) = set(job.sql(f"SELECT job FROM {TABLE} WHERE name = '{job.name}'")["job"])
    job.sql.execute(f"DROP TABLE {TABLE}")
    job.sql.execute(f"DELETE FROM {job.name}")
    script = [sys.executable, "-c", LEAVE_AN_UNFINISHED_RUN, str(job.pair.sql_port)]
    old_instant = subprocess.check_output(
        [*script, digest, job.name], env=earlier_release, cwd=tmp_path / "earlier", text=True
    ).strip()
    old_rows = job.sql(f"SELECT * FROM {TABLE}")
    run = start_here(job)
    assert run.status == 0 and f"as of {old_instant} is not resumed" in run.output
    scene.assert_as_if_uninterrupted(run)
    assert len(old_rows.merge(job.sql(f"SELECT * FROM {TABLE}"))) == len(old_rows) >= 3
    assert [start["turn"] for start in job.events("start")] == [1, 2]
