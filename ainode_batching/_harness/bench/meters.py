"""What a node and its device did while a load ran."""

from __future__ import annotations

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator

from iotdb.ainode.core.inference.tuning.gpus import gpu_busy_share

from ..local.node import LocalNode
from .samples import Figures

_GPU_PERIOD_S = 0.05
_COUNTERS: tuple[tuple[str, dict[str, str]], ...] = (
    ("batch_size_sum", {}),
    ("batch_size_count", {}),
    ("tokens_total", {"kind": "padded"}),
    ("tokens_total", {}),
    ("busy_seconds_total", {}),
)


@contextlib.contextmanager
def metered(node: LocalNode | None, gpu_uuid: str | None) -> Iterator[Figures]:
    """The figures are there once the block has ended."""
    found: Figures = {}
    before = _counters(node)
    node_s, own_s, began_s = _cpu_s(node), time.process_time(), time.monotonic()
    with sampled(lambda: gpu_busy_share(gpu_uuid) if gpu_uuid else None, _GPU_PERIOD_S) as shares:
        yield found
    found["seconds"] = seconds = time.monotonic() - began_s
    found["client_cores"] = (time.process_time() - own_s) / seconds
    if shares:
        found["gpu_busy"] = statistics.fmean(shares)
    if node:
        found["node_cores"] = (_cpu_s(node) - node_s) / seconds
    if node and before:
        members, batches, padded, tokens, busy_s = (
            b - a for a, b in zip(before, _counters(node), strict=True)
        )
        found["batch_size"] = members / max(1, batches)
        found["padding"] = padded / max(1, tokens)
        found["busy"] = busy_s / seconds
        found["pool_mib"] = node.metric("memory_bytes") / 1024**2


def cpu_costs(found: Figures) -> Figures:
    """Microseconds of CPU time for each series, once `per_second` is known."""
    return {
        f"{who}_us": 1e6 * found[f"{who}_cores"] / found["per_second"]
        for who in ("node", "client")
        if f"{who}_cores" in found and found["per_second"]
    }


def _counters(node: LocalNode | None) -> list[float]:
    """Empty for another's node, and for one of ours whose metrics are off."""
    with contextlib.suppress(OSError):
        if node:
            return [node.metric(name, **labels) for name, labels in _COUNTERS]
    return []


def _cpu_s(node: LocalNode | None) -> float:
    """Of the node's own process, without its pools."""
    return sum(node.process.family()[0].cpu_times()[:2]) if node else 0.0


@contextlib.contextmanager
def sampled(read: Callable[[], float | None], period_s: float) -> Iterator[list[float]]:
    """What `read` finds, on a thread, while the block runs."""
    values: list[float] = []
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(period_s):
            if (value := read()) is not None:
                values.append(value)

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield values
    finally:
        ended.set()
        sampler.join()
