from __future__ import annotations

import logging
import signal
import threading
from collections.abc import Callable

from . import logs

_log = logging.getLogger(__name__)

# What service managers, logrotate and a closing terminal send. By default each kills in silence.
_RELOADS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def call_on_stop(stop: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop())


def reopen_logs_on_reload() -> None:
    for number in _RELOADS:
        # On a thread, since the signal may have interrupted a write to the log.
        signal.signal(number, lambda got, _: threading.Thread(target=_reload, args=[got]).start())


def _reload(number: int) -> None:
    logs.reopen()
    name = signal.Signals(number).name
    _log.info("%s: the log files are reopened. Changed settings need a restart", name)
