"""Starts what the demo runs on: the node, and IoTDB if it can be had."""

from __future__ import annotations

import contextlib
import re
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from iotdb.ainode.core.inference.families.registry import default_model

from ..._errors import CommandError
from ..local.cluster import LocalCluster
from ..local.jars import iotdb_jars
from ..local.node import LocalNode, cached_model

MODEL = default_model()
# Each FORECAST holds a query thread, and by default there is one per core.
_IOTDB_PROPERTIES = {"query_thread_count": 48}

say = partial(print, flush=True)


@dataclass(frozen=True)
class Stage:
    node: LocalNode
    cluster: LocalCluster | None


def set_stage(stack: contextlib.ExitStack) -> Stage:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ainode-demo-")))
    cluster = _find_iotdb(scratch / "iotdb")
    models, port = {MODEL: cached_model(MODEL)}, None
    if cluster:
        say(f"Starting IoTDB from {cluster.jars}")
        port = stack.enter_context(cluster).config_node_port
    say(f"Starting the node and loading {MODEL}")
    node = stack.enter_context(LocalNode(scratch / "ainode", models, None, port))
    node.load(MODEL)
    say(*re.findall(rf"{MODEL} on cpu, strategy \w+", node.log()))
    return Stage(node, cluster)


def _find_iotdb(home: Path) -> LocalCluster | None:
    try:
        return LocalCluster(home, iotdb_jars(), _IOTDB_PROPERTIES)
    except CommandError as reason:
        say(f"{reason}\nGoing on without IoTDB, so without SQL: the node is called from Python.")
        return None
