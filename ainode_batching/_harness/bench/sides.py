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
from iotdb.ainode.core.inference.wire.client import Client, Refused

from ..._errors import CommandError
from ..local.cluster import LocalCluster
from ..local.node import LOAD_PATIENCE_S, LocalNode
from ..local.processes import LOOPBACK
from .rpc_load import Target
from .sql_load import cluster_for


@dataclass
class Side:
    name: str
    target: Target
    node: LocalNode | None = None
    """None for a node that we did not start."""
    clients: int | None = None
    cluster: LocalCluster | None = None


def start_sides(
    arguments: argparse.Namespace, weights: Path, scratch: Path, stack: contextlib.ExitStack
) -> list[Side]:
    sides = [_attach(arguments.model, arguments.device, *other) for other in arguments.against]
    command = [sys.executable, "-m", "ainode_batching", "start"]
    command.append("--plugin" if arguments.plugin else "--standalone")
    nodes: list[tuple[str, dict[str, str], dict[str, str]]] = [
        *((checkout.name, {}, {"PYTHONPATH": str(checkout)}) for checkout in arguments.checkout),
        *((_name(overrides), overrides, {}) for overrides in _variants(arguments)),
    ]
    for number, (name, overrides, env) in enumerate(nodes):
        print(f"Starting {name}")
        home, models = scratch / f"node{number}", {arguments.model: weights}
        node = stack.enter_context(LocalNode(home, models, overrides, command=command, env=env))
        node.load(arguments.model, arguments.device)
        sides.append(Side(name, Target(LOOPBACK, node.port, arguments.model), node))
    if arguments.via == "sql":
        for number, side in enumerate(sides):
            print(f"Starting IoTDB for {side.name}")
            cluster = cluster_for(side.target, scratch / f"iotdb{number}", arguments.query_threads)
            side.cluster = stack.enter_context(cluster)
    return sides


def _name(overrides: dict[str, str]) -> str:
    words = (f"{key.removeprefix('ain_inference_')}={value}" for key, value in overrides.items())
    return " ".join(words).replace("scheduling_profile=", "") or "ainode-batching"


def _variants(arguments: argparse.Namespace) -> list[dict[str, str]]:
    axes = {
        keys.PROFILE: arguments.profile,
        keys.BATCHER: arguments.batcher,
        keys.PRECISION: arguments.precision,
    }
    axes = {key: values for key, values in axes.items() if values}
    crossed = [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    return arguments.side + crossed if axes or not arguments.side else arguments.side


def _attach(model: str, device: str, host: str, port: int, clients: int | None) -> Side:
    name = f"{host}:{port}"
    print(f"Loading {model} on {name}")
    give_up_s = time.monotonic() + LOAD_PATIENCE_S
    try:
        with Client(port, host) as client:
            client.load(model, device)
            while model not in client.loaded(device):
                if time.monotonic() > give_up_s:
                    raise CommandError(
                        f"{name} did not load {model}. Is another model loaded there?"
                    )
                time.sleep(0.2)
    except (OSError, Refused) as error:
        raise CommandError(f"{name} cannot load {model}: {error}") from None
    return Side(name, Target(host, port, model), clients=clients)
