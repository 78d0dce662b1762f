"""The machine's float32 matrix-multiply peak, and the arithmetic that requests need."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iotdb.ainode.core.inference.api import Request
from iotdb.ainode.core.inference.families.benchmark import benchmark_of
from iotdb.ainode.core.inference.families.registry import our_families
from iotdb.ainode.core.inference.nn.facts import packable
from iotdb.ainode.core.inference.store.files import read_config
from iotdb.ainode.core.inference.worker.loading import torch_device

from .workloads import Order

_WIDTH, _HIDDEN = 768, 3072


def peak_flops(device: str, threads: int) -> float:
    """The best of `F.linear` and our compiled product, over batch sizes."""
    import torch

    from iotdb.ainode.core.inference.nn.checkpoint import cpu_kernels
    from iotdb.ainode.core.inference.nn.linear import Linear

    torch.set_num_threads(threads)
    on_cpu, best = device == "cpu", 0.0
    place = torch_device(device)
    kernels: set[type[Linear]] = {Linear, cpu_kernels().float32_layer if on_cpu else Linear}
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
    config = read_config(folder)
    facts, products = packable(our_families()[model].read_facts(config)), 0.0
    needed = benchmark_of(model).products
    # The cost depends only on the shape, and a GPU answers many thousands of each.
    shapes = Counter((len(order.sensors), order.points, order.horizon) for order in orders)
    for (targets, points, horizon), count in shapes.items():
        request = Request(0, model, facts.context(np.zeros((targets, points)), {}), horizon)
        products += count * needed(facts, config, request)
    return 2 * facts.width**2 * products / len(orders)
