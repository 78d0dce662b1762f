"""Opens the commands' sessions with IoTDB, and quotes text for its SQL."""

from __future__ import annotations

import argparse
import contextlib
import functools
import getpass
import os
import sys
import zoneinfo
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from thrift.Thrift import TException

from iotdb.ainode.core.inference.api.address import Address
from iotdb.ainode.core.inference.api.errors import printable
from iotdb.ainode.core.inference.telemetry.client_logs import silence_client_logs
from iotdb.Session import Session
from iotdb.utils.exception import IoTDBConnectionException, StatementExecutionException

from .._errors import CommandError

CONNECTION_ERRORS = IoTDBConnectionException, TException, OSError
# This is longer than IoTDB's own query timeout, so that its message comes first.
_PATIENCE_S = 90
_UTC = "UTC"
_POSIX_NAMES_OF_UTC = ("", "UTC0")
_MACHINE_ZONE_FILE = "/etc/localtime"
_ZONE_ADVICE = "Set TZ to a name such as Europe/Berlin or America/New_York."
# By IoTDB's status code: a wrong password, a missing right, and an unknown user.
_ADVICE_FOR_USER = {
    "801": "Check --user and IOTDB_PASSWORD.",
    "803": "Grant that right, or choose another --user.",
    "804": "Check --user.",
}


@dataclass(frozen=True)
class Server:
    """The address of a DataNode's client port, and the login. The defaults are IoTDB's."""

    host: str = "127.0.0.1"
    port: int = 6667
    user: str = "root"
    password: str = field(default="root", repr=False)
    ca_certs: Path | None = None

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        """Return the server that a command's options name.

        The password comes from IOTDB_PASSWORD, or else from a prompt if there is a terminal.
        """
        user = arguments.user
        password = os.environ.get("IOTDB_PASSWORD")
        if password is None and sys.stdin.isatty():
            password = _ask_for_password(user)
        host, port = arguments.address
        return cls(host, port, user, password or cls.password, arguments.ca_certs)

    @property
    def address(self) -> str:
        """The address as host:port."""
        return str(Address(self.host, self.port))

    def open(
        self,
        patience_s: float = _PATIENCE_S,
        database: str | None = None,
        time_zone: str = _UTC,
    ) -> Any:
        """Open a session in the table model. Errors of IoTDB's client pass through."""
        silence_client_logs()
        options = {
            "user": self.user,
            "password": self.password,
            "zone_id": time_zone,
            "enable_redirection": False,
            "use_ssl": bool(self.ca_certs),
            "ca_certs": self.ca_certs and str(self.ca_certs),
            "connection_timeout_in_ms": int(1000 * patience_s),
        }
        # Only a session made from URLs reconnects by itself, but it cuts them at every colon.
        if ":" in self.host:
            session = Session(self.host, self.port, **options)
        else:
            session = Session.init_from_node_urls([self.address], **options)
        session.sql_dialect = "table"
        session.database = database
        session.open()
        return session

    @contextlib.contextmanager
    def session(self, **options: Any) -> Iterator[Any]:
        """Open a session for a `with` block, and turn IoTDB's errors in it into CommandError."""
        try:
            with contextlib.closing(self.open(**options)) as session:
                yield session
        except CONNECTION_ERRORS as error:
            raise CommandError(
                f"Cannot talk to IoTDB at {self.address}: {error}. Name a DataNode's client port "
                "with --address, and give --ca-certs if it uses TLS."
            ) from None
        except StatementExecutionException as error:
            code = str(error).partition(":")[0]
            if code not in _ADVICE_FOR_USER:
                raise CommandError(
                    f"IoTDB at {self.address} refused a statement: {error}"
                ) from None
            raise CommandError(
                f"IoTDB at {self.address} refused the user {self.user}: {error} "
                f"{_ADVICE_FOR_USER[code]}"
            ) from None

    def check_time_zone(self, time_zone: str) -> None:
        """Raise CommandError if IoTDB does not know the zone. Call it once a session has opened.

        IoTDB's client reports such a zone as a broken connection.
        """
        try:
            self.open(time_zone=time_zone).close()
        except CONNECTION_ERRORS:
            raise CommandError(
                f"IoTDB at {self.address} does not know the time zone {time_zone}. {_ZONE_ADVICE}"
            ) from None


def local_zone() -> str:
    """Return the name of the time zone that TZ gives, or else of the machine's.

    Raises CommandError if TZ names none, which IoTDB's client would pass over in silence.
    """
    setting = os.environ.get("TZ", _MACHINE_ZONE_FILE)
    name = setting.strip().removeprefix(":")
    if name == _MACHINE_ZONE_FILE:
        return Session.DEFAULT_ZONE_ID or _UTC
    if name in _POSIX_NAMES_OF_UTC:
        return _UTC
    if os.path.isabs(name):
        name = os.path.realpath(name).rpartition("/zoneinfo/")[2]
    if name not in zoneinfo.available_timezones():
        raise CommandError(
            f"TZ is '{printable(setting)}', which is not the name of a time zone. {_ZONE_ADVICE}"
        )
    return name


# `run` reads its options more than once, and must ask only once.
@functools.cache
def _ask_for_password(user: str) -> str:
    return getpass.getpass(f"IoTDB password for {user} (Enter for IoTDB's default): ")


def literal(text: str) -> str:
    """Quote text as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    """Quote a name as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'
