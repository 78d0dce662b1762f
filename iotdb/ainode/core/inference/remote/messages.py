"""All that passes between the node and its relay. A machine is known by Ray's id for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ..store.spec import SourceFiles
from ..tuning.probe import DeviceInfo

HEARTBEAT_S = 1.0


@dataclass(frozen=True)
class JoinRay:
    address: str


@dataclass(frozen=True)
class OpenPool:
    """Start a pool, once its machine has the model's files."""

    link: int
    machine: str
    slot: str
    folder: Path
    origin: SourceFiles | None


@dataclass(frozen=True)
class PoolMessage:
    """A pool's command or report, pickled, which the relay does not read."""

    link: int
    body: bytes


@dataclass(frozen=True)
class ClosePool:
    link: int


@dataclass(frozen=True)
class RayUnreachable:
    reason: str


@dataclass(frozen=True)
class MachineList:
    """The machines that Ray believes alive and that offer a CPU or a GPU, with their names."""

    machines: Mapping[str, str]


@dataclass(frozen=True)
class Heartbeat:
    """A machine has just answered. Its devices have their own ids."""

    machine: str
    name: str
    devices: tuple[DeviceInfo, ...]


@dataclass(frozen=True)
class MachineRefused:
    machine: str
    name: str
    reason: str


@dataclass(frozen=True)
class MachineLost:
    machine: str
    reason: str


@dataclass(frozen=True)
class PoolExited:
    """A pool's process has, on a machine that still answers."""

    link: int
    how: str


ToRelay: TypeAlias = JoinRay | OpenPool | PoolMessage | ClosePool
FromRelay: TypeAlias = (
    RayUnreachable
    | MachineList
    | Heartbeat
    | MachineRefused
    | MachineLost
    | PoolMessage
    | PoolExited
)
