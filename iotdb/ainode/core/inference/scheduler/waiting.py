from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import TypeAlias

from ..api import Job, Policy, Priority

Bucket: TypeAlias = tuple[int, int]


class WaitingRoom:
    """Jobs of one priority that have not started, by age and by length group.

    No operation walks the queue, so a long one costs no more per request than a short one.
    """

    def __init__(self, priority: Priority, policy: Policy) -> None:
        self.priority = priority
        self.rows = 0
        self.work = 0
        self._policy = policy
        self._by_age: OrderedDict[int, Job] = OrderedDict()
        self._groups: dict[Hashable, dict[Bucket, OrderedDict[int, Job]]] = {}

    @property
    def oldest(self) -> Job | None:
        return next(iter(self._by_age.values()), None)

    def add(self, job: Job) -> None:
        buckets = self._groups.setdefault(job.footprint.key, {})
        if (bucket := self._bucket(job)) not in buckets:
            buckets[bucket] = OrderedDict()
        self._by_age[job.id] = buckets[bucket][job.id] = job
        self.rows += job.footprint.rows
        self.work += job.footprint.passes[0]

    def remove(self, job: Job) -> None:
        buckets, bucket = self._groups[job.footprint.key], self._bucket(job)
        del self._by_age[job.id], buckets[bucket][job.id]
        if not buckets[bucket]:
            del buckets[bucket]
        if not buckets:
            del self._groups[job.footprint.key]
        self.rows -= job.footprint.rows
        self.work -= job.footprint.passes[0]

    def groups_for(self, leader: Job, now_s: float) -> list[Iterable[Job]]:
        """The jobs that may share the leader's batch, in groups, in the order to try them."""
        buckets = self._groups.get(leader.footprint.key, {})
        if leader.footprint.padded_shape is None:
            groups: list[Iterable[Job]] = [buckets[bucket].values() for bucket in sorted(buckets)]
            if now_s - leader.arrival_s < self._policy.short_first_s:
                return groups
            return [heapq.merge(*groups, key=lambda job: (job.arrival_s, job.id))]
        # Nearest in length first, since that pads least.
        inputs, outputs = self._bucket(leader)
        nearest = sorted(buckets, key=lambda b: (abs(b[0] - inputs) + abs(b[1] - outputs), b))
        return [buckets[bucket].values() for bucket in nearest]

    def _bucket(self, job: Job) -> Bucket:
        length = job.footprint.work if self._policy.short_first_s else 0
        inputs, outputs = job.footprint.padded_shape or (length, 0)
        return (
            (inputs - 1) // self._policy.input_bucket_tokens,
            (outputs - 1) // self._policy.output_bucket_tokens,
        )
