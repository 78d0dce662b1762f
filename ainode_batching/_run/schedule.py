"""`ainode-batching run` as a timer starts it.

Around the run itself, it makes up a day that was missed, and tells the node's metrics how the
start ended.
"""

from __future__ import annotations

import argparse
import re
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

import pandas as pd

from .._errors import CommandError
from .._exit_status import ALREADY_RUNNING, CANNOT_START, CHECK_FAILED, SUCCESS, UNFINISHED
from .._privacy import restrict_new_files
from .._sql.query import ANY_ROW, query
from .._sql.session import Server, identifier, literal, local_zone
from ..cli import typed
from . import command
from .arguments import run_name
from .database import read_clock
from .display import warn
from .progress import ended_runs

_UNIT_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_HAS_ENDED = (SUCCESS, CHECK_FAILED)
_PATIENCE_S = 10


def add_schedule_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that describe a job's timer."""
    parser.add_argument(
        "--every",
        type=typed(_seconds),
        metavar="DURATION",
        help="how often a timer starts this job, such as 5m or 1d. Monitoring then notices a "
        "missed run, and a daily job makes up a missed day",
    )


def run(arguments: argparse.Namespace) -> int:
    """Run the job, and return the exit status."""
    restrict_new_files()
    if arguments.dry_run:
        return command.run(arguments)
    name = run_name(arguments)
    server = Server.from_arguments(arguments)
    status = UNFINISHED
    try:
        status = _run_what_is_due(arguments, server, name)
    except CommandError:
        status = CANNOT_START
        raise
    finally:
        # The start that holds the job will report its own status.
        if status != ALREADY_RUNNING:
            _report_exit_to_node(server, name, status, arguments.every or 0)
    return status


def _run_what_is_due(arguments: argparse.Namespace, server: Server, name: str) -> int:
    make_up_status = SUCCESS
    is_daily = arguments.every == _UNIT_SECONDS["d"]
    if is_daily and (instant := _missed_instant(arguments, server, name)):
        warn(f"{name}: No run as of yesterday has ended, so that one is made up first.")
        make_up_status = command.run(arguments, as_of=instant)
        if make_up_status not in _HAS_ENDED:
            return make_up_status
    return command.run(arguments) or make_up_status


def _missed_instant(arguments: argparse.Namespace, server: Server, name: str) -> str | None:
    """Return the last moment of yesterday, unless a run as of yesterday has ended.

    A daily job forecasts the day after its instant. So only such a run gives today a forecast.
    """
    zone = local_zone()
    with server.session() as session:
        session.execute_non_query_statement(f"USE {identifier(arguments.database)}")
        today = read_clock(session, zone).date()
        yesterday = today - timedelta(days=1)
        begin = datetime.combine(yesterday, time.min, ZoneInfo(zone))
        ends = ended_runs(session, name, since=begin)
    for end in ends:
        # A run for a few devices does not stand in for the fleet's.
        is_same_fleet = end.get("where", arguments.where) == arguments.where
        if is_same_fleet and pd.Timestamp(end["now"]).tz_convert(zone).date() == yesterday:
            return None
    return datetime.combine(yesterday, time.max, ZoneInfo(zone)).isoformat(timespec="milliseconds")


def _report_exit_to_node(server: Server, name: str, status: int, interval_s: int) -> None:
    call = (
        f"fleet_run_exit(data => ({ANY_ROW}) ORDER BY time, name => {literal(name)}, "
        f"exit_status => {status}, interval_seconds => {interval_s})"
    )
    try:
        with server.session(patience_s=_PATIENCE_S) as session:
            query(session, f"SELECT * FROM {call}")
    except CommandError as error:
        # A run that has not ended has already said what is in the way.
        if status in _HAS_ENDED:
            warn(f"{name}: The node's metrics will not show that this run has ended. {error}")


def _seconds(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,3}) ?([a-z]+)", text.strip().lower())
    if not match or match[2] not in _UNIT_SECONDS:
        raise ValueError("a duration such as 5m, 1h or 1d")
    return int(match[1]) * _UNIT_SECONDS[match[2]]
