"""Subclasses of `PackedBatcher` that only log and call `super()`.

They are meant to run at the default's rate. With `tests` on PYTHONPATH, measure one with
`ainode-batching bench --batcher support.logging_batchers:LogsSteps`.
"""

import logging

from iotdb.ainode.core.inference.batching import PackedBatcher

log = logging.getLogger(__name__)


class LogsSteps(PackedBatcher):
    """Overrides the methods that take requests."""

    @classmethod
    def footprint(cls, facts, request):
        log.info("pricing %s for %d points", request.series.shape, request.horizon)
        return super().footprint(facts, request)

    def step(self, requests, max_work):
        log.info("stepping %d series", len(requests))
        return super().step(requests, max_work)


class LogsBatches(PackedBatcher):
    """Overrides the method that takes whole batches."""

    def step_batches(self, batches, max_work):
        log.info("stepping %d series", sum(map(len, batches.values())))
        return super().step_batches(batches, max_work)
