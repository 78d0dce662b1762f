"""The nodes that a benchmark compares."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from iotdb.ainode.core.inference.api.address import Address
from iotdb.ainode.core.inference.tuning import keys
from iotdb.ainode.core.inference.wire.client import Client, Refused

from ... import client as python_client
from ..._errors import CommandError
from ..local.cluster import LocalCluster
from ..local.node import LOAD_PATIENCE_S, LocalNode
from ..local.processes import LOOPBACK
from .other_client import client_of
from .rpc_load import Target
from .sql_load import cluster_for


def _call_here(function: str, data: pd.DataFrame, **arguments: Any) -> pd.DataFrame:
    return getattr(python_client, function)(data, **arguments)


@dataclass
class Side:
    """One of the nodes that are compared, and how to reach it."""

    name: str
    target: Target
    node: LocalNode | None = None
    """None for a node that we did not start."""
    clients: int | None = None
    """The most clients that it can serve at once, if it has a limit."""
    cluster: LocalCluster | None = None
    busy: int = 0
    """How many busy processes run while it is loaded and measured."""
    quiet_twin: str | None = None
    """The name of the same side without busy processes."""
    checkout: Path | None = None
    """Another source tree, whose node, SQL functions and `run` this side uses."""
    call: Callable[..., pd.DataFrame] = _call_here
    """Calls a fleet function, by its name, with the client that suits this node."""


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Run `count` processes that each use one core, as a DataNode on the same machine may.

    They end by themselves if we are killed.
    """
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            # Each gets its own session, because Linux may share the cores out by session.
            process = subprocess.Popen([sys.executable, "-c", spin], start_new_session=True)
            stack.callback(stack.enter_context(process).kill)
        yield


def start_sides(
    arguments: argparse.Namespace, weights: Path, scratch: Path, stack: contextlib.ExitStack
) -> list[Side]:
    """Start or attach to every side, and load the model there. They stop with `stack`."""
    sides = [_attach(arguments.model, arguments.device, *other) for other in arguments.against]
    command = [sys.executable, "-m", "ainode_batching", "start"]
    command.append("--plugin" if arguments.plugin else "--standalone")
    nodes: list[tuple[str, dict[str, str], Path | None]] = [
        *((checkout.name, {}, checkout) for checkout in arguments.checkout),
        *((_side_name(overrides), overrides, None) for overrides in _variants(arguments)),
    ]
    if arguments.busy:
        sides += [_with_busy_processes(side, arguments.busy) for side in sides]
    for (name, overrides, checkout), busy in itertools.product(nodes, sorted({0, arguments.busy})):
        home = scratch / f"node{len(sides)}"
        models = {arguments.model: weights}
        env = {"PYTHONPATH": str(checkout)} if checkout else {}
        node = LocalNode(home, models, overrides, command=command, env=env)
        side = Side(name, Target(LOOPBACK, node.port, arguments.model), node, checkout=checkout)
        if checkout and arguments.load in ("fleet", "detect"):
            side.call = stack.enter_context(client_of(checkout))
        sides.append(_with_busy_processes(side, busy) if busy else side)
        print(f"Starting {sides[-1].name}")
        with busy_processes(busy):
            stack.enter_context(node).load(arguments.model, arguments.device)
    if arguments.via == "sql":
        for number, side in enumerate(sides):
            print(f"Starting IoTDB for {side.name}")
            cluster = cluster_for(side.target, scratch / f"iotdb{number}", arguments.query_threads)
            side.cluster = stack.enter_context(cluster)
    return sides


def _with_busy_processes(side: Side, busy: int) -> Side:
    return replace(side, name=f"{side.name} beside {busy}", busy=busy, quiet_twin=side.name)


def _side_name(overrides: dict[str, str]) -> str:
    words = (f"{key.removeprefix('ain_inference_')}={value}" for key, value in overrides.items())
    return " ".join(words).replace("scheduling_profile=", "") or "ainode-batching"


def _variants(arguments: argparse.Namespace) -> list[dict[str, str]]:
    """Return the properties of each node to start: each --side and combination of the lists."""
    axes = {
        keys.PROFILE: arguments.profile,
        keys.BATCHER: arguments.batcher,
        keys.PRECISION: arguments.precision,
    }
    axes = {key: values for key, values in axes.items() if values}
    combinations = [
        dict(zip(axes, values_chosen, strict=True))
        for values_chosen in itertools.product(*axes.values())
    ]
    return arguments.side + combinations if axes or not arguments.side else arguments.side


def _attach(model: str, device: str, host: str, port: int, clients: int | None) -> Side:
    """Load the model on a node that is already running, and return its side."""
    name = str(Address(host, port))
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
