from __future__ import annotations

import argparse
import contextlib
import signal
from pathlib import Path

from ..local.fleet import forecast_sql, inference_sql
from ..local.processes import LOOPBACK, interrupt_on_sigterm
from . import single_calls
from .fleet_job import DATABASE, forecast_the_fleet
from .stage import MODEL, Stage, say, set_stage

_PICTURE = Path("fleet-forecast.png")


def run(arguments: argparse.Namespace) -> int:
    interrupt_on_sigterm()
    with contextlib.ExitStack() as stack:
        stage = set_stage(stack)
        checks = [forecast_the_fleet(stage, _PICTURE), single_calls.compare(stage)]
        if arguments.keep:
            _print_invitation(stage)
            with contextlib.suppress(KeyboardInterrupt):
                signal.pause()
        say("Stopping everything")
    return 0 if all(checks) else 1


def _print_invitation(stage: Stage) -> None:
    node, asked = stage.node, (MODEL, 0, single_calls.HORIZON)
    say(f"\nThe node is at {LOOPBACK}:{node.port}; http://{LOOPBACK}:{node.metrics_port}/metrics")
    if stage.cluster:
        say(f"IoTDB is at {LOOPBACK}:{stage.cluster.sql_port} (user root, password root). Try:\n")
        say(f"  -- table model\n  SELECT * FROM {DATABASE}.forecasts WHERE meter = 'm000';")
        say(f"  {forecast_sql(*asked)};\n  -- tree model\n  {inference_sql(*asked)};")
    say("\nPress Ctrl-C to stop.")
