from __future__ import annotations

import argparse
import json
import sys
from dataclasses import replace

from iotdb.ainode.core.inference.node.rpc.tls import tls_context
from iotdb.ainode.core.inference.node.startup.settings import read_settings
from iotdb.ainode.core.inference.remote.survey import survey
from iotdb.ainode.core.inference.tuning import keys
from iotdb.ainode.core.inference.tuning.describe import explained, summary_line, value_text
from iotdb.ainode.core.inference.tuning.probe import DeviceInfo, Resources, probe

from ._errors import CommandError


def run(arguments: argparse.Namespace) -> int:
    settings = read_settings(arguments.home, _supposed(probe(), arguments))
    tls_context(settings, server=True)
    remote, problems = survey(settings) if settings[keys.RAY_ADDRESS] else ([], [])
    for warning in *settings.warnings, *problems:
        print(f"Warning: {warning}", file=sys.stderr)
    entries = explained(settings, remote)
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return 0
    print(summary_line(settings, remote), end="\n\n")
    width = max(map(len, entries))
    for name, entry in entries.items():
        print(f"{name:{width}}  {value_text(entry['value']):24}  {entry['source']}")
    return 0


def _supposed(found: Resources, arguments: argparse.Namespace) -> Resources:
    if arguments.memory:
        found = replace(found, cpu=DeviceInfo("cpu", "cpu", arguments.memory, arguments.memory))
    if arguments.device_memory or arguments.gpus is not None:
        count = 1 if arguments.gpus is None else arguments.gpus
        size = arguments.device_memory or max((gpu.total_bytes for gpu in found.gpus), default=0)
        if count and not size:
            raise CommandError("--gpus needs --device-memory on a machine without a GPU.")
        found = replace(
            found, gpus=tuple(DeviceInfo(str(n), "gpu", size, size) for n in range(count))
        )
    return replace(found, cores=arguments.cores or found.cores)
