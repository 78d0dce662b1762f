"""The scheduler's time per request, with 100 to 10,000 requests queued."""

import random
import time

import ainode_batching  # noqa: F401
from iotdb.ainode.core.inference.api import Capacity, Footprint, Job, Plan, Policy
from iotdb.ainode.core.inference.scheduler import DynamicScheduler

DEPTHS, ROUNDS, REQUESTS = (100, 1_000, 10_000), 5, 20_000


def microseconds_per_request(depth: int, padded: bool) -> float:
    draw, jobs = random.Random(0), []
    for number in range(depth + 2 * REQUESTS):
        inputs, outputs = draw.randint(6, 90), draw.choice([2, 3, 6, 12])
        key, shape = (outputs, (inputs, outputs)) if padded else ((), None)
        jobs.append(Job(number, number / 1000, Footprint(key, 1, (inputs + outputs,), shape)))
    scheduler, capacity = DynamicScheduler(Policy(0, 0.5)), Capacity(1, 64, 500)
    for job in jobs[:depth]:
        scheduler.add(job)
    served, began_s = 0, time.perf_counter()
    while served < REQUESTS:
        plan = scheduler.plan(capacity, 1e6)
        assert isinstance(plan, Plan)
        scheduler.report(plan, len(plan.jobs), 1e6)
        for job in jobs[depth + served : depth + served + len(plan.jobs)]:
            scheduler.add(job)
        served += len(plan.jobs)
    return 1e6 * (time.perf_counter() - began_s) / served


if __name__ == "__main__":
    for name in ("packed", "padded"):
        rounds = [
            [microseconds_per_request(depth, name == "padded") for depth in DEPTHS]
            for _ in range(ROUNDS)
        ]
        for depth, times in zip(DEPTHS, zip(*rounds, strict=True), strict=True):
            print(f"{name}, {depth:6} queued: {sorted(times)[ROUNDS // 2]:.1f} µs per request")
