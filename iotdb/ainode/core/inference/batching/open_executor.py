from __future__ import annotations

import pkgutil
from pathlib import Path

from ..api import ModelFacts
from ..families.registry import our_families
from ..nn.checkpoint import PLAIN, Checkpoint, Setup
from ..nn.executor import Executor
from ..nn.facts import PackableFacts
from ..nn.lanes import Lanes


def open_executor(facts: ModelFacts, folder: Path, device: str, setup: Setup = PLAIN) -> Executor:
    names: dict[object, str] = {f.facts: f.executor for f in our_families().values() if f.executor}
    executor = pkgutil.resolve_name(names[type(facts)])(facts, Checkpoint(folder, device, setup))
    return (
        Lanes(executor, facts) if device == "cpu" and isinstance(facts, PackableFacts) else executor
    )
