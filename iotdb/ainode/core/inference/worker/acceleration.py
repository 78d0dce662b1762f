"""Chooses a pool's accelerations. Each must agree with the plain path here, and be quicker."""

from __future__ import annotations

import gc
import logging
import timeit
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..api import Series
from ..api.batch import Batch
from ..api.errors import describe
from ..api.ragged import starts_of
from ..batching.packer import ExecutorPipeline
from ..nn.arithmetic import ARITHMETICS
from ..nn.checkpoint import PLAIN, Setup
from ..nn.executor import Cohort, Executor, PassResult
from ..nn.facts import PackableFacts
from ..nn.linear import fastest_cpu_kernel, seconds_per_row
from .probes import extra_requests, probe_requests, typical_requests

_log = logging.getLogger(__name__)

# In standard deviations of the input. The exact ones leave the plain path half of the promise.
_EXACT_SHIFT = 5e-5
FAST_SHIFTS = {"float16": 0.02, "bfloat16": 0.1, "int8": 0.5}
# Accuracy is not given up for a difference that may be noise.
_LEAST_FAST_GAIN = 1.1
# One product has its weights in the cache. A whole pass does not, which favours the smaller ones.
_HOPELESS = 2.5
_GPU_TOKENS, _CPU_TOKENS = 8192, 512
_ROUNDS = 3


class Acceleration(NamedTuple):
    setup: Setup
    executor: Executor
    shift: float = 0.0
    """The largest difference from the plain path, in standard deviations of the input."""

    def __str__(self) -> str:
        shift = f" (shift {self.shift:.1e} standard deviations)" if self.setup != PLAIN else ""
        return f"{self.setup}{shift}"


def choose(
    model_id: str,
    facts: PackableFacts,
    plain: Executor,
    build: Callable[[Setup], Executor],
    on_gpu: bool,
    fast: bool,
) -> Acceleration:
    """Raises only if an acceleration has broken the plain path too, as a CUDA fault does."""
    if not (on_gpu or fast):
        return Acceleration(PLAIN, plain)
    search = _Search(model_id, facts, plain, build, _GPU_TOKENS if on_gpu else _CPU_TOKENS)
    if on_gpu:
        search.offer("fused kernels", Setup(fused=True))
        search.offer("split float16", replace(search.best.setup, arithmetic="split float16"))
    for name in FAST_SHIFTS if fast else ():
        if on_gpu or _may_pay_on_the_cpu(model_id, name):
            search.offer(name, replace(search.best.setup, arithmetic=name))
    if search.best.setup.fused:
        search.offer("graphs", replace(search.best.setup, graphs=True))
    best, linear = search.best, ARITHMETICS.get(search.best.setup.arithmetic)
    if linear and linear.operand_type == torch.float16:
        return best._replace(executor=OverflowGuard(best.executor, plain))
    return best


def _may_pay_on_the_cpu(model_id: str, name: str) -> bool:
    """One product tells. Without the instructions, a whole trial would take minutes."""
    try:
        slowness = seconds_per_row(ARITHMETICS[name]) / seconds_per_row(fastest_cpu_kernel())
    except (AttributeError, RuntimeError) as error:
        _log.warning("%s: without %s (%s)", model_id, name, describe(error))
        return False
    if slowness >= _HOPELESS:
        _log.info("%s: without %s (a product takes %.2g times as long)", model_id, name, slowness)
    return slowness < _HOPELESS


