"""Connects the engine's events to the metrics, the probes and the statistics log."""

from __future__ import annotations

import asyncio
import logging
import threading
from functools import partial

from ..api.events import DeviceChanged, Event, Listener
from ..engine.engine import Engine
from ..telemetry.health import Health
from ..telemetry.http_server import start_http_server
from ..telemetry.iotdb_series import push_forever
from ..telemetry.metrics import Metrics
from ..telemetry.routes import Routes
from ..telemetry.stats_log import StatsLog
from ..tuning import keys
from ..tuning.describe import describe_device_type, format_setting
from ..tuning.settings import Settings
from .cluster.call_limits import CallLimits
from .rpc.tls import tls_context

_log = logging.getLogger(__name__)

_HTTP_KEY = "ain_metric_prometheus_reporter_{}"
# These are the labels of the settings_info metric, with the setting that each shows.
_SETTINGS_LABELS = {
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

    def __init__(self, settings: Settings, health: Health) -> None:
        """Open the metrics port, so that the probes answer while the node waits for its cluster."""
        self._settings = settings
        self._listeners: list[Listener] = []
        self._reporters = set(settings["ain_metric_reporter_list"]) - {"NONE"}
        if settings["ain_metric_level"] == "OFF":
            self._reporters.clear()
        username = settings[_HTTP_KEY.format("username")]
        password = settings[_HTTP_KEY.format("password")]
        serves_prometheus = "PROMETHEUS" in self._reporters
        login = (username, password) if username else None
        self._routes = Routes(health, serves_prometheus, login, needs_https=settings[keys.TLS])
        if serves_prometheus or _HTTP_KEY.format("port") in settings.written:
            _open_port(settings, self._routes)

    def start(self, node_id: int, engine: Engine, call_limits: CallLimits) -> None:
        """Start the statistics log and the metrics, now that the node has its id."""
        settings = self._settings
        self._listeners.append(call_limits.record)
        if period_s := settings[keys.STATS_INTERVAL]:
            stats = StatsLog()
            self._listeners.append(stats.record)
            _flush_every(period_s, stats)
        if not self._reporters:
            return
        settings_labels = {
            label: format_setting(settings[key]) for label, key in _SETTINGS_LABELS.items()
        }
        level = settings["ain_metric_level"]
        metrics = Metrics(
            settings["cluster_name"],
            node_id,
            level,
            settings_labels,
            engine.gauges,
            call_limits.open_calls,
        )
        self._listeners += [metrics.record, partial(_record_device_limits, metrics, engine)]
        metrics.set_gauge("deadline_seconds", settings.deadline_s)
        metrics.set_gauge("longest_wait_seconds", settings.longest_wait_s)
        metrics.set_gauge("max_queue_size", settings[keys.MAX_QUEUE_SIZE])
        for device_id, budget in settings.devices.items():
            self.notify(DeviceChanged(device_id, describe_device_type(budget.device), up=True))
        self._routes.registry = metrics.registry
        if "IOTDB" in self._reporters:
            threading.Thread(target=_push_to_iotdb, args=[metrics, settings], daemon=True).start()

    def notify(self, event: Event) -> None:
        """Pass an event to every listener."""
        for listener in self._listeners:
            listener(event)


def _record_device_limits(metrics: Metrics, engine: Engine, event: Event) -> None:
    if isinstance(event, DeviceChanged) and event.up:
        budget = engine.devices()[event.device]
        metrics.set_gauge("max_batch_size", budget.max_batch_size, event.device)
        metrics.set_gauge("memory_budget_bytes", budget.budget_bytes, event.device)


def _flush_every(period_s: float, stats: StatsLog) -> None:
    asyncio.get_running_loop().call_later(period_s, _flush_every, period_s, stats)
    stats.flush(period_s)


def _open_port(settings: Settings, routes: Routes) -> None:
    """Open the metrics port. If that fails, log it and let the node serve without it."""
    key = _HTTP_KEY.format("port")
    host = settings["ain_rpc_address"]
    port = settings[key]
    try:
        start_http_server(host, port, routes, tls_context(settings, server=True))
    except OSError as error:
        _log.error(
            "Metrics are not served, nor /health and /ready: cannot listen on %s:%d (%s). Set %s",
            host,
            port,
            error,
            key,
        )


def _push_to_iotdb(metrics: Metrics, settings: Settings) -> None:
    prefix = "ain_metric_iotdb_reporter_"
    login = {
        "host": settings[prefix + "host"],
        "port": settings[prefix + "port"],
        "user": settings[prefix + "username"],
        "password": settings[prefix + "password"],
        "use_ssl": settings["ain_cluster_ingress_ssl_enabled"],
    }
    if settings["ain_thrift_ssl_cert_file"]:
        login["ca_certs"] = str(settings.path("ain_thrift_ssl_cert_file"))
    push_forever(metrics, settings[prefix + "location"], settings[prefix + "push_period"], login)
