"""Statements through whichever DataNode answers, and what their failures mean for a run."""

from __future__ import annotations

import contextlib
import re
import select
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from iotdb.ainode.core.inference.api.errors import printable
from iotdb.utils.exception import StatementExecutionException

from .._sql.query import query
from .._sql.session import CONNECTION_ERRORS, Server

_CONNECT_S = 2
_TIMEOUT = re.compile(r"^(720|1522): |(?i:execution is time out)")
_TOO_LARGE = re.compile(r"^719: |DataNode's heap|can pass on at once|bytesToReserve|Frame size")
# The statement, the user's rights or the model is at fault, or on_error => 'fail' has ended it.
# install-sql replaces a function by dropping it for a moment.
_FINAL = re.compile(r"^(500|550|70[01]|80[1-4]|1504): (?!.*Unknown function)|: the series \[")


class SqlFailure(Exception):
    """Its text begins with IoTDB's code, if there was an answer."""

    def __init__(self, text: str) -> None:
        super().__init__(printable(text, 400))
        self.timed_out, self.too_large, self.final = (
            bool(kind.search(text)) for kind in (_TIMEOUT, _TOO_LARGE, _FINAL)
        )


class Database:
    """Each thread has a session of its own, and they go to the DataNodes in turn."""

    def __init__(self, servers: Sequence[Server], name: str, zone: str, patience_s: float) -> None:
        self.name, self._servers, self._turn = name, servers, 0
        self._options: dict[str, Any] = {"time_zone": zone, "patience_s": patience_s}
        self._sessions: dict[int, Any] = {}

    def execute(self, sql: str) -> None:
        with self.session() as session:
            session.execute_non_query_statement(sql)

    def query(self, sql: str) -> Any:
        with self.session() as session:
            return query(session, sql)

    def clock(self) -> Any:
        """IoTDB's, which all starts share wherever they run."""
        return self.query("SHOW CURRENT_TIMESTAMP").iat[0, 0]

    @contextlib.contextmanager
    def session(self) -> Iterator[Any]:
        """Raises SqlFailure."""
        thread = threading.get_ident()
        try:
            if thread not in self._sessions:
                self._sessions[thread] = self._open()
            yield self._sessions[thread]
        except StatementExecutionException as error:
            raise SqlFailure(str(error)) from None
        except CONNECTION_ERRORS as error:
            self._sessions.pop(thread, None)
            raise SqlFailure(f"Cannot talk to IoTDB: {error}") from None

    @contextlib.contextmanager
    def watching(self) -> Iterator[tuple[bool, Callable[[], bool]]]:
        """Whether a DataNode is out of reach, and a way to ask whether another has died since."""
        with contextlib.ExitStack() as stack:
            # The death of a lone one ends the statement itself.
            idle, watched = [], self._servers if len(self._servers) > 1 else []
            for each in watched:
                with contextlib.suppress(OSError):
                    line = socket.create_connection((each.host, each.port), _CONNECT_S)
                    idle.append(stack.enter_context(line))
            yield len(idle) < len(watched), lambda: bool(select.select(idle, [], [], 0)[0])

    def _open(self) -> Any:
        self._turn = first = (self._turn + 1) % len(self._servers)
        in_turn = [*self._servers[first:], *self._servers[:first]]
        for server in in_turn if len(in_turn) > 1 else []:
            with contextlib.suppress(*CONNECTION_ERRORS):
                # The session would wait for a machine that is gone as long as for an answer.
                socket.create_connection((server.host, server.port), _CONNECT_S).close()
                return server.open(database=self.name, **self._options)
        return self._servers[0].open(database=self.name, **self._options)
