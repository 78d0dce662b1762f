"""From starting a node that had a model loaded to its first answer."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from functools import partial

import psutil

from ..local.node import LOAD_PATIENCE_S, LocalNode
from .meters import sampled
from .samples import Measured, Runs
from .sides import Side
from .workloads import Order

_PERIOD_S = 0.05


def restart_runs(sides: Sequence[Side], order: Order) -> Runs:
    return {(side.name, "restart"): partial(_restart, side, order) for side in sides}


def _restart(side: Side, order: Order) -> Measured:
    node = side.node
    assert node

    def answered() -> bool:
        with node.client() as client:
            return client.forecast(side.target.model, order.series, order.horizon).size > 0

    node.process.stop()
    began_s = time.monotonic()
    node.launch()
    with sampled(partial(_resident_bytes, node), _PERIOD_S) as sizes:
        node.process.wait_until(answered, LOAD_PATIENCE_S)
        seconds = time.monotonic() - began_s
    return {"per_second": 1 / seconds, "restart_s": seconds, "peak_mib": max(sizes) / 1024**2}, []


def _resident_bytes(node: LocalNode) -> float | None:
    """Libraries count once, however many of its processes, or of other programs, map them."""
    with contextlib.suppress(psutil.Error):
        sizes = [each.memory_info() for each in node.process.family()]
        shared = [getattr(size, "shared", 0) for size in sizes]
        return sum(size.rss for size in sizes) - sum(shared) + max(shared)
    return None
