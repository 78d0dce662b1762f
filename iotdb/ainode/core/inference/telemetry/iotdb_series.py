"""Writes the metrics into IoTDB, in the layout of IoTDB's own reporters."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from ..api.address import Address
from ..api.errors import describe
from .client_logs import silence_client_logs
from .metrics import PREFIX, Metrics

_log = logging.getLogger(__name__)

_SOCKET_TIMEOUT_MS = 10_000
_TICK_NS = {"ms": 1_000_000, "us": 1_000, "ns": 1}


def push_forever(
    metrics: Metrics, location: str, period_s: float, login: Mapping[str, Any]
) -> NoReturn:
    """A failed push is dropped, never queued. `login` holds the arguments of a Session."""
    silence_client_logs()
    where = Address(login["host"], login["port"])
    session = None
    failing = False
    while True:
        time.sleep(period_s)
        try:
            devices = records(metrics, location)
            # Imported here, because the client brings pandas with it.
            from iotdb.Session import Session

            if session is None:
                session = Session(
                    **login, enable_redirection=False, connection_timeout_in_ms=_SOCKET_TIMEOUT_MS
                )
                session.open()
            _insert(session, devices)
            if failing:
                _log.info("Metrics reach IoTDB at %s again", where)
            failing = False
        except Exception as error:
            if session:
                with contextlib.suppress(Exception):
                    session.close()
            if not failing:
                reason = _reason(error)
                _log.warning("Metrics do not reach IoTDB at %s: %s", where, reason)
            session, failing = None, True


def _reason(error: Exception) -> str:
    """The client and IoTDB never quote a password, but Python's encoder quotes a part of it."""
    if isinstance(error, UnicodeEncodeError):
        return "the user, the password or a name is not valid Unicode"
    return describe(error)


def _insert(session: Any, devices: dict[str, dict[str, float]]) -> None:
    from iotdb.utils.IoTDBConstants import TSDataType

    # IoTDB names it at login to any user, and the client keeps it with no accessor.
    precision, rows = session._Session__time_precision, devices.values()
    session.insert_records(
        list(devices),
        [time.time_ns() // _TICK_NS[precision]] * len(devices),
        [list(row) for row in rows],
        [[TSDataType.DOUBLE] * len(row) for row in rows],
        [[float(value) for value in row.values()] for row in rows],
    )


def records(metrics: Metrics, location: str) -> dict[str, dict[str, float]]:
    """Measurements by device path."""
    node = metrics.node_labels
    root = f"root.__system.{location}.{_level(node['cluster'])}.AINODE.{_level(node['nodeId'])}"
    devices: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for family in metrics.collect():
        for sample in family.samples:
            tags = {name: value for name, value in sample.labels.items() if name not in node}
            if family.type != "histogram":
                devices[_path(root, sample.name, tags.items())]["value"] = sample.value
            elif "le" not in tags:
                row = devices[_path(root, family.name, tags.items())]
                row[sample.name.rpartition("_")[2]] = sample.value
                if recent := metrics.take_recent(family.name.removeprefix(PREFIX), *tags.values()):
                    row["p50"], row["p99"], row["max"] = np.percentile(recent, [50, 99, 100])
    return devices


def _path(root: str, name: str, tags: Iterable[tuple[str, str]]) -> str:
    return ".".join([root, _level(name), *(_level(f"{key}={value}") for key, value in tags)])


def _level(text: str) -> str:
    return "`" + text.replace("`", "``") + "`"
