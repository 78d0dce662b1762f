"""The inputs on which an acceleration must match the plain path, and those on which it is timed."""

from __future__ import annotations

import math
import timeit
from collections.abc import Iterator

import numpy as np

from ..api import Batch, Request, Series
from ..nn.executor import DecodeGroup, Executor
from ..nn.facts import PackableFacts
from ..nn.packer import ExecutorPipeline
from .probes import extra_requests, hard_requests, long_requests, own_requests, typical_requests

_GPU_TOKENS, _CPU_TOKENS = 8192, 512
# Less than from any graph's size to the next one's, so that some pass lands in each.
_GROWTH = 1.25
_ROUNDS = 3


class Trials:
    def __init__(self, model_id: str, facts: PackableFacts, plain: Executor, on_gpu: bool) -> None:
        self._facts = facts
        self._plain = plain
        self._on_gpu = on_gpu
        self._varied = own_requests(facts, model_id) + extra_requests(facts, model_id)
        self._hard = []
        if on_gpu:
            self._varied += long_requests(facts, model_id)
            self._hard = hard_requests(facts, model_id)
        (one,) = typical_requests(facts, 1, model_id)
        count = -(-(_GPU_TOKENS if on_gpu else _CPU_TOKENS) // facts.passes(one)[0])
        self._bulks = [
            _as_group(typical_requests(facts, count // targets, model_id, targets))
            for targets in ((1, 2) if on_gpu and not facts.univariate else (1,))
        ]
        sizes = (1, -(-count // 4), count) if on_gpu else (count,)
        self._timed = [self._bulks[0].slice(0, size) for size in sizes]
        forecast = ExecutorPipeline(facts, plain).forecast
        self._expected = {request: forecast([request])[0] for request in self._varied + self._hard}
        self._bulk_expected = [_by_series(plain, bulk) for bulk in self._bulks]

    def shift(self, executor: Executor) -> float:
        """The largest. Together, alone and at each size, since each takes its own kernels."""
        return max(*self._shifts(executor, self._varied), *self._bulk_shifts(executor))

    def hard_shift(self, executor: Executor) -> float:
        """On the series that magnify an arithmetic's rounding."""
        return max(self._shifts(executor, self._hard))

    def time_ratio(self, executor: Executor, rival: Executor) -> float:
        """Over a lone call, a pass that has a graph, and one too large for any, as they serve."""
        times = [
            [[_seconds(executor, load), _seconds(rival, load)] for load in self._timed]
            for _ in range(_ROUNDS)
        ]
        seconds, rival_seconds = np.min(times, axis=0).T
        return float(np.exp(np.log(seconds / rival_seconds).mean()))

    def require_plain_path(self) -> None:
        """Raises if a fault has spread to it, as one in CUDA does."""
        self._plain.finish_pass([self._bulks[0].slice(0, 1)])

    def _shifts(self, executor: Executor, requests: list[Request]) -> Iterator[float]:
        forecast = ExecutorPipeline(self._facts, executor).forecast
        answers = forecast(requests) + [forecast([request])[0] for request in requests]
        for request, answer in zip(2 * requests, answers, strict=True):
            yield shift_of(request.series, answer, self._expected[request])

    def _bulk_shifts(self, executor: Executor) -> Iterator[float]:
        for bulk, expected in zip(self._bulks, self._bulk_expected, strict=True):
            count = len(bulk)
            inputs = bulk.inputs.values.reshape(len(expected), count, -1)
            steps = math.ceil(math.log(count, _GROWTH)) if self._on_gpu else 0
            for size in sorted({math.ceil(count / _GROWTH**n) for n in range(steps + 1)}):
                found = inputs, _by_series(executor, bulk.slice(0, size)), expected
                yield shift_of(*(np.concatenate(array[:, :size]) for array in found))


def shift_of(series: Series, answer: Series, expected: Series) -> float:
    """The largest difference, in standard deviations of the input."""
    if answer.shape != expected.shape or not np.isfinite(answer - expected).all():
        return float("inf")
    by_target = np.abs(answer - expected).reshape(len(series), -1).max(axis=1)
    return float((by_target / np.nanstd(series, axis=1)).max())


def _as_group(requests: list[Request]) -> DecodeGroup:
    return DecodeGroup(Batch.concat([Batch.from_request(request) for request in requests]))


def _by_series(executor: Executor, group: DecodeGroup) -> Series:
    """[targets, series, points]"""
    (result,) = executor.finish_pass([group])
    values = result.predicted.values
    return values.reshape(len(values), len(group), -1)


def _seconds(executor: Executor, group: DecodeGroup) -> float:
    return timeit.timeit(lambda: executor.finish_pass([group]), number=1)
