"""The progress table, which records who runs a job and which of its slices have ended.

IoTDB has no transactions, so each start takes the next turn, and the earliest row of the highest
turn holds the job. Rows are kept for 30 days. The columns are:

time          When the row was written, by IoTDB's clock.
job (tag)     A digest of the statement, --table, --where and the time zone.
event (tag)   One of the events below.
format        `FORMAT`. A start refuses a job whose rows are in another format.
name, owner   The run's name, and the process and machine of the start that wrote the row.
detail        JSON. Except for `alive`, its `now` is the run's instant.

The events, and what else their `detail` holds:

start     Written by each start that finds the job free. It has `turn`, one more than the last;
          `run`, the turn of the run's first start; and `model_versions`.
alive     A heartbeat, written each second.
slice     Written once a slice is stored. It has `run`; `first` and `last`, the keys of its ends
          in code point order with NULL first; `digest`, of all its devices; `failed`, the keys of
          its failed series by status; `ok_rows`, `without_rows`, `time_range` and `sample_row`,
          which say what to look for in the target table (see `EndedSlice`); and the counts.
failure   Written for each failed series as the run ends, with a time just after the start's. It
          has `key` and `status`.
end       Written once the run has ended. It has `run`, `where`, `failed_statements` and the counts.
stop      Written when a start exits, whether or not the run has ended.

The counts are `statuses`, each with its `status`, `count` and `examples`; `anomalous`, which has
that form too; `doubtful`, a number; and `findings`, which holds what the report shows.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import pandas as pd

from .._errors import CommandError
from .._sql.query import query
from .._sql.session import literal
from .database import Database
from .failures import SqlFailure

TABLE = "ainode_batching_runs"
FORMAT = 1
_TTL_MS = 30 * 86_400_000
_CREATE = (
    f"CREATE TABLE IF NOT EXISTS {TABLE} (job STRING TAG, event STRING TAG, format INT32 FIELD, "
    f"name STRING FIELD, owner STRING FIELD, detail STRING FIELD) WITH (TTL = {_TTL_MS})"
)
_HEARTBEAT_S = 1.0
_DEAD_AFTER_SILENCE = pd.Timedelta(seconds=10)
# A row has the time of the DataNode that wrote it, and their clocks may differ by this much.
_CLOCK_SKEW = pd.Timedelta(minutes=1)
_MILLISECOND = pd.Timedelta(milliseconds=1)
_STARTS_READ = 16
_ROWS_PER_INSERT = 500


class AlreadyRunning(Exception):
    """Another start holds the job."""


class ProgressRow(NamedTuple):
    """One row of the progress table."""

    time: pd.Timestamp
    owner: str
    detail: Any


class UnfinishedRun(NamedTuple):
    """A job's latest run, which has not ended."""

    start: ProgressRow
    """Its latest start."""
    slices: list[ProgressRow]
    """Its `slice` rows, the latest first."""
    recent_instants: list[pd.Timestamp]
    """The instants of the job's latest runs, this one included, in ascending order."""


