"""Each executor's graphs have their own stream: real ones on a GPU, and else recorded."""

import gc

import numpy as np
import pytest
import torch

from iotdb.ainode.core.inference.nn.executor import finish
from iotdb.ainode.core.inference.nn.launch import Launcher, Work, zeros

pytest.importorskip("triton", reason="Triton is not on this platform")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_graphs")]

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
WIDTH = 64


def doubling_launcher(streams_seen):
    weight = 2 * torch.eye(WIDTH, dtype=torch.float64, device=DEVICE)

    def network(inputs, work):
        streams_seen.append(torch.cuda.current_stream(DEVICE))
        yield 0.5
        return [inputs["values"].view(-1, WIDTH) @ weight]

    return Launcher(network, DEVICE, [Work(zeros({}, values=rows * WIDTH)) for rows in (1, 4)])


@pytest.mark.parametrize("loser", [0, 1])
def test_destroying_one_executors_graphs_leaves_anothers_working(loser):
    launchers = [doubling_launcher([]), doubling_launcher([])]
    del launchers[loser]
    gc.collect()
    torch.cuda.empty_cache()
    values = np.arange(3.0 * WIDTH)
    with torch.inference_mode():
        (doubled,) = finish(launchers[0].run(Work({"values": values}, results=3)))
    np.testing.assert_array_equal(doubled.ravel(), 2 * values)


def test_graphs_warm_up_on_the_stream_that_captures_them():
    streams_seen = []
    doubling_launcher(streams_seen)
    assert streams_seen == [streams_seen[0]] * 4
    assert streams_seen[0] != torch.cuda.current_stream(DEVICE)
