"""Schedulers with the faults that a user's might have. A job of `BAD_ROWS` rows upsets most."""

import math
from dataclasses import replace

from iotdb.ainode.core.inference.api import Plan, Trigger, Wait
from iotdb.ainode.core.inference.scheduler import FifoScheduler

BAD_ROWS = 3


class CannotBeBuilt(FifoScheduler):
    def __init__(self, policy):
        raise RuntimeError("built badly")


class RaisesAlways(FifoScheduler):
    def plan(self, capacity, now_s):
        raise RuntimeError("never plans")


class RaisesWhenAdding(FifoScheduler):
    def add(self, job):
        super().add(job)
        if job.footprint.rows == BAD_ROWS:
            raise RuntimeError("added badly")


class RaisesWhenRemoving(FifoScheduler):
    """Its plans are sound, and the engine removes a job only when the caller has gone."""

    def plan(self, capacity, now_s):
        return Plan((self._queue.popitem(last=False)[1],), Trigger.IDLE)

    def remove(self, job):
        raise RuntimeError("removed badly")


class RaisesOnAReport(FifoScheduler):
    def report(self, plan, answered, now_s):
        raise RuntimeError("counted badly")


class NewestFirst(FifoScheduler):
    """It plans one job at a time, and spoils the plan of a bad one."""

    def plan(self, capacity, now_s):
        _, job = self._queue.popitem()
        plan = Plan((job,), Trigger.IDLE)
        return self.spoil(plan) if job.footprint.rows == BAD_ROWS else plan

    def spoil(self, plan):
        raise RuntimeError("planned badly")


class PlansAJobTwice(NewestFirst):
    def spoil(self, plan):
        return replace(plan, jobs=plan.jobs * 2)


class PlansNothing(NewestFirst):
    def spoil(self, plan):
        return replace(plan, jobs=())


class PlansACopy(NewestFirst):
    def spoil(self, plan):
        return replace(plan, jobs=(replace(plan.jobs[0]),))


class MixesKeys(NewestFirst):
    def spoil(self, plan):
        return replace(plan, jobs=(*plan.jobs, *self._queue.values()))


class InventsATrigger(NewestFirst):
    def spoil(self, plan):
        return replace(plan, trigger="whim")


class ReturnsAList(NewestFirst):
    def spoil(self, plan):
        return list(plan.jobs)


class WaitsForNoTime(NewestFirst):
    def spoil(self, plan):
        return Wait(math.nan)
