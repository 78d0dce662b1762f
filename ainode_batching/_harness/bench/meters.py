"""Measures what a node and its device do while a load runs."""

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
    """Measure the block's time, CPU and GPU use, and batches.

    The yielded dictionary is filled when the block ends.
    """
    usage: Figures = {}
    before = _counters(node)
    node_cpu_s = _cpu_s(node)
    client_cpu_s = time.process_time()
    began_s = time.monotonic()
    with sampled(lambda: gpu_busy_share(gpu_uuid) if gpu_uuid else None, _GPU_PERIOD_S) as shares:
        yield usage
    seconds = time.monotonic() - began_s
    usage["seconds"] = seconds
    usage["client_cores"] = (time.process_time() - client_cpu_s) / seconds
    if shares:
        usage["gpu_busy"] = statistics.fmean(shares)
    if node:
        usage["node_cores"] = (_cpu_s(node) - node_cpu_s) / seconds
    if node and before:
        requests, batches, padded_tokens, tokens, busy_s = (
            end - start for start, end in zip(before, _counters(node), strict=True)
        )
        usage["batch_size"] = requests / max(1, batches)
        usage["padding"] = padded_tokens / max(1, tokens)
        usage["busy"] = busy_s / seconds
        usage["pool_mib"] = node.metric("memory_bytes") / 1024**2


def cpu_costs(usage: Figures) -> Figures:
    """Return the microseconds of CPU time per series. `usage` must hold `per_second`."""
    return {
        f"{process}_us": 1e6 * usage[f"{process}_cores"] / usage["per_second"]
        for process in ("node", "client")
        if f"{process}_cores" in usage and usage["per_second"]
    }


def _counters(node: LocalNode | None) -> list[float]:
    """Return the values of `_COUNTERS`, or [] if the node is not ours or has no metrics."""
    with contextlib.suppress(OSError):
        if node:
            return [node.metric(name, **labels) for name, labels in _COUNTERS]
    return []


def _cpu_s(node: LocalNode | None) -> float:
    """Return the CPU seconds of the node's main process, without its pools."""
    return sum(node.process.process_tree()[0].cpu_times()[:2]) if node else 0.0


@contextlib.contextmanager
def sampled(read: Callable[[], float | None], period_s: float) -> Iterator[list[float]]:
    """Call `read` periodically on a thread while the block runs, and collect what is not None."""
    values: list[float] = []
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(period_s):
            if (value := read()) is not None:
                values.append(value)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield values
    finally:
        ended.set()
        sampler.join()
