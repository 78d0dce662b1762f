"""What recording the metrics costs the node for each request, in batches of 16."""

import timeit

import ainode_batching  # noqa: F401
from iotdb.ainode.core.inference.api import Trigger
from iotdb.ainode.core.inference.api.events import BatchRan, RequestsEnded
from iotdb.ainode.core.inference.telemetry.metrics import Metrics

BATCH, BATCHES = 16, 500
metrics = Metrics("cluster", 1, "ALL", {}, list)


def one_batch() -> None:
    metrics.record(BatchRan("timer_xl", "cpu", Trigger.IDLE, BATCH, 24, 0, 0.05, 0))
    metrics.record(RequestsEnded("timer_xl", "ok", "cpu", [0.1] * BATCH, [0.05] * BATCH))


if __name__ == "__main__":
    seconds = sorted(timeit.repeat(one_batch, number=BATCHES, repeat=7))[3]
    print(f"{1e6 * seconds / BATCHES / BATCH:.1f} µs per request")
