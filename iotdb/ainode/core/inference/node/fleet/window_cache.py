"""Answers to windows that are asked for again and again, as by a check every five minutes."""

from __future__ import annotations

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

import numpy as np

from ...api import InferenceError, Series
from ...api.call import Answer, Call
from ...api.events import Listener, WindowsLookedUp
from ...api.ragged import spans
from ...fleet.function import Routine

MOST_BYTES = 256 * 1024**2
# The key, the answer's object and their place in the dictionary, as measured.
_ENTRY_BYTES = 320
# What a request has finished is kept, even if it then times out.
_WINDOWS_IN_A_CALL = 1024

_Result = TypeVar("_Result")


class WindowCache:
    """Drops what was used longest ago. Any thread may use it."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._answers: OrderedDict[bytes, bytes] = OrderedDict()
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

    def shrink_to(self, size_bytes: int) -> None:
        with self._lock:
            while self._answers and self.size_bytes > size_bytes:
                self.size_bytes -= len(self._answers.popitem(last=False)[1]) + _ENTRY_BYTES

    def _answer(self, call: Call, identity: Hashable, notify: Listener) -> Routine[Answer]:
        inputs, outputs = ([*accumulate(each, initial=0)] for each in (call.points, call.horizons))
        shared = hashlib.sha256(
            repr((identity, len(call.values), call.covariates, call.quantiles)).encode()
        )
        keys = []
        for n, sizes in enumerate(zip(call.points, call.horizons, strict=True)):
            digest = shared.copy()
            digest.update(
                repr(sizes).encode() + call.values[:, inputs[n] : inputs[n + 1]].tobytes()
            )
            if call.future is not None:
                digest.update(call.future[:, outputs[n] : outputs[n + 1]].tobytes())
            keys.append(digest.digest())
        height = (len(call.values) - call.covariates) * (1 + len(call.quantiles))
        values, failures = np.full((height, outputs[-1]), np.nan), dict[int, InferenceError]()
        missing = []
        for n, key in enumerate(keys):
            if (known := self._get(key)) is None:
                missing.append(n)
            else:
                values[:, outputs[n] : outputs[n + 1]] = np.frombuffer(known).reshape(height, -1)
        for first in range(0, len(missing), _WINDOWS_IN_A_CALL):
            some = missing[first : first + _WINDOWS_IN_A_CALL]
            points, horizons = (np.take(each, some) for each in (call.points, call.horizons))
            read, written = (
                spans(np.take(inputs, some), points),
                spans(np.take(outputs, some), horizons),
            )
            future = None if call.future is None else call.future[:, written]
            answer = yield replace(
                call,
                values=call.values[:, read],
                points=points.tolist(),
                horizons=horizons.tolist(),
                future=future,
            )
            if answer.values.shape != (height, len(written)):
                # No forecast at all, which the function reports.
                return answer
            values[:, written] = answer.values
            failures |= {some[place]: error for place, error in answer.failures.items()}
            for n in some:
                if n not in failures:
                    self._put(keys[n], values[:, outputs[n] : outputs[n + 1]])
        notify(
            WindowsLookedUp(call.model_id, len(keys) - len(missing), len(missing), self.size_bytes)
        )
        return Answer(values, failures)

    def _get(self, key: bytes) -> bytes | None:
        with self._lock:
            if key in self._answers:
                self._answers.move_to_end(key)
            return self._answers.get(key)

    def _put(self, key: bytes, values: Series) -> None:
        with self._lock:
            if key not in self._answers:
                self._answers[key] = values.tobytes()
                self.size_bytes += values.nbytes + _ENTRY_BYTES
        self.shrink_to(MOST_BYTES)
