"""The machine's float32 matrix-multiply peak, and the arithmetic that requests need."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iotdb.ainode.core.inference.api import Request
from iotdb.ainode.core.inference.families.chronos2.facts import Chronos2Facts
from iotdb.ainode.core.inference.families.recognise import recognise
from iotdb.ainode.core.inference.families.sundial.facts import SundialFacts
from iotdb.ainode.core.inference.nn.facts import PackableFacts
from iotdb.ainode.core.inference.worker.worker import torch_device

from .workloads import Order

_WIDTH, _HIDDEN = 768, 3072
# Measured on the published weights; see SparseInputLinear.
_CHRONOS_ACTIVE_SHARE = 0.08


def peak_flops(device: str, threads: int) -> float:
    """The best of `F.linear` and reordered oneDNN, over batch sizes."""
    import torch

    from iotdb.ainode.core.inference.nn.linear import Linear, fastest_cpu_kernel

    torch.set_num_threads(threads)
    on_cpu, best = device == "cpu", 0.0
    place = torch_device(device)
    kernels: set[type[Linear]] = {Linear, fastest_cpu_kernel() if on_cpu else Linear}
    for kernel in kernels:
        layer = kernel(torch.randn(_HIDDEN, _WIDTH, device=place), None)
        for rows in (256, 1024) if on_cpu else (4096, 16384):
            x = torch.randn(rows, _WIDTH, device=place)
            for _ in range(20):
                began_s = time.perf_counter()
                layer(x)[0, 0].item()
                best = max(best, 2 * rows * _WIDTH * _HIDDEN / (time.perf_counter() - began_s))
    return best


def needed_flops(model: str, folder: Path, orders: Sequence[Order]) -> float:
    """The mean per request, in the layers' matrices only, after every exact saving that we know.

    Attention, embeddings and element-wise work are left out, so our share of the peak is a floor.
    """
    (facts,) = recognise(model, folder, built_in=True, has_pipeline=True)
    assert isinstance(facts, PackableFacts)
    config = json.loads((folder / "config.json").read_text())
    square, products = facts.width**2, 0.0
    # The cost depends only on the shape, and a GPU answers many thousands of each.
    shapes = Counter((len(order.sensors), order.points, order.horizon) for order in orders)
    for (targets, points, horizon), count in shapes.items():
        request = Request(0, model, facts.context(np.zeros((targets, points)), {}), horizon)
        passes = facts.passes(request)
        tokens, read = float(sum(passes)), len(passes)
        if isinstance(facts, Chronos2Facts):
            across = 1 if request.targets == 1 else 4
            per_token = 4 + across + config["d_ff"] / facts.width * (1 + _CHRONOS_ACTIVE_SHARE)
            read = request.targets * sum(facts.output_patches(request))
        else:
            per_token = 4 + 3 * config["intermediate_size"] / facts.width
        if isinstance(facts, SundialFacts):
            tokens -= read * facts.sampler_work(request.options)
            products += count * read * facts.sampler_work(request.options) * facts.token_cost
        # In the last layer, a token that is not read needs only its key and value.
        products += count * (tokens * ((facts.layers - 1) * per_token + 2) + read * (per_token - 2))
    return 2 * square * products / len(orders)
