"""What recording the metrics costs the node for each request, in batches of 16."""

import timeit

import ainode_batching  # noqa: F401
from iotdb.ainode.core.inference.api import Trigger
from iotdb.ainode.core.inference.api.events import BatchRan, RequestEnded
from iotdb.ainode.core.inference.telemetry.metrics import Metrics

BATCH, BATCHES = 16, 500
metrics = Metrics("cluster", 1, "ALL", {}, list)


def one_batch() -> None:
    metrics.record(BatchRan("timer_xl", "cpu", Trigger.IDLE, BATCH, 24, 0, 0.05, 0))
    for _ in range(BATCH):
        metrics.record(RequestEnded("timer_xl", "ok", "cpu", 0.1, 0.05))


if __name__ == "__main__":
    seconds = sorted(timeit.repeat(one_batch, number=BATCHES, repeat=7))[3]
    print(f"{1e6 * seconds / BATCHES / BATCH:.1f} µs per request")
