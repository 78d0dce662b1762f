from __future__ import annotations

import argparse
import importlib
import logging
from typing import Any

from iotdb.ainode.core.inference.hosts.identity import StartError
from iotdb.ainode.core.inference.hosts.startup import read_settings, start_logging, stock_is_present
from iotdb.ainode.core.inference.tuning.describe import summary_line
from iotdb.ainode.core.inference.tuning.probe import probe

_log = logging.getLogger("iotdb.ainode.core.inference")


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments.home, probe())
    start_logging(settings.path("ain_logs_dir"))
    name, host = choose_host(arguments.host)
    _log.info("Starting as the %s host, with the home folder %s", name, settings.home)
    for warning in settings.warnings:
        _log.warning("%s", warning)
    _log.info("%s", summary_line(settings))
    host.run(settings, in_cluster=not arguments.no_cluster)
    return 0


def choose_host(wanted: str | None) -> tuple[str, Any]:
    present = stock_is_present()
    if wanted == "plugin" and not present:
        raise StartError(
            "--plugin needs stock AINode, and iotdb.ainode.core.ai_node is not installed."
        )
    name = wanted or ("plugin" if present else "standalone")
    return name, importlib.import_module(f"iotdb.ainode.core.inference.hosts.{name}.host")
