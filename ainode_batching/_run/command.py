"""`ainode-batching run`: takes one statement through a fleet, a slice of devices at a time."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import socket
import time
from dataclasses import replace
from pathlib import Path

from iotdb.ainode.core.inference.api.errors import printable
from iotdb.ainode.core.inference.fleet.model_versions import MODEL_VERSIONS
from iotdb.utils.exception import StatementExecutionException

from .._errors import CommandError
from .._exit_status import ALREADY_RUNNING, CHECK_FAILED, UNFINISHED
from .._sql.query import query
from .._sql.session import Server, identifier, local_zone
from .arguments import run_name
from .database import Database
from .digest import short_digest
from .display import Display, warn
from .failures import Cause, SqlFailure
from .job import FleetJob
from .local_lock import local_lock
from .progress import AlreadyRunning, Progress
from .report_summary import present_outcome
from .report_values import Outcome
from .resume import RunPlan, plan_run
from .runner import Runner, slicer_for
from .statement import FleetStatement

_SLICES_SHOWN = 20
_MIN_DEFAULT_PARALLEL = 2
_MAX_DEFAULT_PARALLEL = 8


def run(arguments: argparse.Namespace, as_of: str | None = None) -> int:
    """Run or resume the job, and return the exit status. `as_of` sets a new run's instant."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    statement = FleetStatement.read(arguments.file)
    _check_report(arguments.report, arguments.file)
    server = Server.from_arguments(arguments)
    zone = local_zone()
    name = run_name(arguments)
    table = arguments.table.removeprefix(f"{arguments.database}.")
    digest = short_digest(statement.meaning, table, arguments.where, zone)
    try:
        with contextlib.ExitStack() as stack:
            if not arguments.dry_run:
                stack.enter_context(
                    local_lock(short_digest(digest, server.address, arguments.database), name)
                )
            servers = _data_nodes(server, arguments.database)
            server.check_time_zone(zone)
            database = Database(servers, arguments.database, zone, arguments.patience)
            progress = Progress(database, digest, name)
            turn = 0 if arguments.dry_run else progress.wait_until_free() + 1
            job = FleetJob(database, statement, name, table, arguments.where)
            plan = plan_run(job, progress.unfinished(), turn, as_of, arguments.every)
            if arguments.dry_run:
                return _show_slices(job, plan)
            flushing = not arguments.no_flush
            if flushing:
                _check_flush(job)
            start = plan.as_json() | {MODEL_VERSIONS: job.model_versions}
            stack.enter_context(progress.hold(turn, start))
            default_parallel = min(max(_MIN_DEFAULT_PARALLEL, len(servers)), _MAX_DEFAULT_PARALLEL)
            runner = Runner(job, progress, plan, flushing)
            return _run(job, plan, runner, arguments.parallel or default_parallel, arguments)
    except AlreadyRunning as error:
        warn(str(error))
        return ALREADY_RUNNING
    except SqlFailure as failure:
        # IoTDB has no error code for a function or an argument that it lacks, so we match its text.
        outdated = "Unknown function" in str(failure) or "name: run_slice" in str(failure)
        advice = "\nRun `ainode-batching install-sql /path/to/iotdb` first." if outdated else ""
        raise CommandError(f"{name} cannot start. {failure}{advice}") from None


def _run(
    job: FleetJob, plan: RunPlan, runner: Runner, parallel: int, arguments: argparse.Namespace
) -> int:
    began_s = time.monotonic()
    devices = len(job.devices)
    display = Display(job.name, devices, runner.done)
    if plan.notice:
        display.say(plan.notice)
    if not job.target.is_readable:
        display.say(f"Grant SELECT on {job.target.name}, so that the stored rows can be checked.")
    resumed = f" Resuming: {runner.done:,} are done." if runner.done else ""
    display.say(f"{devices:,} devices, as of {runner.now}.{resumed}")
    status = 0
    verdict = "The run has ended."
    try:
        runner.run(parallel, arguments.patience, display)
    except (CommandError, KeyboardInterrupt) as error:
        reason = str(error) or "It was interrupted."
        status = UNFINISHED
        verdict = f"The run has not ended; start it again to resume. {reason}"
    finally:
        display.close()
    totals = runner.totals
    if not (status or arguments.max_failed.allows(totals.not_ok, totals.series)):
        status = CHECK_FAILED
        verdict = f"More series failed than --max-failed {arguments.max_failed.text} allows."
    seconds = time.monotonic() - began_s
    display.say(f"{runner.done:,} of {devices:,} devices in {seconds:.1f} s: {totals}")
    outcome = Outcome(status, verdict, seconds)
    return present_outcome(job, runner, display, outcome, arguments.report)


def _show_slices(job: FleetJob, plan: RunPlan) -> int:
    slicer = slicer_for(job, plan)
    columns = ", ".join(job.devices.columns)
    if plan.notice:
        print(plan.notice)
    print(f"{job.name}: {len(slicer):,} of {len(job.devices):,} devices to do, by ({columns}).")
    print("The slices grow like this, until they meet the measured time or rows:")
    slices: list[range] = []
    while slicer:
        devices = slicer.take()
        slices.append(devices)
        slicer.ended(devices, 0, 0)
    for devices in slices[:_SLICES_SHOWN]:
        print(f"  {job.devices.name(devices)}")
    if len(slices) > _SLICES_SHOWN:
        print(f"  and {len(slices) - _SLICES_SHOWN:,} more")
    if slices:
        condition = job.devices.condition(slices[0])
        statement = job.covariates.statement_for(condition, plan.now)
        sql = statement.insert(condition, plan.now, f"{job.name}/...")
        print("The first statement:")
        for line in sql.split("\n"):
            print(printable(line, len(line)))
    return 0


def _data_nodes(server: Server, database: str) -> list[Server]:
    """Return this DataNode, and the others unless it is reached through a tunnel."""
    with server.session() as session:
        session.execute_non_query_statement(f"USE {identifier(database)}")
        with contextlib.suppress(StatementExecutionException):
            urls = query(session, "SHOW AVAILABLE URLS").to_numpy()
            listed = [(str(host), int(port)) for host, port in urls]
            resolved = [address[0] for *_, address in socket.getaddrinfo(server.host, server.port)]
            aliases = {(host, server.port) for host in (server.host, *resolved)}
            if aliases.intersection(listed):
                others = (address for address in listed if address not in aliases)
                return [server, *(replace(server, host=host, port=port) for host, port in others)]
    return [server]


def _check_flush(job: FleetJob) -> None:
    try:
        job.flush()
    except SqlFailure as failure:
        if failure.cause is Cause.FINAL:
            raise CommandError(
                f"{job.name} cannot start. It flushes each slice, so that a DataNode's crash "
                "cannot lose rows that count as done. Grant the user SYSTEM, which FLUSH needs, "
                f"or pass --no-flush. {failure}"
            ) from None


def _check_report(report: Path | None, file: Path) -> None:
    if not report:
        return
    # A pipe or a device is written in place. A file is replaced, from a draft in its folder.
    is_stream = report.exists() and not report.is_file()
    if report.is_dir() or not os.access(report if is_stream else report.resolve().parent, os.W_OK):
        raise CommandError(f"Cannot write the report {report}: name a file in a writable folder.")
    if report.exists() and report.samefile(file):
        raise CommandError(f"The report would replace {file}. Give --report another file name.")
