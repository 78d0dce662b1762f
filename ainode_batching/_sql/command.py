from __future__ import annotations

import argparse
import getpass
import os
import sys

from .install import CheckFailed, Server, install_function


def run(arguments: argparse.Namespace) -> int:
    host, port = arguments.address
    server = Server(host, port, arguments.user, _password(arguments.user), arguments.ca_certs)
    try:
        outcome = install_function(
            server, arguments.iotdb, jar=arguments.jar, uri=arguments.uri, model_id=arguments.model
        )
    except CheckFailed as error:
        print(error, file=sys.stderr)
        return 1
    print(outcome)
    return 0


def _password(user: str) -> str:
    password = os.environ.get("IOTDB_PASSWORD")
    if password is None and sys.stdin.isatty():
        password = getpass.getpass(f"IoTDB password for {user} (Enter for IoTDB's default): ")
    return password or Server.password
