from __future__ import annotations

from pathlib import Path
from typing import Any

from ...api import ModelFacts
from ..models.chronos2 import Chronos2Facts
from ..models.packable import PackableFacts
from ..models.sundial import SundialFacts
from ..models.timer_xl import TimerFacts
from .base import Executor
from .checkpoint import Checkpoint
from .chronos2 import Chronos2
from .lanes import Lanes
from .sundial import Sundial
from .timer_xl import TimerXl

_EXECUTORS: dict[type[ModelFacts], Any] = {
    Chronos2Facts: Chronos2,
    TimerFacts: TimerXl,
    SundialFacts: Sundial,
}


def open_executor(facts: ModelFacts, folder: Path, device: str) -> Executor:
    executor = _EXECUTORS[type(facts)](facts, Checkpoint(folder, device))
    return (
        Lanes(executor, facts) if device == "cpu" and isinstance(facts, PackableFacts) else executor
    )
