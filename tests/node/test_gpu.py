"""Recovery on a real card."""

import pytest

from ainode_batching._harness.local.node import LocalNode
from iotdb.ainode.core.inference.tuning.gpus import list_gpus
from support.golden import WAVE, assert_within_bound
from support.nodes import WITH_TEST_PLUGINS, ask, at_once

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not list_gpus(), reason="needs a CUDA GPU")]


@pytest.fixture
def node(weights, tmp_path):
    keys = {
        "ain_inference_batcher": "support.plugins:HarmsTheCard",
        "ain_inference_batch_waiting_window_in_ms": 100,
    }
    with LocalNode(
        tmp_path, {"timer_xl": weights["timer_xl"]}, keys, env=WITH_TEST_PLUGINS
    ) as node:
        node.load("timer_xl", "0")
        yield node


def test_a_batch_that_runs_out_of_memory_is_answered_in_parts(node, tmp_path):
    expected = ask(node, "timer_xl", WAVE, 200)
    (tmp_path / "exhaust").touch()
    for answer in at_once(lambda _: ask(node, "timer_xl", WAVE, 200), range(8)):
        assert_within_bound(WAVE, answer, expected)
    assert "ran out of memory" in node.log()
    assert "it restarts" not in node.log()


def test_a_pool_with_a_broken_context_is_replaced(node, tmp_path):
    expected = ask(node, "timer_xl", WAVE, 200)
    (tmp_path / "break").touch()
    assert_within_bound(WAVE, ask(node, "timer_xl", WAVE, 200), expected)
    assert node.metric("pool_restarts_total") == 1
