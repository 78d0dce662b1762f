from __future__ import annotations

from abc import ABC, abstractmethod

from ..api import Capacity, Job, Plan, Policy, Wait


class Scheduler(ABC):
    """Chooses the next step for one model's pools.

    Every job that is added and not removed appears in exactly one plan. The jobs of a plan share
    one footprint key, and none belongs to another pool. Bounds, timeouts and replies are the
    engine's concern. All calls come from one thread and must not block.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    @abstractmethod
    def add(self, job: Job) -> None:
        """Queue a new request, or the next step of a started one."""

    @abstractmethod
    def remove(self, job: Job) -> None:
        """Forget a queued job whose caller is gone."""

    @abstractmethod
    def plan(self, capacity: Capacity, now_s: float) -> Plan | Wait | None:
        """Take a batch out of the queue for a free pool. None: there is nothing for that pool."""

    def report(self, plan: Plan, answered: int, now_s: float) -> None:  # noqa: B027
        """The plan has run, and `answered` of its requests are finished."""
