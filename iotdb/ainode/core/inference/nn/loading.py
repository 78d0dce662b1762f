from __future__ import annotations

import pkgutil
from pathlib import Path

from ..api import ModelFacts
from .checkpoint import PLAIN, Checkpoint, Setup
from .executor import Executor
from .facts import packable
from .lanes import Lanes


def open_executor(facts: ModelFacts, folder: Path, device: str, setup: Setup = PLAIN) -> Executor:
    facts = packable(facts)
    executor = pkgutil.resolve_name(facts.executor)(facts, Checkpoint(folder, device, setup))
    return Lanes(executor, facts) if device == "cpu" else executor
