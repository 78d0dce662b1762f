"""Writes the metrics into IoTDB, in the layout of IoTDB's own reporters."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..api.errors import describe
from .client_logs import silence_client_logs
from .metrics import PREFIX, Metrics

_log = logging.getLogger(__name__)

_SOCKET_TIMEOUT_MS = 10_000
_TICK_NS = {"ms": 1_000_000, "us": 1_000, "ns": 1}


@dataclass(frozen=True)
class IoTDBTarget:
    host: str
    port: int
    username: str
    password: str = field(repr=False)
    location: str
    period_s: float
    use_ssl: bool = False
    ca_file: str | None = None


class IoTDBReporter:
    """Pushes the current values from its own thread. A failed push is dropped, never queued."""

    def __init__(self, metrics: Metrics, target: IoTDBTarget) -> None:
        self._metrics, self._target = metrics, target
        self._session: Any = None
        self._failing = False
        self._stopped = threading.Event()
        silence_client_logs()
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        target = self._target
        while not self._stopped.wait(target.period_s):
            try:
                self._push(records(self._metrics, target.location))
                if self._failing:
                    _log.info("Metrics reach IoTDB at %s:%d again", target.host, target.port)
                self._failing = False
            except Exception as error:
                self._disconnect()
                if not self._failing:
                    reason = describe(error).replace(target.password, "***")
                    _log.warning(
                        "Metrics do not reach IoTDB at %s:%d: %s", target.host, target.port, reason
                    )
                self._failing = True
        self._disconnect()

    def _push(self, devices: dict[str, dict[str, float]]) -> None:
        # Imported here, because the client brings pandas with it.
        from iotdb.Session import Session
        from iotdb.utils.IoTDBConstants import TSDataType

        if self._session is None:
            target = self._target
            self._session = Session(
                target.host,
                target.port,
                target.username,
                target.password,
                enable_redirection=False,
                use_ssl=target.use_ssl,
                ca_certs=target.ca_file,
                connection_timeout_in_ms=_SOCKET_TIMEOUT_MS,
            )
            self._session.open()
        # IoTDB names it at login to any user, and the client keeps it with no accessor.
        precision = self._session._Session__time_precision
        rows = devices.values()
        self._session.insert_records(
            list(devices),
            [time.time_ns() // _TICK_NS[precision]] * len(devices),
            [list(row) for row in rows],
            [[TSDataType.DOUBLE] * len(row) for row in rows],
            [[float(value) for value in row.values()] for row in rows],
        )

    def _disconnect(self) -> None:
        session, self._session = self._session, None
        if session:
            with contextlib.suppress(Exception):
                session.close()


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
                    row.update(
                        zip(
                            ("p50", "p99", "max"), np.percentile(recent, [50, 99, 100]), strict=True
                        )
                    )
    return devices


def _path(root: str, name: str, tags: Iterable[tuple[str, str]]) -> str:
    return ".".join([root, _level(name), *(_level(f"{key}={value}") for key, value in tags)])


def _level(text: str) -> str:
    return "`" + text.replace("`", "``") + "`"
