from __future__ import annotations

from ..api.loading import find_class
from .base import Scheduler
from .dynamic import DynamicScheduler
from .fifo import FifoScheduler

_BUILT_IN: dict[str, type[Scheduler]] = {"dynamic": DynamicScheduler, "fifo": FifoScheduler}


def find_scheduler(name: str) -> type[Scheduler]:
    return find_class(name, Scheduler, _BUILT_IN)
