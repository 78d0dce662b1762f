"""Who runs when. Pure policy: no torch, threads, sockets or sleeps; the time is passed in."""

from ..api.loading import find_class
from .base import Scheduler
from .draft import Draft
from .dynamic import DynamicScheduler
from .fifo import FifoScheduler

__all__ = ["Draft", "DynamicScheduler", "FifoScheduler", "Scheduler"]


def find_scheduler(name: str) -> type[Scheduler]:
    return find_class(name, Scheduler, {"dynamic": DynamicScheduler, "fifo": FifoScheduler})
