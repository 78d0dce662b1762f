"""What an acceleration is compared on must reach all of it."""

from collections import defaultdict

import pytest
import torch

from iotdb.ainode.core.inference.nn import arithmetic, fused, kernels, launch
from iotdb.ainode.core.inference.nn.checkpoint import Checkpoint, open_executor
from iotdb.ainode.core.inference.worker import acceleration
from iotdb.ainode.core.inference.worker.trials import Trials
from support.small_models import ARCHITECTURES, facts_of

pytest.importorskip("triton", reason="Triton is not on this platform")


def shift_in_trials(name, folder):
    facts = facts_of(name, folder)
    executor = open_executor(facts, folder, "cpu")._executor
    trials = Trials(name, facts, executor, on_gpu=True)
    return lambda: trials.shift(executor)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_they_land_in_every_graph_and_past_the_largest_and_span_tiles(name, small, monkeypatch):
    graphs, hit, lengths = {}, defaultdict(set), set()
    run, attention = launch.Launcher.run, kernels.Kernels.attention

    def launcher(self, network, dummies):
        made = launch.Launcher(network, self.device, [])
        graphs[made] = [(d.variant, launch.Packing(d.arrays, self.device)) for d in dummies]
        return made

    def watched(self, work, *place):
        fits = [kind == work.variant and room.holds(work.arrays) for kind, room in graphs[self]]
        hit[self].add([*fits, True].index(True))
        return run(self, work, *place)

    def attend(self, queries, keys, *more, **named):
        lengths.add(int(queries.max()))
        return attention(self, queries, keys, *more, **named)

    monkeypatch.setattr(Checkpoint, "launcher", launcher)
    shift = shift_in_trials(name, small[name])
    monkeypatch.setattr(launch.Launcher, "run", watched)
    monkeypatch.setattr(kernels.Kernels, "attention", attend)
    assert shift() < acceleration._MAX_EXACT_SHIFT
    assert hit == {made: set(range(len(rooms) + 1)) for made, rooms in graphs.items()}
    assert max(lengths) > 2 * fused._TILE


def truncating_product(self, operand):
    """As tensor cores add: exactly within each 8 products, and then rounded toward zero."""
    total = torch.zeros(len(operand), len(self._weight))
    for left, right in zip(operand.split(8, 1), self._weight.split(8, 1), strict=True):
        exact = torch.addmm(total.double(), left.double(), right.double().t())
        # Clearing the 29 bits that float32 lacks.
        total = exact.view(torch.int64).bitwise_and_(-(2**29)).view(torch.float64).float()
    return total


def test_split_float16_makes_up_for_a_truncating_accumulator(monkeypatch):
    monkeypatch.setattr(arithmetic.SplitLinear, "product", truncating_product)
    weight, x = torch.randn(2, 200, 768, generator=torch.Generator().manual_seed(1))
    right = x.double() @ weight.double().t()

    def shortfall():
        return 1 - (arithmetic.SplitLinear(weight, None)(x) * right).sum() / right.square().sum()

    corrected = shortfall()
    monkeypatch.setattr(arithmetic.SplitLinear, "_rounding_correction", lambda *_: 1)
    assert shortfall() > 1e-6 and abs(corrected) < shortfall() / 10
