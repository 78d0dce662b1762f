from __future__ import annotations

import copy
import json
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..api import ModelFacts
from .arithmetic import ARITHMETICS
from .executor import Executor
from .facts import packable
from .kernels import Kernels
from .lanes import Lanes
from .launch import Launcher, Network, Work
from .linear import Linear, make_linear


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

    def kernels(self) -> Kernels:
        linear = None if self.arithmetic == "float32" else ARITHMETICS[self.arithmetic]
        if not self.fused:
            return Kernels(linear)
        from .fused import FusedKernels  # Triton is not on every platform.

        return FusedKernels(linear or Linear)


PLAIN = Setup()


class Checkpoint:
    """A model folder's config and weights, and where and how they are to run."""

    def __init__(self, folder: Path, device: str, setup: Setup = PLAIN) -> None:
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_text("utf-8-sig"))
        self.device = torch.device(device)
        self.kernels = setup.kernels()
        self._file = folder / "model.safetensors"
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
        """For a network's two ends, which cost little and touch the values themselves."""
        return make_linear(*self.layer(name, bias))

    def launcher(self, network: Network, dummies: Iterable[Work]) -> Launcher:
        """`dummies` are zeros in each shape that is worth a graph, the smallest first."""
        return Launcher(network, self.device, list(dummies) if self._graphs else [])


def open_executor(facts: ModelFacts, folder: Path, device: str, setup: Setup = PLAIN) -> Executor:
    facts = packable(facts)
    executor = pkgutil.resolve_name(facts.executor)(facts, Checkpoint(folder, device, setup))
    return Lanes(executor, facts) if device == "cpu" else executor
