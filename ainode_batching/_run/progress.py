"""The progress table: who runs a job, and which of its slices have ended.

docs/user-guide/running-a-job.md describes the rows. IoTDB has no transactions, so each start takes
the next turn, and the first row of the highest turn says whose the job is.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from .._errors import CommandError
from .._sql.session import literal
from .database import Database, SqlFailure

TABLE, FORMAT = "ainode_batching_runs", 1
RESUME_WITHIN = pd.Timedelta(hours=12)
_BEAT_S, _SILENCE = 1.0, pd.Timedelta(seconds=10)
_CREATE = (
    f"CREATE TABLE IF NOT EXISTS {TABLE} (job STRING TAG, event STRING TAG, format INT32 FIELD, "
    f"name STRING FIELD, owner STRING FIELD, detail STRING FIELD) WITH (TTL = {30 * 86_400_000})"
)
_STARTS_AT_ONCE = 16


class AlreadyRunning(Exception):
    pass


class _Row(NamedTuple):
    time: pd.Timestamp
    owner: str
    detail: Any


class Progress:
    """Raises SqlFailure."""

    def __init__(self, database: Database, job: str, name: str) -> None:
        self._database, self._job, self._name = database, job, name
        self._owner = f"process {os.getpid()} on {socket.gethostname()} ({uuid.uuid4().hex[:8]})"

    def unfinished(self) -> tuple[str, list[Any]] | None:
        """The instant of the run that a start would resume, and the details of its slices."""
        if not self._exists() or not (start := self._holder()):
            return None
        now = start.detail["now"]
        slices, ends = (
            [row for row in self._rows(event, f"AND time >= {now}") if row.detail["now"] == now]
            for event in ("slice", "end")
        )
        latest = max([pd.Timestamp(now), *(row.time for row in slices)])
        if ends or self._database.clock() - latest > RESUME_WITHIN:
            return None
        return now, [row.detail for row in reversed(slices)]

    @contextlib.contextmanager
    def hold(self, now: str) -> Iterator[tuple[str, list[Any]]]:
        """The run's instant, `now` if it is new, and its slices. Raises AlreadyRunning."""
        if not self._exists():
            self._database.execute(_CREATE)
        turn = self.wait_until_free() + 1
        now, slices = self.unfinished() or (now, [])
        self.record("start", {"now": now, "turn": turn})
        self.check_held()
        released = threading.Event()
        threading.Thread(target=self._beat, args=[released], daemon=True).start()
        try:
            yield now, slices
        finally:
            released.set()
            with contextlib.suppress(SqlFailure):
                self.record("stop", {"now": now})

    def wait_until_free(self) -> int:
        """Returns the last turn. Only its next beat tells a live run from one just killed."""
        if not self._exists() or not (start := self._holder()):
            return 0
        own = f"AND time >= {start.detail['now']} AND owner = {literal(start.owner)}"
        beat = self._rows("alive", own, 1)
        give_up_s = time.monotonic() + _SILENCE.total_seconds()
        while not self._rows("stop", own, 1):
            if self._rows("alive", own, 1) != beat:
                raise self._running(start)
            silence = self._database.clock() - (beat[0] if beat else start).time
            if silence > _SILENCE or time.monotonic() > give_up_s:
                break
            time.sleep(_BEAT_S / 10)
        return start.detail["turn"]

    def check_held(self) -> None:
        """Raises AlreadyRunning if we were silent for so long that another start took over."""
        if (holder := self._holder()) and holder.owner != self._owner:
            raise self._running(holder)

    def record(self, event: str, detail: Any) -> None:
        texts = self._job, event, self._name, self._owner, json.dumps(detail)
        self._database.execute(
            f"INSERT INTO {TABLE} (time, format, job, event, name, owner, detail) "
            f"VALUES (now(), {FORMAT}, {', '.join(map(literal, texts))})"
        )
        # A row of the same millisecond would replace this one.
        time.sleep(0.002)

    def _beat(self, released: threading.Event) -> None:
        # It only writes: a read needs one of IoTDB's query threads, and slices may hold them all.
        while not released.wait(_BEAT_S):
            with contextlib.suppress(SqlFailure):
                self.record("alive", {})

    def _running(self, start: _Row) -> AlreadyRunning:
        since = start.time.isoformat(" ", "seconds")
        return AlreadyRunning(f"{self._name} is already running, as {start.owner}, since {since}.")

    def _holder(self) -> _Row | None:
        starts = self._rows("start", "", _STARTS_AT_ONCE)
        return min(starts, key=lambda row: (-row.detail["turn"], row.time), default=None)

    def _rows(self, event: str, condition: str, most: int = 0) -> list[_Row]:
        """The latest first."""
        rows = self._database.query(
            f"SELECT time, CAST(format AS STRING) AS format, owner, detail FROM {TABLE} "
            f"WHERE job = {literal(self._job)} AND event = {literal(event)} {condition} "
            f"ORDER BY time DESC{f' LIMIT {most}' * bool(most)}"
        )
        for other in set(rows["format"]) - {str(FORMAT)}:
            raise CommandError(
                f"{TABLE} has rows of this job in format {other}, and this release reads format "
                f"{FORMAT}. Upgrade ainode-batching."
            )
        return [_Row(at, owner, json.loads(detail)) for at, _, owner, detail in rows.to_numpy()]

    def _exists(self) -> bool:
        """Asked first, so that a user who may not create tables can use one that is there."""
        return TABLE in self._database.query("SHOW TABLES")["TableName"].tolist()
