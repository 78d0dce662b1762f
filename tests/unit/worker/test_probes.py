"""A pipeline gets only probes that its family's `check` accepts, as it does with real requests."""

from pathlib import Path

import numpy as np
import pytest

from iotdb.ainode.core.inference.api import InvalidRequest, ModelFacts
from iotdb.ainode.core.inference.batching.base import Model
from iotdb.ainode.core.inference.batching.registry import strategies_to_try
from iotdb.ainode.core.inference.worker import probes
from iotdb.ainode.core.inference.worker.selfcheck import select_strategy

RULES = {
    "positive": lambda series: series > 0,
    "shares": lambda series: (series > 0) & (series < 1),
    "counts": lambda series: (series >= 0) & (series % 1 == 0),
}


def facts_that_require(rule):
    class Choosy(ModelFacts):
        def check(self, request):
            if not rule(request.series).all():
                raise InvalidRequest("These values are not allowed.")

    return Choosy(fills_horizon=True)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_every_probe_is_kept_and_acceptable(rule):
    facts = facts_that_require(rule)
    requests = probes.basic_requests(facts, "m") + probes.typical_requests(facts, 8, "m")
    assert len(requests) == len(facts.probes()) + 8
    for request in requests:
        assert rule(request.series).all() and request.series.std() > 0


def test_a_probe_that_no_form_makes_acceptable_is_left_out():
    facts = facts_that_require(lambda series: np.array(series.shape[1] <= 96))
    assert [request.points for request in probes.basic_requests(facts, "m")] == [96, 96]


def test_the_log_says_if_the_reference_itself_gives_no_number(caplog):
    class GivesNan:
        takes_requests = True

        def forecast(self, requests):
            return [np.full((1, request.horizon), np.nan) for request in requests]

    def open_model(facts):
        return Model(facts, Path(), open_host_pipeline=lambda _: GivesNan())

    select_strategy(strategies_to_try([ModelFacts()], "auto"), open_model)
    assert "the reference's own answer holds NaN or infinity" in caplog.text
