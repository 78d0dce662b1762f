"""Starts of a run inside the test's own process, so that one can die at any chosen statement."""

import argparse
import contextlib
import io
import itertools
import signal
import threading
from types import SimpleNamespace

import pandas as pd
import pytest

from ainode_batching._errors import CommandError
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching._run import command, progress, slicer
from ainode_batching._run.arguments import add_run_arguments
from ainode_batching._run.database import Database

SLICE_DEVICES = 8


def start_here(job, *options, before=None):
    """Run the job in small slices. `before` is called with each statement, and may raise.

    A KeyboardInterrupt from it is like a kill: no later statement is sent, and open ones go on.
    """
    parser = argparse.ArgumentParser()
    add_run_arguments(parser)
    parser.set_defaults(every=None)
    words = [str(job.file), "--database", "energy", "--table", job.table, *options]
    arguments = parser.parse_args([*words, "--address", f"{LOOPBACK}:{job.pair.sql_port}"])
    statements, databases, dead = [], set(), threading.Event()

    def watched(send):
        def send_unless_dead(database, sql):
            if "'alive'" in sql and sql.startswith("INSERT"):
                return None
            databases.add(database)
            try:
                if dead.is_set():
                    raise KeyboardInterrupt
                if before:
                    before(sql)
            except KeyboardInterrupt:
                dead.set()
                raise
            statements.append(sql)
            return send(database, sql)

        return send_unless_dead

    threads = set(threading.enumerate())
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(output := io.StringIO()),
        contextlib.redirect_stderr(output),
    ):
        patch.setenv("XDG_CACHE_HOME", str(job.file.parent))
        patch.setattr(signal, "signal", lambda *_: None)
        patch.setattr(slicer, "_FIRST_DEVICES", SLICE_DEVICES)
        patch.setattr(slicer, "_MAX_DEVICES", SLICE_DEVICES)
        # The start before this one is known to be over.
        patch.setattr(progress, "_DEAD_AFTER_SILENCE", pd.Timedelta(0))
        patch.setattr(Database, "execute", watched(Database.execute))
        patch.setattr(Database, "query", watched(Database.query))
        try:
            status = command.run(arguments)
        except KeyboardInterrupt:
            status = None
        except CommandError as error:
            print(error)
            status = 2
        for thread in set(threading.enumerate()) - threads:
            if not thread.daemon:
                thread.join()
    for database in databases:
        for session in database._sessions.values():
            session.close()
    print(output.getvalue())
    return SimpleNamespace(status=status, output=output.getvalue(), statements=statements)


def at_statement(number, containing="", action=None):
    """A `before` that kills the start, or else acts, at that one of the matching statements."""
    counter = itertools.count(1)

    def before(sql):
        if containing in sql and next(counter) == number:
            if not action:
                raise KeyboardInterrupt
            action()

    return before


def interrupt(job, *options):
    """Leave an unfinished run, of which two slices are recorded."""
    assert start_here(job, *options, before=at_statement(3, ", 'slice', ")).status is None
