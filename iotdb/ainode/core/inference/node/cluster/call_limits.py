"""Detects when IoTDB's thread pools, and not the model, keep the batches small."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeAlias, TypeVar

from ...api import Trigger
from ...api.events import (
    CALL_INFERENCE,
    FORECAST,
    BatchLimited,
    BatchRan,
    DataNode,
    DataNodesChanged,
    Event,
    Listener,
)
from ...wire.frame import is_fleet
from ...wire.structs import ForecastRequest, InferenceRequest, Struct

_log = logging.getLogger(__name__)

# A DataNode runs this many CALL INFERENCE statements at once. IoTDB never reads the setting
# model_inference_execution_thread_count, so nothing changes it.
_CALL_INFERENCE_THREADS = 5
# A model's steps are judged in groups of this many. A warning is logged only if more than half of
# a group were limited, so that a short burst causes none.
_STEPS_TO_JUDGE = 100

_Source: TypeAlias = tuple[str, str]
"""A kind of statement, and the address that sends it."""
_Key = TypeVar("_Key")


class CallLimits:
    """Compares the open single calls with how many the DataNodes can send at once.

    A step counts as limited if it had room left, and a machine that called its model had all of its
    threads waiting for us when the step ended. By then the callers of the previous step have come
    back, unless the DataNode itself is too slow to keep the model busy.

    Use it on the event loop.
    """

    def __init__(self, notify: Listener) -> None:
        self._notify = notify
        self._data_nodes: tuple[DataNode, ...] = ()
        self._by_address: dict[str, tuple[DataNode, ...]] = {}
        self._open: dict[_Source, int] = {}
        self._open_by_model: dict[tuple[_Source, str], int] = {}
        # These two count each model's steps since that model was last judged.
        self._steps: Counter[str] = Counter()
        self._limited_steps: defaultdict[str, Counter[_Source]] = defaultdict(Counter)
        self._warned: set[tuple[str, tuple[DataNode, ...]]] = set()

    def set_data_nodes(self, data_nodes: tuple[DataNode, ...]) -> None:
        """Replace the known DataNodes, and forget the steps that the old ones limited."""
        self._data_nodes = data_nodes
        self._by_address = {
            node.address: tuple(other for other in data_nodes if other.address == node.address)
            for node in data_nodes
        }
        self._limited_steps.clear()
        self._notify(DataNodesChanged(data_nodes))
        if data_nodes:
            _log.info(
                "IoTDB can send as many FORECAST calls at once as its query_thread_count: %s",
                ", ".join(f"{node.query_threads} on DataNode {node.id}" for node in data_nodes),
            )

    def call_opened(self, address: str, request: Struct) -> Callable[[], None] | None:
        """Count a single call, and return a callback for its end. Return None for other RPCs."""
        if isinstance(request, InferenceRequest):
            source = (CALL_INFERENCE, address)
        elif isinstance(request, ForecastRequest) and not is_fleet(request.block):
            source = (FORECAST, address)
        else:
            return None
        self._count(source, request.model_id, +1)
        return partial(self._count, source, request.model_id, -1)

    def open_calls(self) -> dict[str, int]:
        """Return the number of open calls of each statement. Any thread may call this."""
        totals = {FORECAST: 0, CALL_INFERENCE: 0}
        for (statement, _), count in self._open.copy().items():
            totals[statement] += count
        return totals

    def record(self, event: Event) -> None:
        """Note whether a step with single calls was limited, and warn if most steps are."""
        if not isinstance(event, BatchRan) or event.series == event.fleet_series:
            return
        model = event.model
        if event.trigger is not Trigger.FULL:
            self._count_limited_step(model)
        self._steps[model] += 1
        if self._steps[model] == _STEPS_TO_JUDGE:
            del self._steps[model]
            for source, steps in self._limited_steps.pop(model, Counter()).items():
                if steps > _STEPS_TO_JUDGE / 2:
                    self._warn_once(model, source)

    def _count_limited_step(self, model: str) -> None:
        """Count the step against each source that calls this model and has no thread free."""
        for source, count in self._open.items():
            if self._is_at_limit(source, count) and (source, model) in self._open_by_model:
                self._limited_steps[model][source] += 1
                statement, address = source
                for data_node in self._data_nodes_at(address):
                    self._notify(BatchLimited(model, data_node.id, statement))

    def _count(self, source: _Source, model: str, change: int) -> None:
        _add(self._open, source, change)
        _add(self._open_by_model, (source, model), change)

    def _data_nodes_at(self, address: str) -> tuple[DataNode, ...]:
        """Return the DataNodes at an address. An unknown one may be a gateway, so it gets all."""
        return self._by_address.get(address, self._data_nodes)

    def _is_at_limit(self, source: _Source, count: int) -> bool:
        """Return whether `count` open calls take every thread that the source has.

        More calls than threads must come from another kind of client. A single call proves nothing,
        because it may be the only caller.
        """
        statement, address = source
        data_nodes = self._data_nodes_at(address)
        if statement == CALL_INFERENCE:
            return count == _CALL_INFERENCE_THREADS * len(data_nodes)
        return count > 1 and count == sum([node.query_threads for node in data_nodes])

    def _warn_once(self, model: str, source: _Source) -> None:
        """Log how to lift the limit, once for each set of DataNodes and their settings."""
        statement, address = source
        data_nodes = self._data_nodes_at(address)
        if (statement, data_nodes) in self._warned:
            return
        self._warned.add((statement, data_nodes))
        if statement == CALL_INFERENCE:
            _log.warning(
                "CALL INFERENCE limits the batches of %s: a DataNode runs %d at a time, the rest "
                "wait inside IoTDB, and no setting raises that. To batch more, use FORECAST, the "
                "forecast UDTF or fleet_forecast",
                model,
                _CALL_INFERENCE_THREADS,
            )
            return
        for node in data_nodes:
            _log.warning(
                "IoTDB's query_thread_count limits the batches of %s: forecasts hold all %d query "
                "threads of DataNode %d, so further forecasts and ordinary queries wait inside "
                "IoTDB. Set query_thread_count=%d in its iotdb-system.properties, give it a heap "
                "of at least %d GiB (ON_HEAP_MEMORY in datanode-env.sh), and restart it",
                model,
                node.query_threads,
                node.id,
                node.advised_threads,
                node.advised_heap_gib,
            )


def _add(counts: dict[_Key, int], key: _Key, change: int) -> None:
    """Change a count, and delete it at zero so that keys that callers chose cannot pile up."""
    count = counts.get(key, 0) + change
    if count:
        counts[key] = count
    else:
        del counts[key]
