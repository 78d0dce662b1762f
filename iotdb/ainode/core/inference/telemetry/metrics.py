from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric

from ..api import Trigger
from ..api.events import (
    OUTCOMES,
    BatchRan,
    DeadlinesMissed,
    DeviceChanged,
    Event,
    FleetAnswered,
    ModelLevels,
    PoolStarted,
    RequestsEnded,
    WindowsLookedUp,
)
from .histogram import Histogram

PREFIX = "ainode_inference_"
LEVELS = ("OFF", "CORE", "IMPORTANT", "NORMAL", "ALL")

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 20, 45, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_MOST_RUNS = 100
_POOL = ("model", "device")
_POOL_GAUGES = ("running_requests", "pools", "memory_bytes")


@dataclass(frozen=True)
class Definition:
    kind: str
    level: str
    labels: tuple[str, ...]
    help: str


DEFINITIONS = {
    "requests_total": Definition("counter", "CORE", ("model", "outcome"), "Requests that ended."),
    "fleet_series_total": Definition("counter", "CORE", ("model", "outcome"), "Series answered."),
    "fleet_doubtful_series_total": Definition(
        "counter", "CORE", ("model",), "Series whose data may have been misread."
    ),
    "run_series_total": Definition(
        "counter", "CORE", ("run", "model", "outcome"), "Series answered for a named run."
    ),
    "window_cache_total": Definition(
        "counter", "IMPORTANT", ("model", "outcome"), "Windows looked up in the cache."
    ),
    "window_cache_bytes": Definition("gauge", "IMPORTANT", (), "The cache of windows' answers."),
    "request_seconds": Definition("histogram", "CORE", _POOL, "From admission to the answer."),
    "queue_seconds": Definition("histogram", "IMPORTANT", _POOL, "The part spent waiting."),
    "compute_seconds": Definition("histogram", "IMPORTANT", _POOL, "The part spent in steps."),
    "batch_size": Definition("histogram", "CORE", _POOL, "Series in each step."),
    "batches_total": Definition("counter", "IMPORTANT", (*_POOL, "trigger"), "Steps, by cause."),
    "tokens_total": Definition("counter", "IMPORTANT", (*_POOL, "kind"), "Tokens computed."),
    "queue_depth": Definition("gauge", "CORE", ("model",), "Requests that have not started."),
    "running_requests": Definition("gauge", "IMPORTANT", _POOL, "Requests that have started."),
    "pools": Definition("gauge", "CORE", _POOL, "Pools that are serving."),
    "memory_bytes": Definition("gauge", "IMPORTANT", _POOL, "Weights, caches and activations."),
    "deadline_misses_total": Definition("counter", "CORE", ("model",), "Requests started late."),
    "batch_splits_total": Definition("counter", "IMPORTANT", _POOL, "Failed batches retried."),
    "pool_restarts_total": Definition("counter", "CORE", _POOL, "Pools that died or hung."),
    "busy_seconds_total": Definition("counter", "IMPORTANT", _POOL, "Time spent in steps."),
    "device_up": Definition("gauge", "CORE", ("device", "kind"), "1 while it is in reach."),
    "settings_info": Definition("gauge", "IMPORTANT", (), "The settings in force."),
}


