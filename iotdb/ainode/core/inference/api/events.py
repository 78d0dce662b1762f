"""What the engine reports. Telemetry listens; neither imports the other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from .plan import Trigger

OUTCOMES = ("ok", "invalid", "rejected", "timeout", "cancelled", "failed")


@dataclass(frozen=True, slots=True)
class RequestEnded:
    model: str
    outcome: str
    device: str | None = None
    """None if the request never reached a pool."""
    total_s: float = 0.0
    compute_s: float = 0.0


@dataclass(frozen=True, slots=True)
class BatchRan:
    model: str
    device: str
    trigger: Trigger
    requests: int
    useful_tokens: int
    padded_tokens: int
    seconds: float
    splits: int


@dataclass(frozen=True, slots=True)
class DeadlineMissed:
    model: str


@dataclass(frozen=True, slots=True)
class PoolStarted:
    model: str
    device: str
    restart: bool


@dataclass(frozen=True, slots=True)
class PoolLevel:
    device: str
    pools: int
    running_requests: int
    memory_bytes: int


@dataclass(frozen=True, slots=True)
class ModelLevels:
    """One model's gauges at this moment."""

    model: str
    queue_depth: int
    devices: tuple[PoolLevel, ...]


Event: TypeAlias = RequestEnded | BatchRan | DeadlineMissed | PoolStarted
Listener: TypeAlias = Callable[[Event], None]
