"""Answers to windows that are asked for again and again, as by a check every five minutes."""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from cachetools import LRUCache

from ...api import Batch, InferenceError, Ragged, Series
from ...api.call import Answer, Call
from ...api.events import Listener, WindowsLookedUp
from ...fleet.request.function import Routine

MOST_BYTES = 256 * 1024**2
# The key, the answer's object and their place in the cache's dictionaries, as measured at most.
_ENTRY_BYTES = 470
# What a request has finished is kept, even if it then times out.
_WINDOWS_IN_A_CALL = 1024

_Result = TypeVar("_Result")


class WindowCache:
    """Drops what was used longest ago. Any thread may use it."""

    def __init__(self) -> None:
        self._answers: LRUCache[bytes, bytes] = LRUCache(MOST_BYTES, _entry_bytes)
        self._lock = threading.Lock()

    def around(
        self, steps: Routine[_Result], identity_of: Callable[[Call], Hashable], notify: Listener
    ) -> Routine[_Result]:
        """Passes on only what it does not know. `identity_of` names the weights and options."""
        answer = None
        try:
            while True:
                call = steps.send(answer)  # type: ignore[arg-type]
                if call and call.repeats:
                    answer = yield from self._answer(call, identity_of(call), notify)
                else:
                    answer = yield call
        except StopIteration as finished:
            return finished.value
        finally:
            steps.close()

    @property
    def size_bytes(self) -> int:
        return int(self._answers.currsize)

    def shrink_to(self, size_bytes: int) -> None:
        with self._lock:
            while self._answers and self.size_bytes > size_bytes:
                self._answers.popitem()

    def _answer(self, call: Call, identity: Hashable, notify: Listener) -> Routine[Answer]:
        batch = call.batch
        keys = _window_keys(batch, identity)
        rows = batch.params.outputs
        forecasts = Ragged.full(rows, batch.horizons, np.nan)
        failures: dict[int, InferenceError] = {}
        missing = []
        for index, key in enumerate(keys):
            if (known := self._get(key)) is None:
                missing.append(index)
            else:
                forecasts[index][:] = np.frombuffer(known).reshape(rows, -1)
        for start in range(0, len(missing), _WINDOWS_IN_A_CALL):
            indices = missing[start : start + _WINDOWS_IN_A_CALL]
            part = batch.take(indices)
            answer = yield replace(call, batch=part)
            if answer.values.shape != part.answer_shape:
                # No forecast at all, which the function reports.
                return answer
            for place, index in enumerate(indices):
                forecasts[index][:] = answer.forecasts[place]
                if place in answer.failures:
                    failures[index] = answer.failures[place]
                else:
                    self._put(keys[index], forecasts[index])
        notify(
            WindowsLookedUp(call.model_id, len(keys) - len(missing), len(missing), self.size_bytes)
        )
        return Answer(forecasts, failures)

    def _get(self, key: bytes) -> bytes | None:
        with self._lock:
            return self._answers.get(key)

    def _put(self, key: bytes, forecast: Series) -> None:
        # The cache refuses an entry that is larger than all of it.
        with self._lock, contextlib.suppress(ValueError):
            self._answers[key] = forecast.tobytes()


def _window_keys(batch: Batch, identity: Hashable) -> list[bytes]:
    params = batch.params
    shared = repr((identity, params.columns, params.covariates, params.quantiles))
    shared_digest = hashlib.sha256(shared.encode())
    keys = []
    for history, future in zip(batch.history, batch.future, strict=True):
        digest = shared_digest.copy()
        digest.update(repr((history.shape, future.shape)).encode())
        digest.update(history.tobytes())
        digest.update(future.tobytes())
        keys.append(digest.digest())
    return keys


def _entry_bytes(forecast: bytes) -> int:
    return len(forecast) + _ENTRY_BYTES