class _Search:
    """The best executor so far, and the inputs on which another must match and beat it."""

    def __init__(
        self,
        model_id: str,
        facts: PackableFacts,
        plain: Executor,
        build: Callable[[Setup], Executor],
        tokens: int,
    ) -> None:
        self._model_id, self._facts, self._plain, self._build = model_id, facts, plain, build
        self.best = Acceleration(PLAIN, plain)
        self._varied = probe_requests(facts, facts.probes(), model_id)
        self._varied += extra_requests(facts, model_id)
        (one,) = typical_requests(facts, 1, model_id)
        many = typical_requests(facts, -(-tokens // facts.passes(one)[0]), model_id)
        self._lone = Cohort(Batch.of(one))
        self._bulk = Cohort(Batch.join([Batch.of(request) for request in many]))
        self._inputs = [request.series for request in self._varied * 2]
        self._inputs.append(self._bulk.inputs.values.reshape(len(many), -1))
        self._expected = self._answers(plain)

    def offer(self, name: str, setup: Setup) -> None:
        try:
            fault = self._try(setup)
        except Exception as error:
            fault = logging.WARNING, describe(error)
        # The loser's weights, before the next one's are read.
        gc.collect()
        if fault:
            _log.log(fault[0], "%s: without %s (%s)", self._model_id, name, fault[1])
            self._plain.finish_pass([self._lone])

    def _try(self, setup: Setup) -> tuple[int, str] | None:
        executor = self._build(setup)
        shift = max(map(shift_of, self._inputs, self._answers(executor), self._expected))
        if shift > FAST_SHIFTS.get(setup.arithmetic, _EXACT_SHIFT):
            return logging.WARNING, f"answers shift by {shift:.2g} standard deviations"
        # Graphs are for small passes, and all else for large ones.
        load, rivals = self._lone if setup.graphs else self._bulk, (self.best.executor, executor)
        before, after = np.min(
            [[_seconds(e, load) for e in rivals] for _ in range(_ROUNDS)], axis=0
        )
        lossy = setup.arithmetic in FAST_SHIFTS and not setup.graphs
        if before < after * (_LEAST_FAST_GAIN if lossy else 1):
            return logging.INFO, f"a pass takes {after / before:.2f} times as long"
        self.best = Acceleration(setup, executor, shift)
        return None

    def _answers(self, executor: Executor) -> list[Series]:
        """Together, alone and in bulk, since each takes its own way through the graphs."""
        forecast = ExecutorPipeline(self._facts, executor).forecast
        alone = [forecast([request])[0] for request in self._varied]
        (bulk,) = executor.finish_pass([self._bulk])
        return [*forecast(self._varied), *alone, bulk.predicted.reshape(len(bulk.produced), -1)]


class OverflowGuard(Executor):
    """A value past float16's range leaves NaN in its own series' answer, and in no other.

    Those series have their pass again on the plain path. Both paths keep the same caches.
    """

    def __init__(self, narrow: Executor, plain: Executor) -> None:
        self._narrow, self._plain = narrow, plain

    def run_pass(self, cohorts: Sequence[Cohort]) -> Generator[float, None, list[PassResult]]:
        return list(
            map(self._redo_overflowed, cohorts, (yield from self._narrow.run_pass(cohorts)))
        )

    def finish_pass(self, cohorts: Sequence[Cohort]) -> list[PassResult]:
        return list(map(self._redo_overflowed, cohorts, self._narrow.finish_pass(cohorts)))

    def _redo_overflowed(self, cohort: Cohort, result: PassResult) -> PassResult:
        finite = np.isfinite(result.predicted)
        if finite.all():
            return result
        healthy = np.logical_and.reduceat(finite.all(axis=0), starts_of(np.array(result.produced)))
        firsts = np.flatnonzero(np.diff(healthy, prepend=not healthy[0]))
        runs = cohort.split(np.diff(firsts, append=len(healthy)).tolist())
        parts, spoiled = list(result.share_out(runs)), slice(int(healthy[0]), None, 2)
        parts[spoiled] = self._plain.finish_pass(runs[spoiled])
        return PassResult.join(parts)


def shift_of(series: Series, answer: Series, expected: Series) -> float:
    """The largest difference, in standard deviations of the input."""
    if answer.shape != expected.shape or not np.isfinite(answer).all():
        return float("inf")
    by_target = np.abs(answer - expected).reshape(len(series), -1).max(axis=1)
    return float((by_target / np.nanstd(series, axis=1)).max())


def _seconds(executor: Executor, cohort: Cohort) -> float:
    return timeit.timeit(lambda: executor.finish_pass([cohort]), number=1)
