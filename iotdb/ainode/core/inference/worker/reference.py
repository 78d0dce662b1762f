"""Runs the reference in a process that ends, and takes its libraries and weights with it."""

from __future__ import annotations

import logging
import pickle
import socket
import struct

from .messages import HEADER, LoadFailed, Logged, Refer, Referred, frame
from .spawn import POOL_ENTRY, how_it_ended, spawn

_log = logging.getLogger(__name__)


class ReferenceDied(Exception):
    pass


def refer_apart(command: Refer) -> Referred | LoadFailed:
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as reports, spawn(POOL_ENTRY, theirs) as process:
        try:
            ours.sendall(frame(command))
            while True:
                report = pickle.loads(reports.read(*HEADER.unpack(reports.read(HEADER.size))))
                if not isinstance(report, Logged):
                    return report
                _log.log(report.level, "%s", report.text)
        except (OSError, EOFError, struct.error, pickle.UnpicklingError):
            pass
        finally:
            process.kill()
    raise ReferenceDied(f"its reference ended with {how_it_ended(process.returncode)}")
