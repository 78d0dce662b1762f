"""The real batchers and the real retry logic, over a model that echoes its input."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from iotdb.ainode.core.inference.api import Footprint, Request
from iotdb.ainode.core.inference.api.batch import Batch
from iotdb.ainode.core.inference.batching import ExactBatcher, Model, PaddedBatcher
from iotdb.ainode.core.inference.batching.registry import strategies_to_try
from iotdb.ainode.core.inference.families.declared import DeclaredFacts
from iotdb.ainode.core.inference.worker import calibration, loading, messages, worker
from iotdb.ainode.core.inference.worker.isolation import Isolation
from iotdb.ainode.core.inference.worker.memory import MemoryMeter
from iotdb.ainode.core.inference.worker.messages import Calibrate, Failure
from support.plugins import BAD_ROWS, RaisesWhenStepping

MARKED = 666.0
THREADS = torch.get_num_threads()


class Echo:
    def __init__(self, fault=None):
        self.fault, self.calls = fault or (lambda outputs: outputs), 0

    def preprocess(self, items, **_):
        return [item["targets"] for item in items]

    def forecast(self, inputs, output_length, **options):
        self.calls += 1
        noise = [torch.rand(1) if options.get("sample") else 0 for _ in inputs]
        return self.fault(
            [x[:, -1:].expand(-1, output_length) + n for x, n in zip(inputs, noise, strict=True)]
        )

    def postprocess(self, outputs, **_):
        return outputs


def batcher(native, kind=ExactBatcher):
    facts = DeclaredFacts(inputs="left_pad_nan", horizons="prefix", fills_horizon=True)
    return kind(Model(facts, Path(), open_host_pipeline=lambda _: native))


def request(mark, rows=1, points=8, horizon=2, **options):
    series = mark + np.arange(rows)[:, None] / 4 + np.zeros(points)
    return Request(int(mark), "echo", series, horizon, options)


def holding(batcher, requests):
    isolation = Isolation(batcher, lambda: None)
    isolation.add({request.id: Batch.from_request(request) for request in requests})
    return isolation


def run(native, requests, kind=ExactBatcher):
    step = holding(batcher(native, kind), requests).run([asked.id for asked in requests], 10**6)
    return step, step.outcomes


def is_own(request, outcome):
    return np.array_equal(outcome, np.repeat(request.series[:, -1:], request.horizon, axis=1))


def marked(outputs):
    return any(output[0, 0] == MARKED for output in outputs)


@given(
    st.lists(
        st.lists(st.tuples(*[st.integers(1, 9)] * 3), min_size=1, max_size=10),
        min_size=1,
        max_size=4,
    )
)
def test_each_request_gets_its_own_rows_back_whatever_ran_before(batches):
    padded = batcher(Echo(), PaddedBatcher)
    for shapes in batches:
        requests = [request(10 * n, *shape) for n, shape in enumerate(shapes)]
        assert all(map(is_own, requests, padded.step(requests, 10**6)))


@pytest.mark.parametrize("position", range(8))
def test_only_the_culprit_fails_and_it_is_found_by_halving(position):
    def fault(outputs):
        if marked(outputs):
            raise ValueError("saw the marker")
        return outputs

    native, requests = Echo(fault), [request(MARKED if n == position else n) for n in range(8)]
    step, outcomes = run(native, requests)
    assert outcomes.pop(position) == Failure("ValueError: saw the marker")
    del requests[position]
    assert all(map(is_own, requests, outcomes))
    assert (native.calls, step.splits) == (7, 3)


@pytest.mark.parametrize("kind", [ExactBatcher, PaddedBatcher])
@pytest.mark.parametrize(
    "miscount", [lambda o: o[1:], lambda o: o[:1] + o, lambda o: [x[:, 1:] for x in o]]
)
def test_a_wrong_count_or_shape_is_never_delivered(miscount, kind):
    requests = [request(1), request(MARKED), request(3)]
    _, outcomes = run(Echo(lambda o: miscount(o) if marked(o) else o), requests, kind)
    assert isinstance(outcomes[1], Failure)
    assert is_own(requests[0], outcomes[0]) and is_own(requests[2], outcomes[2])


def test_nan_that_spreads_through_a_batch_fails_only_its_source():
    requests = [request(1), request(MARKED), request(3)]
    _, outcomes = run(Echo(lambda o: [x * np.nan for x in o] if marked(o) else o), requests)
    assert "NaN" in outcomes[1].reason
    assert is_own(requests[0], outcomes[0]) and is_own(requests[2], outcomes[2])


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_out_of_memory_splits_the_batch_and_is_reported(error):
    def fault(outputs):
        if sum(map(len, outputs)) > 4:
            raise error
        return outputs

    requests = [*(request(n) for n in range(16)), request(99, rows=5)]
    step, outcomes = run(Echo(fault), requests)
    assert all(map(is_own, requests[:16], outcomes))
    assert isinstance(outcomes[16], Failure) and step.out_of_memory


class TwoSteps(ExactBatcher):
    def __init__(self, model):
        super().__init__(model)
        self._begun = set()

    def step(self, requests, max_work):
        answers = super().step(requests, max_work)
        outcomes = [
            answer if request.id in self._begun else Footprint((), 1, (1,))
            for request, answer in zip(requests, answers, strict=True)
        ]
        self._begun ^= {request.id for request in requests}
        return outcomes

    def release(self, request_id):
        self._begun.discard(request_id)


@pytest.mark.parametrize("spoil", [lambda x: x * np.nan, lambda x: x[:, 1:]], ids=["nan", "shape"])
def test_requests_whose_last_step_goes_wrong_do_not_rejoin_batches_for_ever(spoil):
    spoiling = batcher(Echo(lambda o: list(map(spoil, o))), TwoSteps)
    isolation = holding(spoiling, [request(1), request(2)])
    assert [outcome.key for outcome in isolation.run([1, 2], 99).outcomes] == [(), ()]
    assert [outcome.key for outcome in isolation.run([1, 2], 99).outcomes] == [None, None]
    assert all(
        isinstance(isolation.run([request_id], 99).outcomes[0], Failure) for request_id in (1, 2)
    )


@pytest.fixture
def pool(monkeypatch):
    """A loaded worker, and its pipeline."""
    echo_batcher = batcher(native := Echo())
    monkeypatch.setattr(worker.Cores, "watch", lambda _: None)
    monkeypatch.setattr(loading, "model_opener", lambda *_: lambda facts: echo_batcher.model)
    monkeypatch.setattr(worker, "libc", mock.Mock())
    monkeypatch.setattr(worker.gc, "freeze", lambda: None)
    spec = messages.ModelSpec("echo", Path(), (echo_batcher.model.facts,))
    load = messages.Load(
        spec, "cpu", tuple(strategies_to_try(spec.candidate_facts, "single")), THREADS
    )
    loaded = worker.Worker()
    assert isinstance(loaded.handle_command(load), messages.Loaded)
    return loaded, native


def step_of(mark):
    job = request(mark)
    return messages.Step([job.id], [(Batch.from_request(job), {job.id: 1})], 99, THREADS)


def test_an_interrupted_step_can_be_released_and_so_can_an_unknown_id(pool):
    def interrupt(outputs):
        raise KeyboardInterrupt

    loaded, native = pool
    healthy, native.fault = native.fault, interrupt
    with pytest.raises(KeyboardInterrupt):
        loaded.handle_command(step_of(1))
    native.fault = healthy
    loaded.handle_command(messages.Release([1, 1, 77]))
    assert is_own(request(2), *loaded.handle_command(step_of(2)).unpack())
    assert not loaded._isolation._jobs


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda o: [x * np.nan for x in o] if marked(o) else o, None),
        (lambda o: [x * np.nan for x in o], "its answers hold NaN or infinity"),
        (lambda o: 1 / 0, "ZeroDivisionError: division by zero"),
    ],
)
def test_a_broken_process_is_told_from_a_bad_request(spoil, fault, pool):
    loaded, native = pool
    assert is_own(request(1), *loaded.handle_command(step_of(1)).unpack())
    native.fault = spoil
    report = loaded.handle_command(step_of(MARKED))
    broken = messages.Broken(f"fails on any input ({fault})")
    assert report == broken if fault else isinstance(report.outcomes[0], Failure)


@pytest.mark.parametrize(("used", "trims"), [(1900, 0), (2100, 1)])
def test_a_pool_above_its_share_of_memory_gives_back_what_is_free(used, trims, pool, monkeypatch):
    loaded, _ = pool
    loaded.handle_command(Calibrate(THREADS, 0, activation_bytes=1000))
    monkeypatch.setattr(loaded._meter, "used_bytes", lambda: used)
    monkeypatch.setattr(loaded._meter, "free_unused", free_unused := mock.Mock())
    loaded.handle_command(step_of(1))
    assert free_unused.call_count == trims


def test_a_users_batcher_that_raises_costs_only_that_request():
    requests = [request(1), request(2, BAD_ROWS), request(3)]
    _, outcomes = run(Echo(), requests, RaisesWhenStepping)
    assert [isinstance(outcome, Failure) for outcome in outcomes] == [False, True, False]


class CallsThePipeline(ExactBatcher):
    def step(self, requests, max_work):
        return self.model.pipeline.forecast(requests)


def test_a_model_that_samples_on_request_runs_alone_under_a_users_batcher_too():
    requests = [request(n, sample="yes") for n in range(3)]
    alone = [run(Echo(), [asked])[1][0] for asked in requests]
    np.testing.assert_array_equal(run(Echo(), requests, CallsThePipeline)[1], alone)


@pytest.mark.parametrize("request_s", [0.0001, 0.01, 0.2, 1.4])
def test_calibration_takes_at_most_three_seconds(request_s, monkeypatch):
    now = [0.0]

    def slow(outputs):
        now[0] += 0.01 + request_s * len(outputs)
        return outputs

    monkeypatch.setattr(calibration.time, "perf_counter", lambda: now[0])
    measured = calibration.calibrate(
        batcher(Echo(slow)), Calibrate(1, 1.5, 2**40), MemoryMeter("cpu")
    )
    assert now[0] <= 3
    assert [seconds for _, seconds in measured.timings] == pytest.approx(
        [0.01 + request_s * work / 13 for work, _ in measured.timings]
    )
    assert len(measured.timings) > (request_s < 1)
