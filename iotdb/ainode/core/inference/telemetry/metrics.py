"""Counts the engine's events as Prometheus metrics."""

from __future__ import annotations

import operator
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Metric

from ..api import Trigger
from ..api.events import (
    CALL_INFERENCE,
    FORECAST,
    OUTCOMES,
    AlarmsRaised,
    BatchLimited,
    BatchRan,
    DataNode,
    DataNodesChanged,
    DeadlinesMissed,
    DeviceChanged,
    Event,
    FleetAnswered,
    ModelGauges,
    PoolStarted,
    RequestsEnded,
    RunExited,
    WindowsLookedUp,
)
from .definitions import DEFINITIONS
from .histogram import Histogram

PREFIX = "ainode_inference_"
LEVELS = ("OFF", "CORE", "IMPORTANT", "NORMAL", "ALL")

_SECONDS_BUCKETS = (
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.2,
    0.35,
    0.5,
    0.75,
    1,
    1.5,
    2.5,
    5,
    10,
    20,
    45,
    60,
)
_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
# Callers choose the names of runs, and each name costs series wherever metrics are stored. Further
# names share the label "other".
_MAX_RUN_LABELS = 100
_POOL_GAUGES = ("running_requests", "pools", "memory_bytes")


class Metrics:
    """A Prometheus collector. It lives in the node, so that its counters outlive the pools."""

    def __init__(
        self,
        cluster: str,
        node_id: int,
        level: str,
        settings: Mapping[str, str],
        read_gauges: Callable[[], Sequence[ModelGauges]],
        read_open_calls: Callable[[], Mapping[str, int]] = dict,
    ) -> None:
        self.node_labels = {"cluster": cluster, "nodeType": "AINODE", "nodeId": str(node_id)}
        self._settings = settings
        self._read_gauges = read_gauges
        self._read_open_calls = read_open_calls
        self._data_nodes: Sequence[DataNode] = ()
        self._enabled = [
            name
            for name, definition in DEFINITIONS.items()
            if LEVELS.index(definition.level) <= LEVELS.index(level)
        ]
        self._counts: defaultdict[tuple[str, ...], float] = defaultdict(float)
        """Counters and gauges, keyed by the metric's name followed by its label values."""
        self._counts["window_cache_bytes",] = 0
        self._histograms: dict[tuple[str, ...], Histogram] = {}
        self._runs: set[str] = set()
        # auto_describe lets a scraper ask for metrics by name.
        self.registry = CollectorRegistry(auto_describe=True)
        self.registry.register(self)

    def record(self, event: Event) -> None:
        """Update the metrics that an event affects."""
        counts = self._counts
        match event:
            case RequestsEnded():
                self._record_requests(event)
            case BatchRan():
                self._record_batch(event)
            case BatchLimited(model=model):
                counts["limited_batches_total", model, str(event.data_node), event.statement] += 1
            case DataNodesChanged():
                self._data_nodes = event.data_nodes
            case DeviceChanged():
                counts["device_up", event.device, event.kind] = int(event.up)
            case FleetAnswered():
                self._record_fleet_series(event)
            case AlarmsRaised(model=model):
                counts["fleet_anomalies_total", model] += event.count
            case RunExited():
                self._record_run_exit(event)
            case WindowsLookedUp(model=model):
                counts["window_cache_total", model, "hit"] += event.hits
                counts["window_cache_total", model, "miss"] += event.misses
                counts["window_cache_bytes",] = event.cache_bytes
            case DeadlinesMissed(model=model):
                counts["deadline_misses_total", model] += event.count
            case PoolStarted(model=model):
                self._start_at_zero(model, event.device)
                counts["pool_restarts_total", model, event.device] += event.restart

    def set_gauge(self, name: str, value: float, *labels: str) -> None:
        """Set a gauge. `labels` are its label values, in the order of its definition."""
        self._counts[(name, *labels)] = value

    def collect(self) -> Iterator[Metric]:
        """Return the metrics of the configured level, as they are now."""
        families = {
            name: Metric(PREFIX + name.removesuffix("_total"), definition.help, definition.kind)
            for name, definition in DEFINITIONS.items()
        }
        families["settings_info"].add_sample(
            PREFIX + "settings_info", {**self.node_labels, **self._settings}, 1
        )
        for (name, *values), count in self._read_values().items():
            families[name].add_sample(PREFIX + name, self._labels(name, values), count)
        for (name, *values), histogram in self._histograms.copy().items():
            for suffix, bucket, value in histogram.samples():
                labels = self._labels(name, values) | bucket
                families[name].add_sample(PREFIX + name + suffix, labels, value)
        return (families[name] for name in self._enabled)

    def take_recent(self, name: str, *labels: str) -> list[float]:
        """Return the latest values that a histogram has received since the last call."""
        return self._histograms[(name, *labels)].take_recent()

    def _record_requests(self, event: RequestsEnded) -> None:
        model = event.model
        self._counts["requests_total", model, event.outcome] += len(event.totals_s)
        if event.outcome != "ok" or event.device is None:
            return
        queue_s = list(map(operator.sub, event.totals_s, event.computes_s))
        self._histogram("request_seconds", model, event.device).add(event.totals_s)
        self._histogram("queue_seconds", model, event.device).add(queue_s)
        self._histogram("compute_seconds", model, event.device).add(event.computes_s)
        if event.fleet:
            self._histogram("fleet_request_seconds", model).add(event.totals_s)
        else:
            self._histogram("single_request_seconds", model).add(event.totals_s)
            self._histogram("single_queue_seconds", model).add(queue_s)

    def _record_batch(self, event: BatchRan) -> None:
        model = event.model
        device = event.device
        self._histogram("batch_size", model, device).add([event.series])
        if event.fleet_series:
            self._histogram("fleet_batch_size", model).add([event.fleet_series])
        if single_calls := event.series - event.fleet_series:
            self._histogram("single_batch_size", model).add([single_calls])
        counts = self._counts
        counts["batches_total", model, device, event.trigger] += 1
        counts["tokens_total", model, device, "useful"] += event.useful_tokens
        counts["tokens_total", model, device, "padded"] += event.padded_tokens
        counts["batch_splits_total", model, device] += event.splits
        counts["busy_seconds_total", model, device] += event.seconds
        counts["max_batch_tokens", model, device] = event.max_tokens

    def _record_fleet_series(self, event: FleetAnswered) -> None:
        model = event.model
        self._counts["fleet_series_total", model, "ok"] += event.ok
        self._counts["fleet_series_total", model, "failed"] += event.failed
        self._counts["fleet_doubtful_series_total", model] += event.doubtful
        if event.run:
            run = self._run_label(event.run)
            self._counts["run_series_total", run, model, "ok"] += event.ok
            self._counts["run_series_total", run, model, "failed"] += event.failed

    def _record_run_exit(self, event: RunExited) -> None:
        run = self._run_label(event.run)
        self.set_gauge("run_exit_status", event.status, run)
        self.set_gauge("run_exit_timestamp_seconds", time.time(), run)
        # A manual start has no interval, and must not erase that of the job's schedule.
        if event.interval_s:
            self.set_gauge("run_interval_seconds", event.interval_s, run)

    def _read_values(self) -> dict[tuple[str, ...], float]:
        """Return every counter and gauge at this moment, by name and label values."""
        values = self._counts.copy()
        models = self._read_gauges()
        for gauges in models:
            values["queue_depth", gauges.model] += gauges.queue_depth
            for pool in gauges.devices:
                for name in _POOL_GAUGES:
                    values[name, gauges.model, pool.device] += getattr(pool, name)
        for statement, count in self._read_open_calls().items():
            values["open_calls", statement] = count
        for data_node in self._data_nodes:
            node_id = str(data_node.id)
            values["data_node_query_threads", node_id] = data_node.query_threads
            advice = (str(data_node.advised_threads), str(data_node.advised_heap_gib))
            values[("data_node_advice_info", node_id, *advice)] = 1
            for gauges in models:
                # Adding zero creates the counter, so that its first increase is seen.
                for statement in (FORECAST, CALL_INFERENCE):
                    values["limited_batches_total", gauges.model, node_id, statement] += 0
        return values

    def _run_label(self, run: str) -> str:
        """Return the run's name, or "other" once too many names have been seen."""
        if len(self._runs) < _MAX_RUN_LABELS:
            self._runs.add(run)
        return run if run in self._runs else "other"

    def _histogram(self, *key: str) -> Histogram:
        if key not in self._histograms:
            bounds = _SECONDS_BUCKETS if key[0].endswith("seconds") else _SIZE_BUCKETS
            self._histograms[key] = Histogram(bounds)
        return self._histograms[key]

    def _labels(self, name: str, values: Sequence[str]) -> dict[str, str]:
        return self.node_labels | dict(zip(DEFINITIONS[name].labels, map(str, values), strict=True))

    def _start_at_zero(self, model: str, device: str) -> None:
        """Create a pool's metrics at zero, since alerts miss a counter that first appears at 1."""
        self._counts["deadline_misses_total", model] += 0
        for outcome in OUTCOMES:
            self._counts["requests_total", model, outcome] += 0
        for outcome in ("ok", "failed"):
            self._counts["fleet_series_total", model, outcome] += 0
        self._counts["fleet_doubtful_series_total", model] += 0
        self._counts["fleet_anomalies_total", model] += 0
        for outcome in ("hit", "miss"):
            self._counts["window_cache_total", model, outcome] += 0
        for trigger in Trigger:
            self._counts["batches_total", model, device, trigger] += 0
        for name, definition in DEFINITIONS.items():
            if definition.kind == "histogram" and definition.labels == ("model",):
                self._histogram(name, model)
        # A pool that has gone reads zero, rather than vanishing with its last value.
        self._counts["queue_depth", model] += 0
        for name in _POOL_GAUGES:
            self._counts[name, model, device] += 0
