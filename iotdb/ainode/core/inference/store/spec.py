from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..api import ModelFacts
from .source_files import SourceFiles


@dataclass(frozen=True)
class ModelSpec:
    """How a host describes a model."""

    model_id: str
    folder: Path
    readings: tuple[ModelFacts, ...]
    weight_bytes: int = 0
    loader: str | None = None
    """`module:function`, called as (model_id, device, **arguments) for the host's pipeline."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    origin: SourceFiles | None = None
    """What the first pool copies to `folder`, if that does not exist yet."""
    family: str | None = None
    """Its name, by which another machine finds its own way to run the model."""
