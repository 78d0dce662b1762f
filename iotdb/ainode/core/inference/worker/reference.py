"""Runs the reference in a process that ends, and takes its libraries and weights with it."""

from __future__ import annotations

import contextlib
import logging
import pickle
import socket

from .channel import encode_message, receive_pickles
from .messages import LoadFailed, Logged, ReferenceRan, RunReference
from .spawn import POOL_ENTRY, how_it_ended, spawn

_log = logging.getLogger(__name__)


class ReferenceDied(Exception):
    pass


def run_reference_in_subprocess(command: RunReference) -> ReferenceRan | LoadFailed:
    ours, theirs = socket.socketpair()
    with ours, spawn(POOL_ENTRY, theirs) as process, contextlib.suppress(OSError):
        try:
            ours.sendall(encode_message(command))
            for report in map(pickle.loads, receive_pickles(ours)):
                if not isinstance(report, Logged):
                    return report
                _log.log(report.level, "%s", report.text)
        finally:
            process.kill()
    raise ReferenceDied(f"its reference ended with {how_it_ended(process.returncode)}")
