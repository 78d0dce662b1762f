"""The nodes that a benchmark compares."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from iotdb.ainode.core.inference.tuning import keys

from .._local.client import Client, Refused
from .._local.cluster import LocalCluster
from .._local.node import LocalNode
from .._local.processes import LOOPBACK, LocalError
from .arguments import OtherNode
from .rpc_load import Target
from .samples import Figures

_LOAD_PATIENCE_S = 180
_COUNTERS: tuple[tuple[str, dict[str, str]], ...] = (
    ("batch_size_sum", {}),
    ("batch_size_count", {}),
    ("tokens_total", {"kind": "padded"}),
    ("tokens_total", {}),
)


@dataclass
class Side:
    name: str
    target: Target
    node: LocalNode | None = None
    """None for a node that we did not start."""
    clients: int | None = None
    cluster: LocalCluster | None = None

    def counters(self) -> list[float]:
        """Empty for another's node, and for one of ours whose metrics are off."""
        with contextlib.suppress(OSError):
            if self.node:
                return [self.node.metric(name, **labels) for name, labels in _COUNTERS]
        return []

    def figures_since(self, before: list[float]) -> Figures:
        if not (before and self.node):
            return {}
        members, batches, padded, tokens = (
            b - a for a, b in zip(before, self.counters(), strict=True)
        )
        return {
            "batch_size": members / max(1, batches),
            "padding": padded / max(1, tokens),
            "pool_mib": self.node.metric("memory_bytes") / 1024**2,
        }


def start_sides(
    arguments: argparse.Namespace, weights: Path, scratch: Path, stack: contextlib.ExitStack
) -> list[Side]:
    sides = [_attach(other, arguments.model, arguments.device) for other in arguments.against]
    command = [sys.executable, "-m", "ainode_batching", "start"]
    command.append("--plugin" if arguments.plugin else "--standalone")
    for number, overrides in enumerate(_variants(arguments)):
        words = (
            f"{key.removeprefix('ain_inference_')}={value}" for key, value in overrides.items()
        )
        name = " ".join(words).replace("scheduling_profile=", "") or "ainode-batching"
        print(f"Starting {name}", flush=True)
        home, models = scratch / f"node{number}", {arguments.model: weights}
        node = stack.enter_context(LocalNode(home, models, overrides, command=command))
        node.load(arguments.model, arguments.device)
        sides.append(Side(name, Target(LOOPBACK, node.port, arguments.model), node))
    if arguments.via == "sql":
        from .sql_load import cluster_for

        for number, side in enumerate(sides):
            print(f"Starting IoTDB for {side.name}", flush=True)
            cluster = cluster_for(side.target, scratch / f"iotdb{number}", arguments.query_threads)
            side.cluster = stack.enter_context(cluster)
    return sides


def _variants(arguments: argparse.Namespace) -> list[dict[str, str]]:
    axes = {keys.PROFILE: arguments.profile, keys.BATCHER: arguments.batcher}
    axes = {key: values for key, values in axes.items() if values}
    crossed = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    return arguments.side + crossed if axes or not arguments.side else arguments.side


def _attach(other: OtherNode, model: str, device: str) -> Side:
    name = f"{other.host}:{other.port}"
    print(f"Loading {model} on {name}", flush=True)
    give_up_s = time.monotonic() + _LOAD_PATIENCE_S
    try:
        with Client(other.port, other.host) as client:
            client.load(model, device)
            while model not in client.loaded(device):
                if time.monotonic() > give_up_s:
                    raise LocalError(f"{name} did not load {model}. Is another model loaded there?")
                time.sleep(0.2)
    except (OSError, Refused) as error:
        raise LocalError(f"{name} cannot load {model}: {error}") from None
    return Side(name, Target(other.host, other.port, model), clients=other.clients)
