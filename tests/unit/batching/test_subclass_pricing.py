"""How the node prices and cuts a fleet for a subclass of `PackedBatcher`."""

import logging
from dataclasses import replace

import numpy as np
import pytest

from iotdb.ainode.core.inference.api import Params
from iotdb.ainode.core.inference.batching import PackedBatcher
from iotdb.ainode.core.inference.batching.pricing import footprint_of_shape
from support import logging_batchers
from support.rig import Rig, StubFacts


def jobs_for_a_fleet(batcher, **fleet):
    """The first value of each series, for each job that reached a pool."""
    rig = Rig(batcher=batcher).loaded()
    caller = rig.send_fleet(60, **fleet)
    rig.run(5)
    assert caller.answered
    return [
        [values[0, 0] for values in job.history]
        for step in rig.steps
        for batch, counts in step.command.batches
        for job in batch.split(list(counts.values()))
    ]


@pytest.mark.parametrize("name", ["LogsSteps", "LogsBatches"])
def test_a_subclass_that_logs_gets_the_same_ranges_as_the_default(name):
    expected = jobs_for_a_fleet("packed", points=[16, 40])
    assert len(expected) < 10
    assert jobs_for_a_fleet(f"{logging_batchers.__name__}:{name}", points=[16, 40]) == expected


def test_an_overridden_footprint_is_asked_once_for_each_shape(caplog):
    rig = Rig(batcher=f"{logging_batchers.__name__}:LogsSteps").loaded()
    with caplog.at_level(logging.INFO, logging_batchers.__name__):
        for _ in range(2):
            rig.send_fleet(60, points=[16, 40], horizon=3)
            rig.send(points=16, horizon=3)
    assert caplog.messages == ["pricing (1, 16) for 3 points", "pricing (1, 40) for 3 points"]


class KeyedByValue(PackedBatcher):
    @classmethod
    def footprint(cls, facts, request):
        try:
            key = int(request.series[0, 0]) // 7
        except Exception:
            key = 0
        return replace(super().footprint(facts, request), key=key)


class RunsAlone(PackedBatcher):
    @classmethod
    def footprint(cls, facts, request):
        return replace(super().footprint(facts, request), key=None)


def test_a_footprint_that_reads_values_gets_them_and_a_range_has_one_key():
    jobs = jobs_for_a_fleet(f"{__name__}:KeyedByValue")
    assert all(len({int(mark) // 7 for mark in job}) == 1 for job in jobs)
    assert max(map(len, jobs)) == 7


def test_series_that_must_run_alone_form_no_range():
    assert set(map(len, jobs_for_a_fleet(f"{__name__}:RunsAlone"))) == {1}


@pytest.mark.parametrize(
    "read",
    [
        lambda request: request.id,
        lambda request: request.series.mean(),
        lambda request: np.asarray(request.series),
        lambda request: np.any(request.series == 0),
        lambda request: request.series + 1,
        lambda request: list(request.past_covariates),
        lambda request: request.future_covariates is None,
        lambda request: replace(request, horizon=1),
    ],
)
def test_no_shape_is_priced_by_a_footprint_that_reads_more(read):
    class Reads(PackedBatcher):
        @classmethod
        def footprint(cls, facts, request):
            read(request)
            return super().footprint(facts, request)

    params = Params("m", covariates=1)
    assert footprint_of_shape(PackedBatcher, StubFacts(), params, 32, 4).passes == (2,)
    assert footprint_of_shape(Reads, StubFacts(), params, 32, 4) is None
