from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...api import ModelFacts, Request, Series
from ..models.chronos2 import Chronos2Facts
from ..models.sundial import SundialFacts
from ..models.timer_xl import TimerFacts
from .base import Executor
from .checkpoint import Checkpoint
from .chronos2 import Chronos2
from .sundial import Sundial
from .timer_xl import TimerXl

_EXECUTORS: dict[type[ModelFacts], Any] = {
    Chronos2Facts: Chronos2,
    TimerFacts: TimerXl,
    SundialFacts: Sundial,
}


def open_executor(facts: ModelFacts, folder: Path, device: str) -> Executor[Any]:
    return _EXECUTORS[type(facts)](facts, Checkpoint(folder, device))


class ExecutorPipeline:
    """Stands in for the pipeline on a host that has none for the model."""

    def __init__(self, facts: ModelFacts, folder: Path, device: str) -> None:
        self._facts = facts
        self._executor = open_executor(facts, folder, device)

    def forecast(self, requests: Sequence[Request]) -> list[Series]:
        states = [self._executor.begin(request) for request in requests]
        for _ in self._facts.passes(requests[0]):
            states = self._executor.finish_pass(states)
        return [self._executor.answer(state) for state in states]
