"""The fused attention cuts heads that are too wide for a thread's registers into parts."""

import pytest
import torch

from iotdb.ainode.core.inference.nn.checkpoint import PLAIN, Setup, open_executor
from iotdb.ainode.core.inference.nn.packer import ExecutorPipeline
from iotdb.ainode.core.inference.worker.probes import probe_requests
from support.golden import assert_within_bound
from support.small_models import facts_of

fused = pytest.importorskip("iotdb.ainode.core.inference.nn.fused", reason="It needs Triton")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "horizon"), [("chronos_bolt", 8), ("timesfm", 130)])
def test_heads_that_are_cut_into_parts_give_the_plain_answers(name, horizon, small, monkeypatch):
    """The small models' heads have 20 and 40 features. TimesFM's second pass reads its cache."""
    monkeypatch.setattr(fused, "_SCORE_FEATURES", 16)
    monkeypatch.setattr(fused, "_OUTPUT_FEATURES", 16)
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    facts = facts_of(name, small[name])
    requests = probe_requests(facts, [(1, 560, horizon, {}), (1, 40, 3, {})], name)
    answers, expected = (
        ExecutorPipeline(facts, open_executor(facts, small[name], device, setup)).forecast(requests)
        for setup in (Setup(fused=True), PLAIN)
    )
    for request, answer, wanted in zip(requests, answers, expected, strict=True):
        assert_within_bound(request.series, answer, wanted)
