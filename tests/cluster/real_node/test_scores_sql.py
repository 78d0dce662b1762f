"""fleet_evaluate and fleet_detect in real SQL, in Python and in a run, with real Chronos-2."""

import base64
import re
import shutil

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching._harness.local.runs import run_statement
from ainode_batching.client import fleet_detect, fleet_evaluate
from support.fleet_sql import Sql

HOURS = pd.date_range("2026-01-01", periods=400, freq="h", tz="UTC")
DATA = "data => (SELECT time, meter, kw FROM readings WHERE {slice}) ORDER BY (meter, time)"
MODELS = "chronos2; timer_xl; naive_forecaster(sp=24)"


def meter(name, seed, hours=HOURS):
    noise = np.random.default_rng(seed).normal(size=len(hours))
    kw = 50 + 10 * np.sin(2 * np.pi * np.arange(len(hours)) / 24) + noise
    return pd.DataFrame({"time": hours, "meter": name, "kw": kw})


READINGS = pd.concat(
    [meter("a", 0), meter("b", 1), meter("new", 2, HOURS[-90:])], ignore_index=True
)
READINGS.loc[700, "kw"] = 90


@pytest.fixture(scope="module")
def sql(cluster, node):
    with Sql(cluster, "scores") as sql:
        sql.store("readings", READINGS, ["meter"])
        yield sql


def whole(function, arguments):
    return f"SELECT * FROM {function}({DATA.format(slice='true')}, {arguments})"


def test_sentinels_and_rounding_do_not_bend_mase_and_fleet_detect_judges_sentinels(sql):
    clean = meter("clean", 0)
    faulty = clean.assign(meter="faulty", kw=clean["kw"].mask(clean.index.isin([200, 201]), -9999))
    steps = np.arange(len(HOURS))
    exact = clean.assign(meter="exact", kw=10 + np.sin(steps * np.pi / 12) + (steps > 380))
    sql.store("odd", pd.concat([clean, faulty, exact]), ["meter"])
    data = "data => (SELECT time, meter, kw FROM odd) ORDER BY (meter, time)"
    scores = sql(f"SELECT * FROM fleet_evaluate({data}, models => 'chronos2', output_length => 24)")
    mase = scores.pivot(index="model", columns="meter", values="mase").astype(float)
    np.testing.assert_allclose(mase["faulty"], mase["clean"], atol=0.02)
    assert mase["exact"].isna().all() and mase["clean"].between(0.5, 1.5).all()
    judged = sql(f"SELECT * FROM fleet_detect({data}, model_id => 'naive_forecaster')")
    alarms = judged[judged["is_anomaly"] & (judged["meter"] == "faulty")]
    assert alarms["kw"].iloc[0] == -9999 and set(judged["status"]) == {"ok"}


def plain(frame):
    """Each client has types of its own."""
    return (
        frame.astype(object)
        .map(lambda value: np.nan if pd.isna(value) else getattr(value, "value", value))
        .infer_objects()
    )


def python(function, node, data=READINGS, **arguments):
    return function(data, f"{LOOPBACK}:{node.port}", keys="meter", progress=False, **arguments)


def test_evaluate_gives_the_same_rows_in_sql_and_python(sql, node):
    rows = sql(
        whole("fleet_evaluate", f"models => '{MODELS}', output_length => 24, details => true")
    )
    same = python(fleet_evaluate, node, models=MODELS, output_length=24, details=True)
    pd.testing.assert_frame_equal(plain(rows), plain(same), check_dtype=False)
    scores = rows.set_index(["model", "meter"])
    assert scores["mae"]["naive_forecaster(sp=24)", "a"] == pytest.approx(
        scores["mae"]["seasonal_naive", "a"]
    )
    assert scores["rank"]["chronos2", "a"] == 1 and scores["status"]["chronos2", "new"] == "ok"
    assert "too short" in scores["status"]["timer_xl", "new"]


def test_detect_gives_the_same_rows_in_sql_and_python(sql, node):
    since = HOURS[250].isoformat()
    rows = sql(whole("fleet_detect", f"model_id => 'chronos2', since => {since}, details => true"))
    same = python(fleet_detect, node, model_id="chronos2", since=since, details=True)
    pd.testing.assert_frame_equal(plain(rows), plain(same), check_dtype=False)
    alarms = rows[rows["is_anomaly"].astype("boolean").fillna(False)]
    assert alarms[["meter", "time", "kw"]].to_numpy().tolist() == [["b", HOURS[300], 90]]
    assert "needs more than 96 values" in rows["status"].iloc[-1]


