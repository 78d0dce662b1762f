"""Starts what the demo runs on, with the best IoTDB that can be had."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..local import older_node
from ..local.cluster import LocalCluster
from ..local.jars import OLDER_VERSION, VERSION, Release, newest_release
from ..local.node import LocalNode, cached_model
from ..local.processes import LocalError

MODEL = "chronos2"
# Each FORECAST holds a query thread, and by default there is one per core.
_QUERY_THREADS = 48

say = partial(print, flush=True)


@dataclass(frozen=True)
class Stage:
    """What is running, and how Chronos-2 is asked there."""

    node: LocalNode
    cluster: LocalCluster | None = None
    release: Release | None = None

    @property
    def is_older(self) -> bool:
        return bool(self.release and self.release.problem)

    @property
    def model(self) -> str:
        return older_node.CHRONOS2_ID if self.is_older else MODEL


def set_stage(stack: contextlib.ExitStack) -> Stage:
    models, release = {MODEL: cached_model(MODEL)}, _choose_release()
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ainode-demo-")))
    cluster = port = None
    if release:
        say("Starting IoTDB")
        properties = {"query_thread_count": _QUERY_THREADS}
        cluster = stack.enter_context(LocalCluster(scratch / "iotdb", release.jars, properties))
        port = cluster.config_node_port
    say("Starting the node and loading Chronos-2")
    if release and release.problem:
        node = LocalNode(scratch / "ainode", models, None, port, older_node.COMMAND)
    else:
        node = LocalNode(scratch / "ainode", models, None, port)
    stage = Stage(stack.enter_context(node), cluster, release)
    node.load(stage.model)
    return stage


def _choose_release() -> Release | None:
    try:
        release = newest_release()
    except LocalError as reason:
        say(f"{reason}\nGoing on without IoTDB: the node's RPC port is driven directly.")
        return None
    if release.problem:
        say(
            f"IoTDB {VERSION} is not available here, so this is {OLDER_VERSION}: the fleet goes "
            f"through Python, and CALL INFERENCE asks Chronos-2 as {older_node.CHRONOS2_ID}."
        )
    return release
