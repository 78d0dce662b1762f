import json
import os
import re
import socket
import subprocess
import sys

import pytest

from ainode_batching._harness.local.node import NO_DOWNLOADS, LocalNode
from ainode_batching._harness.local.processes import Process, free_port
from support.file_forms import FORMS, RATIO
from support.nodes import STAND_IN, WITH_TEST_PLUGINS, start_command
from support.settings import write_properties
from support.small_models import brief_sundial

COMMAND = [sys.executable, "-m", "ainode_batching"]


def run(folder, *words, env=WITH_TEST_PLUGINS, command=COMMAND):
    return subprocess.run(
        [*command, *map(str, words)],
        cwd=folder,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )


@pytest.fixture(params=["standalone", "stand-in", "stock"])
def host(request):
    """(command, environment)"""
    if request.param == "stock":
        return start_command(request.getfixturevalue("stock_python")), WITH_TEST_PLUGINS
    return start_command(), STAND_IN if request.param == "stand-in" else WITH_TEST_PLUGINS


def summary_of_a_start(form, command, env, home):
    encoding = {"notepad utf-16": "utf-16-le", "utf-16 big-endian": "utf-16-be"}.get(form, "utf-8")
    port = f"\nain_rpc_port={free_port()}\nain_metric_level=OFF\n".encode(encoding)
    write_properties(home, FORMS[form] + port)
    words = [*command, "--no-cluster", "--home", str(home)]
    node = Process(form, words, home / "out.log", env | NO_DOWNLOADS)
    try:
        node.wait_until(lambda: "Serving on" in node.log.read_text())
    finally:
        node.stop(0)
    (summary,) = re.findall("Dynamic batching(.*)", node.log.read_text())
    assert "(ratio 0.4)" in summary and "profile throughput, window 7 ms" in summary
    return summary


def test_a_file_that_notepad_saved_starts_the_node(host, tmp_path):
    """tests/unit/tuning/test_properties_file.py reads every form."""
    summary_of_a_start("notepad utf-16", *host, tmp_path)


def test_stocks_own_parser_stops_no_form_from_starting_the_same_node(stock_python, tmp_path):
    command = start_command(stock_python)
    summaries = {
        summary_of_a_start(form, command, WITH_TEST_PLUGINS, tmp_path / str(number))
        for number, form in enumerate(FORMS)
    }
    assert len(summaries) == 1


def test_a_bad_file_stops_the_start_with_every_problem(host, tmp_path):
    write_properties(tmp_path, f"{RATIO}=55%\nain_rpc_port=http\n")
    stopped = run(tmp_path, command=host[0], env=host[1])
    assert stopped.returncode == 2
    assert f"line 1: {RATIO}" in stopped.stderr and "line 2: ain_rpc_port" in stopped.stderr


def test_a_start_that_cannot_work_says_why(tmp_path):
    assert "needs stock AINode" in run(tmp_path, "start", "--plugin").stderr
    assert "is not a folder" in run(tmp_path, "start", "--home", "missing").stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        write_properties(tmp_path, f"ain_rpc_port={taken.getsockname()[1]}")
        stopped = run(tmp_path, "start")
    assert stopped.returncode == 2 and "Cannot listen on 127.0.0.1" in stopped.stderr


def test_explain_shows_another_machines_settings_and_no_password(tmp_path):
    write_properties(
        tmp_path, "ain_metric_iotdb_reporter_password=hunter2\nain_inference_max_batch_size=9"
    )
    shown = run(tmp_path, "explain", "--json", "--device-memory", "16G", "--cores", 3).stdout
    entries = json.loads(shown)
    assert entries["memory_budget_bytes"] == {"value": int(0.55 * 16 * 1024**3), "source": "probe"}
    assert (entries[RATIO]["value"], entries["threads"]["value"]) == (0.55, 3)
    assert entries["ain_inference_max_batch_size"]["source"].endswith("line 2")
    assert "hunter2" not in shown + run(tmp_path, "explain").stdout
    write_properties(tmp_path, f"{RATIO}=55")
    assert run(tmp_path, "explain").returncode == 2


def test_explain_on_an_ascii_terminal(tmp_path):
    write_properties(tmp_path, "cluster_name=Zoë")
    shown = run(tmp_path, "explain", env=WITH_TEST_PLUGINS | {"PYTHONIOENCODING": "ascii"})
    assert shown.returncode == 0 and "Zo\\xeb" in shown.stdout


@pytest.mark.parametrize(
    ("batcher", "status"), [("auto", 0), ("support.plugins:LeaksBetweenRequests", 1)]
)
def test_verify(batcher, status, tmp_path, tmp_path_factory):
    sundial = brief_sundial(tmp_path_factory.mktemp("sundial"))
    LocalNode(tmp_path, {"sundial": sundial}, {"ain_inference_batcher": batcher})
    verified = run(tmp_path, "verify", "sundial")
    assert verified.returncode == status
    assert "ok   packed: 23 requests, largest difference" in verified.stdout
    assert run(tmp_path, "verify", "nope").returncode == 2


@pytest.fixture(scope="module")
def other(weights, tmp_path_factory):
    with LocalNode(tmp_path_factory.mktemp("other"), {"timer_xl": weights["timer_xl"]}) as node:
        yield node


@pytest.mark.parametrize("load", ["closed", "bursts"])
def test_bench_compares_sides_and_writes_its_results(load, other, weights, tmp_path):
    words = f"bench --model timer_xl --weights {weights['timer_xl']} --load {load}"
    words += " --clients 8 --rate 40"
    words += f" --against 127.0.0.1:{other.port}:2 --side max_batch_size=1 --seconds 0.5 --rounds 1"
    finished = run(tmp_path, *words.split())
    assert finished.returncode == 0, finished.stderr
    (file,) = tmp_path.glob("bench-results/*.json")
    theirs, ours = (row["median"] for row in json.loads(file.read_text())["results"])
    assert ours["speed_ratio"] == pytest.approx(ours["per_second"] / theirs["per_second"])
    assert (ours["batch_size"], ours["failed"]) == (1, 0)
    assert file.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_bench_times_a_fleet(weights, tmp_path):
    words = f"bench --model timer_xl --weights {weights['timer_xl']} --load fleet --series 50"
    finished = run(tmp_path, *words.split(), "--rounds", 1)
    assert finished.returncode == 0, finished.stderr
    (file,) = tmp_path.glob("bench-results/*.json")
    (row,) = json.loads(file.read_text())["results"]
    assert row["load"] == "Python call" and row["median"]["batch_size"] > 1


def test_bench_times_a_restart_also_beside_a_busy_process(weights, tmp_path):
    words = f"bench --model timer_xl --weights {weights['timer_xl']} --load restart --busy 1"
    finished = run(tmp_path, *words.split(), "--rounds", 1)
    assert finished.returncode == 0, finished.stderr
    (file,) = tmp_path.glob("bench-results/*.json")
    quiet, busy = (row["median"] for row in json.loads(file.read_text())["results"])
    assert busy["slowdown"] == pytest.approx(busy["restart_s"] / quiet["restart_s"])
    assert quiet["peak_mib"] > 200


def test_bench_sends_load_to_loopback_only(tmp_path):
    refused = run(tmp_path, "bench", "--against", "not-an-address:10810")
    assert refused.returncode == 2 and "loopback" in refused.stderr
