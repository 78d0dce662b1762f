"""Which accelerations a pool keeps. Their times are given, so no test depends on the machine."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from iotdb.ainode.core.inference.batching.registry import ladder
from iotdb.ainode.core.inference.nn.checkpoint import PLAIN, Setup, open_executor
from iotdb.ainode.core.inference.nn.executor import Executor
from iotdb.ainode.core.inference.worker import acceleration, messages, worker
from iotdb.ainode.core.inference.worker.acceleration import OverflowGuard
from support.nodes import WITH_TEST_PLUGINS
from support.small_models import facts_of

H100 = {"float32": 10, "split float16": 3, "float16": 1.3, "bfloat16": 1.25, "int8": 2}


class Pretender(Executor):
    """The plain path's answers, moved by `error`."""

    def __init__(self, plain, setup, error):
        self.plain, self.setup, self.error = plain, setup, error

    def run_pass(self, cohorts):
        results = yield from self.plain.run_pass(cohorts)
        return [replace(each, predicted=each.predicted + self.error) for each in results]


@pytest.fixture
def choose(weights, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    facts = facts_of("timer_xl", weights["timer_xl"])
    monkeypatch.setattr(acceleration, "_GPU_TOKENS", 8)

    def chosen(fast=False, times=H100, fault=lambda setup, plain: 0):
        plain = open_executor(facts, weights["timer_xl"], "cpu")

        def seconds(executor, _):
            setup = getattr(executor, "setup", PLAIN)
            return times[setup.arithmetic] * 0.8 ** (setup.fused + setup.graphs)

        def build(setup):
            return Pretender(plain, setup, fault(setup, plain))

        monkeypatch.setattr(acceleration, "_seconds", seconds)
        return acceleration.choose("m", facts, plain, build, True, fast)

    return chosen


def test_exact_takes_every_exact_acceleration_and_no_other(choose, caplog):
    chosen = choose(fault=lambda setup, _: 1e-5)
    assert chosen.setup == Setup("split float16", fused=True, graphs=True)
    assert str(chosen).startswith("split float16 + fused kernels + graphs (shift ")
    assert 1e-6 < chosen.shift < 1e-5
    assert isinstance(chosen.executor, OverflowGuard)
    assert not caplog.records


@pytest.mark.parametrize(
    ("times", "arithmetic", "guarded"),
    [
        (H100, "float16", True),
        (H100 | {"bfloat16": 1}, "bfloat16", False),
        (H100 | {"int8": 1}, "int8", False),
        (dict.fromkeys(H100, 9.5) | {"float32": 10, "split float16": 30}, "float32", False),
    ],
)
def test_fast_takes_the_clearly_quickest_or_stays_exact(times, arithmetic, guarded, choose):
    chosen = choose(fast=True, times=times)
    assert chosen.setup == Setup(arithmetic, fused=True, graphs=True)
    assert isinstance(chosen.executor, OverflowGuard) == guarded


def test_a_slower_one_is_dropped(choose, caplog):
    assert choose(times=H100 | {"split float16": 20}).setup == Setup(fused=True, graphs=True)
    assert caplog.messages == ["m: without split float16 (a pass takes 2.00 times as long)"]


@pytest.mark.parametrize("error", [1e-3, float("nan")])
def test_a_wrong_one_is_dropped(error, choose, caplog):
    chosen = choose(fault=lambda setup, _: error if setup.graphs else 0)
    assert chosen.setup == Setup("split float16", fused=True)
    assert "m: without graphs (answers shift by" in caplog.text


def test_fast_may_shift_answers_but_not_ruin_them(choose):
    errors = {"float16": 1, "bfloat16": 0.01}
    chosen = choose(fast=True, fault=lambda setup, _: errors.get(setup.arithmetic, 0))
    assert chosen.setup.arithmetic == "bfloat16"


def test_with_no_compiler_the_rest_still_serves(choose, caplog):
    def fault(setup, _):
        if setup.fused:
            raise RuntimeError("Failed to find C compiler")
        return 0

    assert choose(fault=fault).setup == Setup("split float16")
    assert caplog.messages == ["m: without fused kernels (RuntimeError: Failed to find C compiler)"]


def test_one_that_breaks_the_plain_path_too_is_not_passed_over(choose):
    def fault(setup, plain):
        plain._executor = None
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(AttributeError):
        choose(fault=fault)


@pytest.fixture
def load(weights, monkeypatch):
    for name in "return_freed_memory_at_once", "reuse_freed_memory":
        monkeypatch.setattr(worker.libc, name, lambda: None)
    monkeypatch.setattr(worker.gc, "freeze", lambda: None)
    monkeypatch.setattr(worker, "_use_threads", lambda _: None)
    facts = facts_of("timer_xl", weights["timer_xl"])
    spec = messages.ModelSpec("timer_xl", weights["timer_xl"], (facts,))

    def loaded(batcher="auto", **options):
        strategies = tuple(ladder([facts], batcher))
        return worker.Worker().load(messages.Load(spec, "cpu", strategies, 1, **options))

    return loaded


def test_a_pool_reports_its_arithmetic_and_the_shift(load, monkeypatch):
    monkeypatch.setattr(acceleration, "_may_pay_on_the_cpu", lambda _, name: name == "int8")
    times = iter([2, 1] * acceleration._ROUNDS)
    monkeypatch.setattr(acceleration, "_seconds", lambda *_: next(times))
    name, shift = load(precision="fast").arithmetic.split(" (shift ")
    assert name == "int8"
    assert 1e-4 < float(shift.split()[0]) < 0.5
    assert load().arithmetic == "float32"
    for exact in load("padded", precision="fast"), load(precision="fast", accelerate=False):
        assert exact.arithmetic.startswith("exact")


def test_a_pool_that_an_acceleration_has_broken_says_so(load, monkeypatch):
    monkeypatch.setattr(acceleration, "choose", None)
    assert isinstance(load(), messages.Broken)


def test_the_kernels_compile_for_an_h100_and_all_at_load(small):
    pytest.importorskip("triton", reason="Triton is not on this platform")
    folders = [f"{name}={small[name]}" for name in ("chronos2", "sundial")]
    command = [sys.executable, "-m", "support.compile_kernels", "90", "split float16", *folders]
    environment = os.environ | WITH_TEST_PLUGINS | {"TRITON_INTERPRET": "0"}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    compiled = json.loads(finished.stdout)
    names, shared_bytes = zip(*compiled["shared"], strict=True)
    assert set(names) == {"activate", "rotate", "add_normalise", "attend"}
    assert max(shared_bytes) <= 48 * 1024, "more than every CUDA card has"
    assert compiled["late"] == 0
