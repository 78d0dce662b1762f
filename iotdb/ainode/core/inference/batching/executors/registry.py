from __future__ import annotations

import pkgutil
from pathlib import Path

from ...api import ModelFacts
from ..families import our_families
from ..models.packable import PackableFacts
from .base import Executor
from .checkpoint import PLAIN, Checkpoint, Setup
from .lanes import Lanes


def open_executor(facts: ModelFacts, folder: Path, device: str, setup: Setup = PLAIN) -> Executor:
    names: dict[object, str] = {f.facts: f.executor for f in our_families().values() if f.executor}
    executor = pkgutil.resolve_name(names[type(facts)])(facts, Checkpoint(folder, device, setup))
    return (
        Lanes(executor, facts) if device == "cpu" and isinstance(facts, PackableFacts) else executor
    )