class Progress:
    """One job's rows in the progress table. Every method raises SqlFailure."""

    def __init__(self, database: Database, job: str, name: str) -> None:
        self._database = database
        self._job = job
        self._name = name
        self._owner = f"process {os.getpid()} on {socket.gethostname()} ({uuid.uuid4().hex[:8]})"
        self._table_exists = False
        self._own_start: ProgressRow | None = None

    def unfinished(self) -> UnfinishedRun | None:
        """Return the job's latest run, unless it has ended."""
        starts = self._recent_starts()
        if not (start := _holder(starts)):
            return None
        since = _since(pd.Timestamp(start.detail["now"]))

        def rows_of_the_run(event: str) -> list[ProgressRow]:
            rows = self._rows(event, since)
            return [row for row in rows if _run_of(row) == _run_of(start)]

        if rows_of_the_run("end"):
            return None
        instants = sorted({pd.Timestamp(row.detail["now"]) for row in starts})
        return UnfinishedRun(start, rows_of_the_run("slice"), instants)

    def wait_until_free(self) -> int:
        """Wait until the job's holder has stopped or is dead, and return its turn, or 0 if none.

        Raises AlreadyRunning if the holder is alive.
        """
        if not (start := _holder(self._recent_starts())):
            return 0
        holders_rows = f"{_since(start.time)} AND owner = {literal(start.owner)}"
        if self._rows("stop", holders_rows, 1):
            return start.detail["turn"]
        # Only its next heartbeat tells a live run from one that was just killed.
        heartbeat = self._rows("alive", holders_rows, 1)
        last_sign = heartbeat[0].time if heartbeat else start.time
        silence = max(self._database.clock() - last_sign, pd.Timedelta(0))
        give_up_s = time.monotonic() + (_DEAD_AFTER_SILENCE - silence).total_seconds()
        while time.monotonic() < give_up_s and not self._rows("stop", holders_rows, 1):
            if self._rows("alive", holders_rows, 1) != heartbeat:
                raise self._already_running(start)
            time.sleep(_HEARTBEAT_S / 10)
        return start.detail["turn"]

    @contextlib.contextmanager
    def hold(self, turn: int, run: Mapping[str, Any]) -> Iterator[None]:
        """Take that turn, and hold the job with heartbeats until the `with` block ends.

        `run` goes into the `detail` of the `start` row. Raises AlreadyRunning.
        """
        if not self._exists():
            self._database.execute(_CREATE)
        self.record("start", {**run, "turn": turn})
        self.check_held()
        released = threading.Event()
        threading.Thread(target=self._send_heartbeats, args=[released], daemon=True).start()
        try:
            yield
        finally:
            released.set()
            with contextlib.suppress(SqlFailure):
                self.record("stop", {"now": run["now"]})

    def check_held(self) -> None:
        """Raise AlreadyRunning if we were silent for so long that another start took over."""
        if self._own_start:
            holder = _holder(self._rows("start", _since(self._own_start.time)))
        else:
            holder = _holder(self._recent_starts())
        if holder and holder.owner != self._owner:
            raise self._already_running(holder)
        self._own_start = holder

    def record(self, event: str, detail: Any) -> None:
        """Write one row."""
        self._insert(event, [("now()", detail)])
        # A row of the same millisecond would replace this one.
        time.sleep(0.002)

    def record_many(self, event: str, details: Sequence[Any]) -> None:
        """Write a row for each detail, in the milliseconds after this start.

        A second call overwrites the same rows, so it is safe to retry.
        """
        first = self._own_start.time if self._own_start else self._database.clock()
        for offset in range(0, len(details), _ROWS_PER_INSERT):
            numbered = enumerate(details[offset : offset + _ROWS_PER_INSERT], offset + 1)
            rows = [
                (_time_literal(first + number * _MILLISECOND), detail)
                for number, detail in numbered
            ]
            self._insert(event, rows)

    def _insert(self, event: str, rows: Sequence[tuple[str, Any]]) -> None:
        shared = ", ".join(map(literal, (self._job, event, self._name, self._owner)))
        values = (
            f"({row_time}, {FORMAT}, {shared}, {literal(json.dumps(detail))})"
            for row_time, detail in rows
        )
        self._database.execute(
            f"INSERT INTO {TABLE} (time, format, job, event, name, owner, detail) "
            f"VALUES {', '.join(values)}"
        )

    def _send_heartbeats(self, released: threading.Event) -> None:
        # It only writes: a read needs one of IoTDB's query threads, and slices may hold them all.
        while not released.wait(_HEARTBEAT_S):
            with contextlib.suppress(SqlFailure):
                self.record("alive", {})

    def _already_running(self, start: ProgressRow) -> AlreadyRunning:
        since = start.time.isoformat(" ", "seconds")
        return AlreadyRunning(f"{self._name} is already running, as {start.owner}, since {since}.")

    def _recent_starts(self) -> list[ProgressRow]:
        if not self._exists():
            return []
        starts = self._rows("start", "", _STARTS_READ)
        if len(starts) == _STARTS_READ:
            # Rows from a time when the clock was ahead must not hide the latest starts.
            starts += self._rows("start", "AND time <= now()", _STARTS_READ)
        return starts

    def _rows(self, event: str, condition: str, max_rows: int | None = None) -> list[ProgressRow]:
        """Return the job's rows of that event, the latest first."""
        limit = f"LIMIT {max_rows}" if max_rows else ""
        rows = self._database.query(
            f"SELECT time, CAST(format AS STRING) AS format, owner, detail FROM {TABLE} "
            f"WHERE job = {literal(self._job)} AND event = {literal(event)} {condition} "
            f"ORDER BY time DESC {limit}"
        )
        for other_format in set(rows["format"]) - {str(FORMAT)}:
            raise CommandError(
                f"{TABLE} has rows of this job in format {other_format}, and this release reads "
                f"format {FORMAT}. Upgrade ainode-batching."
            )
        return [
            ProgressRow(row_time, owner, json.loads(detail))
            for row_time, _, owner, detail in rows.to_numpy()
        ]

    def _exists(self) -> bool:
        """Return whether the table exists. If so, the user needs no right to create tables."""
        if not self._table_exists:
            self._table_exists = _lists_progress_table(self._database.query("SHOW TABLES"))
        return self._table_exists


def ended_runs(session: Any, name: str, since: datetime) -> list[Any]:
    """Return the `detail` of each `end` row that a run of this name has written since that time.

    It goes by name and not by digest, so runs from before an edit of the statement count too.
    """
    if not _lists_progress_table(query(session, "SHOW TABLES")):
        return []
    condition = f"event = 'end' AND name = {literal(name)} AND time >= {since.isoformat()}"
    rows = query(session, f"SELECT detail FROM {TABLE} WHERE {condition}")
    return [json.loads(detail) for detail in rows["detail"]]


def _lists_progress_table(tables: pd.DataFrame) -> bool:
    return TABLE in tables["TableName"].tolist()


def _holder(starts: Sequence[ProgressRow]) -> ProgressRow | None:
    """Return the start that holds the job, which is the earliest one of the highest turn."""
    return min(starts, key=lambda row: (-row.detail["turn"], row.time), default=None)


def _run_of(row: ProgressRow) -> tuple[str, int | None]:
    # Rows of releases before 0.4.0 have no run number.
    return row.detail["now"], row.detail.get("run")


def _since(earliest: pd.Timestamp) -> str:
    return f"AND time >= {_time_literal(earliest - _CLOCK_SKEW)}"


def _time_literal(instant: pd.Timestamp) -> str:
    return instant.isoformat(timespec="milliseconds")