class Metrics:
    """Kept in the node, so that counters outlive pools. A Prometheus collector."""

    def __init__(
        self,
        cluster: str,
        node_id: int,
        level: str,
        settings: Mapping[str, str],
        read_levels: Callable[[], Sequence[ModelLevels]],
    ) -> None:
        self.node_labels = {"cluster": cluster, "nodeType": "AINODE", "nodeId": str(node_id)}
        self._settings, self._read_levels = settings, read_levels
        self._enabled = [
            name for name, d in DEFINITIONS.items() if LEVELS.index(d.level) <= LEVELS.index(level)
        ]
        self._counts: defaultdict[tuple[str, ...], float] = defaultdict(float)
        """By name and labels."""
        self._counts["window_cache_bytes",] = 0
        self._histograms: dict[tuple[str, ...], Histogram] = {}
        self._runs: set[str] = set()
        # Described, so that a scraper can ask for metrics by name.
        self.registry = CollectorRegistry(auto_describe=True)
        self.registry.register(self)

    def record(self, event: Event) -> None:
        if isinstance(event, DeviceChanged):
            self._counts["device_up", event.device, event.kind] = int(event.up)
            return
        counts, model = self._counts, event.model
        match event:
            case RequestsEnded():
                counts["requests_total", model, event.outcome] += len(event.totals_s)
                if event.outcome == "ok" and (device := event.device) is not None:
                    queue_s = map(operator.sub, event.totals_s, event.computes_s)
                    self._histogram("request_seconds", model, device).add(event.totals_s)
                    self._histogram("queue_seconds", model, device).add(queue_s)
                    self._histogram("compute_seconds", model, device).add(event.computes_s)
            case FleetAnswered():
                counts["fleet_series_total", model, "ok"] += event.ok
                counts["fleet_series_total", model, "failed"] += event.failed
                counts["fleet_doubtful_series_total", model] += event.doubtful
                if event.run:
                    run = self._label_of(event.run)
                    counts["run_series_total", run, model, "ok"] += event.ok
                    counts["run_series_total", run, model, "failed"] += event.failed
            case WindowsLookedUp():
                counts["window_cache_total", model, "hit"] += event.hits
                counts["window_cache_total", model, "miss"] += event.misses
                counts["window_cache_bytes",] = event.cache_bytes
            case BatchRan(device=device):
                self._histogram("batch_size", model, device).add([event.series])
                counts["batches_total", model, device, event.trigger] += 1
                counts["tokens_total", model, device, "useful"] += event.useful_tokens
                counts["tokens_total", model, device, "padded"] += event.padded_tokens
                counts["batch_splits_total", model, device] += event.splits
                counts["busy_seconds_total", model, device] += event.seconds
            case DeadlinesMissed():
                counts["deadline_misses_total", model] += event.count
            case PoolStarted():
                self._start_at_zero(model, event.device)
                counts["pool_restarts_total", model, event.device] += event.restart

    def collect(self) -> Iterator[Metric]:
        families = {
            name: Metric(PREFIX + name.removesuffix("_total"), definition.help, definition.kind)
            for name, definition in DEFINITIONS.items()
        }
        families["settings_info"].add_sample(
            PREFIX + "settings_info", {**self.node_labels, **self._settings}, 1
        )
        counts = self._counts.copy()
        for each in self._read_levels():
            counts["queue_depth", each.model] += each.queue_depth
            for pool in each.devices:
                for name in _POOL_GAUGES:
                    counts[name, each.model, pool.device] += getattr(pool, name)
        for (name, *values), count in counts.items():
            families[name].add_sample(PREFIX + name, self._labels(name, values), count)
        for (name, *values), histogram in self._histograms.copy().items():
            for suffix, bucket, value in histogram.samples():
                labels = self._labels(name, values) | bucket
                families[name].add_sample(PREFIX + name + suffix, labels, value)
        return (families[name] for name in self._enabled)

    def take_recent(self, name: str, *labels: str) -> list[float]:
        """A histogram's latest values since the last call."""
        return self._histograms[(name, *labels)].take_recent()

    def _label_of(self, run: str) -> str:
        """Callers choose the names, and each costs series in every store of metrics."""
        if len(self._runs) < _MOST_RUNS:
            self._runs.add(run)
        return run if run in self._runs else "other"

    def _histogram(self, *key: str) -> Histogram:
        if key not in self._histograms:
            self._histograms[key] = Histogram(_SIZES if key[0] == "batch_size" else _SECONDS)
        return self._histograms[key]

    def _labels(self, name: str, values: Sequence[str]) -> dict[str, str]:
        return self.node_labels | dict(zip(DEFINITIONS[name].labels, map(str, values), strict=True))

    def _start_at_zero(self, model: str, device: str) -> None:
        """A counter that first appears at 1 shows no increase, so an alert would miss it."""
        self._counts["deadline_misses_total", model] += 0
        for outcome in OUTCOMES:
            self._counts["requests_total", model, outcome] += 0
        for outcome in ("ok", "failed"):
            self._counts["fleet_series_total", model, outcome] += 0
        self._counts["fleet_doubtful_series_total", model] += 0
        for outcome in ("hit", "miss"):
            self._counts["window_cache_total", model, outcome] += 0
        for trigger in Trigger:
            self._counts["batches_total", model, device, trigger] += 0
        # A pool that has gone reads zero, rather than vanishing with its last value.
        self._counts["queue_depth", model] += 0
        for name in _POOL_GAUGES:
            self._counts[name, model, device] += 0
