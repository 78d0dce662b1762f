from __future__ import annotations

import copy
import functools
import json
import logging
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..api import ModelFacts
from ..api.errors import describe
from .arithmetic import ARITHMETICS
from .executor import Executor
from .facts import packable
from .kernels import Kernels
from .lanes import Lanes
from .launch import Launcher, Network, Work
from .linear import Linear

_log = logging.getLogger(__name__)

# A smaller model has too little to multiply to repay the time and memory that the compiler takes.
_LEAST_COMPILED_BYTES = 8 * 1024**2


@dataclass(frozen=True)
class Setup:
    """The accelerations that an executor is built with. The defaults are the plain path."""

    arithmetic: str = "float32"
    fused: bool = False
    graphs: bool = False
    """Needs the fused kernels, since the plain attention's shapes follow its sequences."""

    def __str__(self) -> str:
        names = [self.arithmetic, *["fused kernels"] * self.fused, *["graphs"] * self.graphs]
        return " + ".join(names)

    def kernels(self, unfused: type[Kernels]) -> Kernels:
        linear = None if self.arithmetic == "float32" else ARITHMETICS[self.arithmetic]
        if not self.fused:
            return unfused(linear)
        from .fused import FusedKernels  # Triton is not on every platform.

        return FusedKernels(linear or Linear)


PLAIN = Setup()


@functools.cache
def cpu_kernels() -> type[Kernels]:
    """The compiled kernels, or torch's where torch has no OpenMP or Numba cannot be loaded."""
    try:
        from .cpu.kernels import CpuKernels
    except (AttributeError, ImportError) as error:
        _log.warning("Without the compiled kernels, so models run slower (%s)", describe(error))
        return Kernels
    return CpuKernels


class Checkpoint:
    """A model folder's config and weights, and where and how they are to run."""

    def __init__(self, folder: Path, device: str, setup: Setup = PLAIN) -> None:
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_text("utf-8-sig"))
        self.device = torch.device(device)
        self._file = folder / "model.safetensors"
        is_large = self._file.stat().st_size >= _LEAST_COMPILED_BYTES
        unfused = cpu_kernels() if self.device.type == "cpu" and is_large else Kernels
        self.kernels = setup.kernels(unfused)
        self.float32_kernels = unfused()
        """For a network's two ends, which cost little and touch the values themselves."""
        self._graphs = setup.graphs
        self._held: safe_open | None = None

    def __getitem__(self, name: str) -> Tensor:
        # Closing the file each time unmaps what was read, so loading never holds two copies.
        weights = self._held or safe_open(self._file, framework="pt")
        return weights.get_tensor(name).to(self.device, torch.float32, copy=True)

    def held(self) -> Checkpoint:
        """For weights that are read on first use, by when the file may have been deleted."""
        held = copy.copy(self)
        held._hold()
        return held

    def _hold(self) -> None:
        self._held = safe_open(self._file, framework="pt")

    def layer(self, name: str, bias: bool = False) -> tuple[Tensor, Tensor | None]:
        return self[f"{name}.weight"], self[f"{name}.bias"] if bias else None

    def linear(self, name: str, bias: bool = False) -> Linear:
        """For the kernels."""
        return self.kernels.linear(*self.layer(name, bias))

    def float32_linear(self, name: str, bias: bool = False) -> Linear:
        return self.float32_kernels.linear(*self.layer(name, bias))

    def launcher(self, network: Network, dummies: Iterable[Work]) -> Launcher:
        """`dummies` are zeros in each shape that is worth a graph, the smallest first."""
        return Launcher(network, self.device, list(dummies) if self._graphs else [])


def open_executor(facts: ModelFacts, folder: Path, device: str, setup: Setup = PLAIN) -> Executor:
    facts = packable(facts)
    executor = pkgutil.resolve_name(facts.executor)(facts, Checkpoint(folder, device, setup))
    return Lanes(executor, facts) if device == "cpu" else executor
