from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from ..api.events import Event, Listener, ModelLevels
from ..telemetry.iotdb_series import IoTDBReporter, IoTDBTarget
from ..telemetry.metrics import Metrics
from ..telemetry.prometheus import PrometheusReporter
from ..telemetry.stats_log import StatsLog
from ..tuning import keys
from ..tuning.describe import value_text
from ..tuning.settings import Settings

_SETTINGS_SHOWN = {
    "profile": keys.PROFILE,
    "window_ms": keys.WINDOW,
    "deadline_ms": keys.DEADLINE,
    "memory_ratio": keys.RATIO,
    "budget_bytes": "memory_budget_bytes",
    "max_batch_size": keys.MAX_BATCH_SIZE,
    "max_queue_size": keys.MAX_QUEUE_SIZE,
    "threads": "threads",
    "scheduler": keys.SCHEDULER,
    "batcher": keys.BATCHER,
}


class Reporting:
    """Starts the telemetry that the settings ask for, and feeds it the engine's events."""

    def __init__(
        self, settings: Settings, node_id: int, read_levels: Callable[[], Sequence[ModelLevels]]
    ) -> None:
        self._listeners: list[Listener] = []
        self._reporters: list[PrometheusReporter | IoTDBReporter] = []
        if period_s := settings[keys.STATS_INTERVAL]:
            stats = StatsLog()
            self._listeners.append(stats.record)
            _flush_every(period_s, stats)
        wanted, level = (
            set(settings["ain_metric_reporter_list"]) - {"NONE"},
            settings["ain_metric_level"],
        )
        if not wanted or level == "OFF":
            return
        shown = {label: value_text(settings[key]) for label, key in _SETTINGS_SHOWN.items()}
        metrics = Metrics(settings["cluster_name"], node_id, level, shown, read_levels)
        self._listeners.append(metrics.record)
        if "PROMETHEUS" in wanted:
            self._reporters.append(_prometheus(settings, metrics))
        if "IOTDB" in wanted:
            self._reporters.append(IoTDBReporter(metrics, _iotdb_target(settings)))

    def notify(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def close(self) -> None:
        for reporter in self._reporters:
            reporter.close()


def _flush_every(period_s: float, stats: StatsLog) -> None:
    asyncio.get_running_loop().call_later(period_s, _flush_every, period_s, stats)
    stats.flush(period_s)


def _prometheus(settings: Settings, metrics: Metrics) -> PrometheusReporter:
    username, password, port = (
        settings[f"ain_metric_prometheus_reporter_{name}"]
        for name in ("username", "password", "port")
    )
    login = (username, password) if username else None
    return PrometheusReporter(metrics.registry, settings["ain_rpc_address"], port, login)


def _iotdb_target(settings: Settings) -> IoTDBTarget:
    names = ("host", "port", "username", "password", "location", "push_period")
    host, port, username, password, location, period_s = (
        settings[f"ain_metric_iotdb_reporter_{name}"] for name in names
    )
    use_ssl = settings["ain_cluster_ingress_ssl_enabled"]
    ca_file = settings["ain_thrift_ssl_cert_file"] and str(
        settings.path("ain_thrift_ssl_cert_file")
    )
    return IoTDBTarget(host, port, username, password, location, period_s, use_ssl, ca_file)
