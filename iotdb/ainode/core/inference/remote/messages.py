"""All that passes between the node and its relay. A machine is known by Ray's id for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ..store.origin import Origin
from ..tuning.probe import DeviceInfo

BEAT_S = 1.0


@dataclass(frozen=True)
class Join:
    address: str


@dataclass(frozen=True)
class Open:
    """Start a pool, once its machine has the model's files."""

    link: int
    machine: str
    slot: str
    folder: Path
    origin: Origin | None


@dataclass(frozen=True)
class Pass:
    """A pool's command or report, pickled, which the relay does not read."""

    link: int
    body: bytes


@dataclass(frozen=True)
class Close:
    link: int


@dataclass(frozen=True)
class Unreachable:
    reason: str


@dataclass(frozen=True)
class Listed:
    """The machines that Ray believes alive and that offer a CPU or a GPU, with their names."""

    machines: Mapping[str, str]


@dataclass(frozen=True)
class Beat:
    """A machine has just answered. Its devices have their own ids."""

    machine: str
    name: str
    devices: tuple[DeviceInfo, ...]


@dataclass(frozen=True)
class Refused:
    machine: str
    name: str
    reason: str


@dataclass(frozen=True)
class Lost:
    machine: str
    reason: str


@dataclass(frozen=True)
class Ended:
    """A pool's process has, on a machine that still answers."""

    link: int
    how: str


Order: TypeAlias = Join | Open | Pass | Close
News: TypeAlias = Unreachable | Listed | Beat | Refused | Lost | Pass | Ended
