"""`ainode-batching explain`: shows every setting, its value and where that comes from."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import replace

from iotdb.ainode.core.inference.node.rpc.tls import tls_context
from iotdb.ainode.core.inference.node.startup.settings import read_settings
from iotdb.ainode.core.inference.remote.survey import survey
from iotdb.ainode.core.inference.tuning import keys
from iotdb.ainode.core.inference.tuning.describe import (
    explain_settings,
    format_setting,
    summary_line,
)
from iotdb.ainode.core.inference.tuning.probe import DeviceInfo, Resources, probe

from ._errors import CommandError


def run(arguments: argparse.Namespace) -> int:
    """Print the settings that a start would use, and return the exit status."""
    settings = read_settings(arguments.home, _supposed_resources(probe(), arguments))
    # A certificate that cannot be used would stop a start, so it is reported here too.
    tls_context(settings, server=True)
    remote, problems = survey(settings) if settings[keys.RAY_ADDRESS] else ([], [])
    for warning in *settings.warnings, *problems:
        print(f"Warning: {warning}", file=sys.stderr)
    entries = explain_settings(settings, remote)
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return 0
    print(summary_line(settings, remote), end="\n\n")
    width = max(map(len, entries))
    for name, entry in entries.items():
        print(f"{name:{width}}  {format_setting(entry['value']):24}  {entry['source']}")
    return 0


def _supposed_resources(resources: Resources, arguments: argparse.Namespace) -> Resources:
    """Return the probed resources, with any that the command's options override."""
    if arguments.memory:
        cpu = DeviceInfo("cpu", "cpu", arguments.memory, arguments.memory)
        resources = replace(resources, cpu=cpu)
    if arguments.device_memory or arguments.gpus is not None:
        gpu_count = 1 if arguments.gpus is None else arguments.gpus
        largest_bytes = max((gpu.total_bytes for gpu in resources.gpus), default=0)
        gpu_bytes = arguments.device_memory or largest_bytes
        if gpu_count and not gpu_bytes:
            raise CommandError("--gpus needs --device-memory on a machine without a GPU.")
        gpus = tuple(DeviceInfo(str(n), "gpu", gpu_bytes, gpu_bytes) for n in range(gpu_count))
        resources = replace(resources, gpus=gpus)
    return replace(resources, cores=arguments.cores or resources.cores)
