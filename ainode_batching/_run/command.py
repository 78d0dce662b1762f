from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import os
import signal
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

from iotdb.ainode.core.inference.api.errors import printable
from iotdb.Session import Session
from iotdb.utils.exception import StatementExecutionException

from .._errors import CommandError
from .._sql.query import query
from .._sql.session import Server, identifier
from .database import Database, SqlFailure
from .devices import key_text
from .display import Display
from .job import FleetJob
from .local_lock import local_lock
from .progress import AlreadyRunning, Progress
from .report import write_report
from .runner import Runner, slicer_after
from .statement import FleetStatement

_TOO_MANY_FAILED, _NOT_ENDED, _ALREADY_RUNNING = 1, 3, 4
_SLICES_SHOWN, _REASONS_SHOWN = 20, 5


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    statement = FleetStatement.read(arguments.file)
    _check_report(arguments.report, arguments.file)
    server, zone = Server.of(arguments), Session.DEFAULT_ZONE_ID or "UTC"
    name = arguments.name or printable(arguments.file.stem)
    table = arguments.table.removeprefix(f"{arguments.database}.")
    digest = _digest(statement.meaning, table, arguments.where, zone)
    try:
        with contextlib.ExitStack() as stack:
            if not arguments.dry_run:
                stack.enter_context(
                    local_lock(_digest(digest, server.address, arguments.database), name)
                )
            servers = _data_nodes(server, arguments.database)
            database = Database(servers, arguments.database, zone, arguments.patience)
            progress = Progress(database, digest, name)
            if not arguments.dry_run:
                progress.wait_until_free()
            job = FleetJob(database, statement, name, table, arguments.where)
            if arguments.dry_run:
                return _show_slices(job, progress)
            if flushing := not arguments.no_flush:
                _check_flush(job)
            runner = Runner(job, progress, *stack.enter_context(progress.hold(job.now)), flushing)
            return _run(job, runner, arguments.parallel or min(max(2, len(servers)), 8), arguments)
    except AlreadyRunning as error:
        print(error, file=sys.stderr)
        return _ALREADY_RUNNING
    except SqlFailure as failure:
        outdated = "Unknown function" in str(failure) or "name: run_slice" in str(failure)
        advice = "\nRun `ainode-batching install-sql` from this release." * outdated
        raise CommandError(f"{name} cannot start. {failure}{advice}") from None


def _run(job: FleetJob, runner: Runner, parallel: int, arguments: argparse.Namespace) -> int:
    devices, totals, began_s = len(job.devices), runner.totals, time.monotonic()
    display = Display(job.name, devices, runner.done)
    resumed = f" Resuming: {runner.done:,} are done." * bool(runner.done)
    display.say(f"{devices:,} devices, as of {runner.now}.{resumed}")
    status, verdict = 0, "The run has ended."
    try:
        runner.run(parallel, arguments.patience, display)
    except (CommandError, KeyboardInterrupt) as error:
        why = str(error) or "It was interrupted."
        status, verdict = _NOT_ENDED, f"The run has not ended; start it again to resume. {why}"
    finally:
        display.close()
    if not (status or arguments.max_failed.allows(totals.not_ok, totals.series)):
        status = _TOO_MANY_FAILED
        verdict = f"More series failed than --max-failed {arguments.max_failed.text} allows."
    seconds = time.monotonic() - began_s
    display.say(f"{runner.done:,} of {devices:,} devices in {seconds:.1f} s: {totals}")
    for each in totals.failures[:_REASONS_SHOWN]:
        example = key_text(each.examples[0])
        display.say(f"{each.count:,} such as {example}: {printable(each.status, 400)}")
    if totals.doubtful:
        display.say(
            f"{totals.doubtful:,} may have been misread; details => true gives their notes."
        )
    if status:
        print(f"{job.name}: {verdict}", file=sys.stderr)
    if arguments.report:
        try:
            write_report(arguments.report, job, runner, seconds, verdict, status == 0)
            display.say(f"Wrote {printable(str(arguments.report), 400)}")
        except OSError as error:
            # The work is done, and a status that asks for another start would repeat it.
            print(f"Cannot write {arguments.report}: {error.strerror}", file=sys.stderr)
            return status or _TOO_MANY_FAILED
    return status


def _show_slices(job: FleetJob, progress: Progress) -> int:
    now, ended = progress.unfinished() or (job.now, [])
    slicer, columns = slicer_after(job, ended), ", ".join(job.devices.columns)
    print(f"{job.name}: {len(slicer):,} of {len(job.devices):,} devices to do, by ({columns}).")
    print("The slices grow like this, until they meet the measured time or rows:")
    slices: list[range] = []
    while slicer:
        slices.append(devices := slicer.take())
        slicer.ended(devices, 0, 0)
    for devices in slices[:_SLICES_SHOWN]:
        print(f"  {job.devices.name(devices)}")
    if slices[_SLICES_SHOWN:]:
        print(f"  and {len(slices) - _SLICES_SHOWN:,} more")
    for devices in slices[:1]:
        sql = job.statement.insert(job.devices.condition(devices), now, f"{job.name}/...")
        print("The first statement:", *(printable(n, len(n)) for n in sql.split("\n")), sep="\n")
    return 0


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _data_nodes(server: Server, database: str) -> list[Server]:
    """The others only if we know this one by the cluster's own address: not through a tunnel."""
    with server.session() as session:
        session.execute_non_query_statement(f"USE {identifier(database)}")
        with contextlib.suppress(StatementExecutionException):
            listed = [(str(h), int(p)) for h, p in query(session, "SHOW AVAILABLE URLS").to_numpy()]
            resolved = [address[0] for *_, address in socket.getaddrinfo(server.host, server.port)]
            own = {(host, server.port) for host in (server.host, *resolved)}
            if own.intersection(listed):
                return [
                    server,
                    *(replace(server, host=h, port=p) for h, p in listed if (h, p) not in own),
                ]
    return [server]


def _check_flush(job: FleetJob) -> None:
    try:
        job.flush()
    except SqlFailure as failure:
        if failure.final:
            raise CommandError(
                f"{job.name} cannot start. It flushes each slice, so that a DataNode's crash "
                f"cannot lose rows that count as done. Grant that, or pass --no-flush. "
                f"{failure}"
            ) from None


def _check_report(report: Path | None, file: Path) -> None:
    if not report:
        return
    if report.is_dir() or not os.access(report.absolute().parent, os.W_OK):
        raise CommandError(f"Cannot write the report {report}: name a file in a writable folder.")
    if report.exists() and report.samefile(file):
        raise CommandError(f"The report would replace {file}.")