@pytest.mark.parametrize("model", ["timer_xl", "sundial", "naive_forecaster"])
def test_detect_works_with_any_forecaster(node, model):
    rows = python(fleet_detect, node, READINGS[400:800], model_id=model)
    assert set(rows["status"]) == {"ok"} and rows["kw_expected"].notna().all()
    assert HOURS[300] in rows["time"][rows["is_anomaly"]].tolist()


def test_detect_needs_no_model(sql, node):
    rows = sql(whole("fleet_detect", "details => true"))
    same = python(fleet_detect, node, details=True)
    pd.testing.assert_frame_equal(plain(rows), plain(same), check_dtype=False)
    alarms = rows[rows["is_anomaly"].astype("boolean").fillna(False)]
    assert alarms[["meter", "time", "kind"]].to_numpy().tolist() == [["b", HOURS[300], "spike"]]


def test_noise_is_rarely_an_anomaly_and_a_second_check_computes_only_what_is_new(node):
    hours = pd.date_range("2026-01-01", periods=832, freq="h")
    data = pd.concat(meter(f"m{n}", 10 + n, hours) for n in range(6))
    first = python(fleet_detect, node, data[data["time"] < hours[800]], model_id="chronos2")
    assert first["is_anomaly"].sum() < len(first) / 2000
    misses, hits = (node.metric("window_cache_total", outcome=n) for n in ("miss", "hit"))
    again = python(fleet_detect, node, data, model_id="chronos2")
    assert node.metric("window_cache_total", outcome="miss") - misses == 6
    assert node.metric("window_cache_total", outcome="hit") - hits > 6 * 20
    assert node.metric("window_cache_bytes") > 0
    # Chronos-2 draws nothing, so another seed only makes its windows new to the cache.
    one = data[data["meter"] == "m0"]
    cold = python(fleet_detect, node, one, model_id="chronos2", model_options="seed=1")
    assert node.metric("window_cache_total", outcome="miss") - misses > 6 + 20
    pd.testing.assert_frame_equal(again[: len(cold)], cold, atol=1e-3)


def test_a_model_that_is_made_anew_gets_no_old_answers(sql, node, weights, tmp_path):
    from safetensors.numpy import load_file, save_file

    expected, file = [], shutil.copytree(weights["timer_xl"], tmp_path / "m") / "model.safetensors"
    for factor in 1, 2:
        save_file({name: factor * tensor for name, tensor in load_file(file).items()}, file)
        sql.execute(f"CREATE MODEL anew USING URI 'file://{file.parent}'")
        expected.append(python(fleet_detect, node, READINGS[:400], model_id="anew")["kw_expected"])
        sql.execute("DROP MODEL anew")
    # The first rows lie in a window that has too little before it for the model.
    assert np.abs(expected[0] - expected[1])[32:].min() > 0


def test_both_run_from_table_to_table(sql, cluster, tmp_path):
    report = tmp_path / "report.html"

    def run(statement):
        process = run_statement(
            cluster, statement, "scores", "readings", "--max-failed=1", f"--report={report}"
        )
        assert process.returncode == 0, process.stdout
        return process.stdout

    sql.execute("CREATE TABLE scores (meter STRING TAG, model STRING TAG, mase DOUBLE FIELD)")
    output = run(
        "INSERT INTO scores SELECT CAST({now} AS TIMESTAMP) AS time, meter, model, mase "
        f"FROM fleet_evaluate({DATA}, models => '{MODELS}', output_length => 24)"
    )
    assert "2 ok, 1 failed" in output and "('new'): timer_xl: " in output
    assert sql("SELECT mase FROM scores")["mase"].count() == 10
    assert "<h2>Scores</h2>" in report.read_text()
    sql.execute("CREATE TABLE alarms (meter STRING TAG, kw DOUBLE FIELD)")
    output = run(
        f"INSERT INTO alarms SELECT time, meter, kw FROM fleet_detect({DATA}, "
        f"since => {HOURS[290].isoformat()}, model_id => 'chronos2') WHERE is_anomaly"
    )
    assert "2 ok, 1 failed, 0 with no rows, 1 with an anomaly" in output
    assert sql("SELECT meter, kw FROM alarms").to_numpy().tolist() == [["b", 90]]
    pictures = re.findall(r' src="[^"]*base64,([^"]*)"', report.read_text())
    assert [b">alarm<" in base64.b64decode(picture) for picture in pictures] == [True, False]
