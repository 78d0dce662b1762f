from __future__ import annotations

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

from ..api import Trigger
from ..api.events import (
    OUTCOMES,
    BatchRan,
    DeadlineMissed,
    Event,
    ModelLevels,
    PoolStarted,
    RequestEnded,
)

PREFIX = "ainode_inference_"
LEVELS = ("OFF", "CORE", "IMPORTANT", "NORMAL", "ALL")

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 20, 45, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_RECENT_VALUES = 4096
_POOL = ("model", "device")


@dataclass(frozen=True)
class Definition:
    kind: str
    level: str
    labels: tuple[str, ...]
    help: str


DEFINITIONS = {
    "requests_total": Definition("counter", "CORE", ("model", "outcome"), "Requests that ended."),
    "request_seconds": Definition("histogram", "CORE", _POOL, "From admission to the answer."),
    "queue_seconds": Definition("histogram", "IMPORTANT", _POOL, "The part spent waiting."),
    "compute_seconds": Definition("histogram", "IMPORTANT", _POOL, "The part spent in steps."),
    "batch_size": Definition("histogram", "CORE", _POOL, "Requests in each step."),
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
        self._families = {name: self._family(name) for name in DEFINITIONS}
        self._recent: defaultdict[tuple[str, ...], deque[float]] = defaultdict(
            lambda: deque(maxlen=_RECENT_VALUES)
        )
        self._pools_seen: set[tuple[str, str]] = set()
        self._series = functools.cache(self._new_series)
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def record(self, event: Event) -> None:
        series, model = self._series, event.model
        match event:
            case RequestEnded():
                series("requests_total", model, event.outcome).inc()
                if event.outcome == "ok" and event.device is not None:
                    queue_s = max(0.0, event.total_s - event.compute_s)
                    self._observe(("request_seconds", model, event.device), event.total_s)
                    self._observe(("queue_seconds", model, event.device), queue_s)
                    self._observe(("compute_seconds", model, event.device), event.compute_s)
            case BatchRan():
                self._observe(("batch_size", model, event.device), event.requests)
                series("batches_total", model, event.device, event.trigger).inc()
                series("tokens_total", model, event.device, "useful").inc(event.useful_tokens)
                series("tokens_total", model, event.device, "padded").inc(event.padded_tokens)
                series("batch_splits_total", model, event.device).inc(event.splits)
                series("busy_seconds_total", model, event.device).inc(event.seconds)
            case DeadlineMissed():
                series("deadline_misses_total", model).inc()
            case PoolStarted():
                self._start_at_zero(model, event.device)
                series("pool_restarts_total", model, event.device).inc(event.restart)

    def collect(self) -> Iterator[Metric]:
        gauges = self._gauges()
        for name in self._enabled:
            if name in gauges:
                yield gauges[name]
                continue
            for family in self._families[name].collect():
                family.samples = [s for s in family.samples if not s.name.endswith("_created")]
                yield family

    def take_recent(self, name: str, *labels: str) -> list[float]:
        """A histogram's latest values since the last call."""
        recent = self._recent[(name, *labels)]
        return [recent.popleft() for _ in range(len(recent))]

    def _observe(self, key: tuple[str, ...], value: float) -> None:
        self._series(*key).observe(value)
        self._recent[key].append(value)

    def _start_at_zero(self, model: str, device: str) -> None:
        """A counter that first appears at 1 shows no increase, so an alert would miss it."""
        self._pools_seen.add((model, device))
        self._series("deadline_misses_total", model)
        for outcome in OUTCOMES:
            self._series("requests_total", model, outcome)
        for trigger in Trigger:
            self._series("batches_total", model, device, trigger)

    def _new_series(self, name: str, *labels: str) -> Any:
        return self._families[name].labels(*self.node_labels.values(), *labels)

    def _family(self, name: str) -> Any:
        definition = DEFINITIONS[name]
        arguments = PREFIX + name, definition.help, (*self.node_labels, *definition.labels)
        if definition.kind == "histogram":
            buckets = _SIZES if name == "batch_size" else _SECONDS
            return Histogram(*arguments, buckets=buckets, registry=None)
        return Counter(*arguments, registry=None) if definition.kind == "counter" else None

    def _gauges(self) -> dict[str, Metric]:
        gauges = {
            name: Metric(PREFIX + name, definition.help, "gauge")
            for name, definition in DEFINITIONS.items()
            if definition.kind == "gauge"
        }

        def put(name: str, value: float, **labels: str) -> None:
            gauges[name].add_sample(PREFIX + name, self.node_labels | labels, value)

        levels = self._read_levels()
        depths = {each.model: each.queue_depth for each in levels}
        pools = {(each.model, pool.device): pool for each in levels for pool in each.devices}
        # A pool that has gone reads zero, rather than vanishing with its last value.
        places = sorted(self._pools_seen.copy() | pools.keys())
        for model in sorted(depths.keys() | {model for model, _ in places}):
            put("queue_depth", depths.get(model, 0), model=model)
        for model, device in places:
            for name in ("running_requests", "pools", "memory_bytes"):
                put(name, getattr(pools.get((model, device)), name, 0), model=model, device=device)
        put("settings_info", 1, **self._settings)
        return gauges
