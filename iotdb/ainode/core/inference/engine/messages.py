"""All that passes between the node and a pool: plain values and arrays, one pickle per frame."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from ..api import Footprint, ModelFacts, Request, Series
from ..batching.registry import Strategy

HEADER = struct.Struct(">Q")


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


@dataclass(frozen=True)
class Load:
    spec: ModelSpec
    device: str
    strategies: tuple[Strategy, ...]
    threads: int


@dataclass(frozen=True)
class Calibrate:
    threads: int
    longest_step_s: float
    working_bytes: int


@dataclass(frozen=True)
class Step:
    requests: tuple[Request, ...]
    max_work: int
    threads: int


@dataclass(frozen=True)
class Release:
    request_id: int


@dataclass(frozen=True)
class Loaded:
    strategy: int
    """An index into the strategies that were offered."""
    memory_bytes: int = 0


@dataclass(frozen=True)
class LoadFailed:
    reason: str


@dataclass(frozen=True)
class Calibrated:
    timings: tuple[tuple[int, float], ...]
    """(work, seconds)"""
    token_bytes: int


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome: TypeAlias = Series | Footprint | Failure


@dataclass(frozen=True)
class Stepped:
    outcomes: tuple[Outcome, ...]
    splits: int = 0
    out_of_memory: bool = False
    memory_bytes: int = 0


@dataclass(frozen=True)
class Logged:
    level: int
    text: str


Command: TypeAlias = Load | Calibrate | Step | Release
Report: TypeAlias = Loaded | LoadFailed | Calibrated | Stepped | Logged


def frame(message: Command | Report) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
