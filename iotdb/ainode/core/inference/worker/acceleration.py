"""Chooses a pool's accelerations. Each must agree with the plain path here, and be quicker."""

from __future__ import annotations

import gc
import logging
import sysconfig
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..api.errors import describe
from ..nn.arithmetic import ARITHMETICS
from ..nn.checkpoint import PLAIN, Setup, cpu_kernels
from ..nn.executor import CaptureFailed, DecodeGroup, Executor, PassResult
from ..nn.facts import PackableFacts
from ..nn.linear import seconds_per_row
from .messages import ACCELERATIONS, ARITHMETIC, FUSED, GRAPHS
from .trials import Trials

_log = logging.getLogger(__name__)

# In standard deviations of the input. The exact ones leave the plain path half of the promise.
_EXACT_SHIFT = 5e-5
# On the hard probes, float32 summed in another order already shifts by 6e-5. So: the promise.
_HARD_SHIFT = 1e-4
_SPLIT = "split float16"
FAST_SHIFTS = {"float16": 0.02, "bfloat16": 0.1, "int8": 0.5}
# Accuracy is not given up for a difference that may be noise.
_LEAST_FAST_GAIN = 1.1
# One product has its weights in the cache. A whole pass does not, which favours the smaller ones.
_HOPELESS = 2.5


class Acceleration(NamedTuple):
    setup: Setup
    executor: Executor
    shift: float = 0.0
    """The largest difference from the plain path, in standard deviations of the input."""

    @property
    def kinds(self) -> tuple[str, ...]:
        used = self.setup.graphs, self.setup.arithmetic != PLAIN.arithmetic, self.setup.fused
        return tuple(compress(ACCELERATIONS, used))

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
    without: Collection[str] = (),
) -> Acceleration:
    """Each arithmetic competes with all the kernels and graphs that work with it.

    Raises only if the process is spoilt, as it is by a CUDA fault or a failed capture.
    """
    narrow = []
    if ARITHMETIC not in without:
        if on_gpu:
            narrow.append(_SPLIT)
        if fast:
            narrow += [
                name for name in FAST_SHIFTS if on_gpu or _may_pay_on_the_cpu(model_id, name)
            ]
    ways = []
    if on_gpu and FUSED not in without:
        if GRAPHS not in without:
            ways.append(Setup(fused=True, graphs=True))
        ways.append(Setup(fused=True))
    if not (narrow or ways):
        return Acceleration(PLAIN, plain)
    try:
        search = _Search(model_id, Trials(model_id, facts, plain, on_gpu), plain, build)
    except torch.OutOfMemoryError:
        _log.warning("%s: without accelerations (no memory is left to try them)", model_id)
        return Acceleration(PLAIN, plain)
    # What fails in float32 is the kernels' own fault.
    while ways and not search.offer(ways[0]):
        del ways[0]
    for name in narrow:
        for way in (*ways, PLAIN):
            if search.offer(replace(way, arithmetic=name)):
                break
    best = search.best
    linear = ARITHMETICS.get(best.setup.arithmetic)
    if linear and linear.operand_type == torch.float16:
        return best._replace(executor=OverflowGuard(best.executor, plain))
    return best


def _may_pay_on_the_cpu(model_id: str, name: str) -> bool:
    """One product tells. Without the instructions, a whole trial would take minutes."""
    try:
        float32_s = seconds_per_row(cpu_kernels().float32_layer)
        slowness = seconds_per_row(ARITHMETICS[name]) / float32_s
    except (AttributeError, RuntimeError) as error:
        _log.warning("%s: without %s (%s)", model_id, name, describe(error))
        return False
    if slowness >= _HOPELESS:
        _log.info("%s: without %s (a product takes %.2g times as long)", model_id, name, slowness)
    return slowness < _HOPELESS


def _lack_of_headers() -> str:
    """Triton's error has only the compiler's command line."""
    found = Path(sysconfig.get_path("include"), "Python.h").exists()
    return "" if found else "; Triton needs Python.h, from a package such as python3-dev"


class _Search:
    """The best executor so far, which another must match and beat."""

    def __init__(
        self, model_id: str, trials: Trials, plain: Executor, build: Callable[[Setup], Executor]
    ) -> None:
        self._model_id = model_id
        self._trials = trials
        self._build = build
        self.best = Acceleration(PLAIN, plain)

    def offer(self, setup: Setup) -> bool:
        """Returns whether it works, be it quicker or not."""
        try:
            fault = self._try(setup)
        except CaptureFailed:
            raise
        except Exception as error:
            fault = describe(error) + (_lack_of_headers() if setup.fused else "")
        # The loser's weights, before the next one's are read.
        gc.collect()
        if fault:
            _log.warning("%s: without %s (%s)", self._model_id, setup, fault)
            self._trials.require_plain_path()
        return not fault

    def _try(self, setup: Setup) -> str | None:
        executor = self._build(setup)
        limit = FAST_SHIFTS.get(setup.arithmetic)
        if (shift := self._trials.shift(executor)) > (limit or _EXACT_SHIFT):
            return f"answers shift by {shift:.2g} standard deviations"
        if setup.arithmetic == _SPLIT and (hard := self._trials.hard_shift(executor)) > _HARD_SHIFT:
            return f"answers on growth, a level shift or a spike shift by {hard:.2g} deviations"
        ratio = self._trials.time_ratio(executor, self.best.executor)
        if ratio * (_LEAST_FAST_GAIN if limit else 1) > 1:
            message = "%s: without %s (a pass takes %.2f times as long)"
            _log.info(message, self._model_id, setup, ratio)
        else:
            self.best = Acceleration(setup, executor, shift)
        return None


class OverflowGuard(Executor):
    """A value past float16's range leaves NaN in its own series' answer, and in no other.

    Those series have their pass again on the plain path. Both paths keep the same caches.
    """

    def __init__(self, narrow: Executor, plain: Executor) -> None:
        self._narrow = narrow
        self._plain = plain

    def run_pass(self, groups: Sequence[DecodeGroup]) -> Generator[float, None, list[PassResult]]:
        return list(map(self._redo_overflowed, groups, (yield from self._narrow.run_pass(groups))))

    def finish_pass(self, groups: Sequence[DecodeGroup]) -> list[PassResult]:
        return list(map(self._redo_overflowed, groups, self._narrow.finish_pass(groups)))

    def _redo_overflowed(self, group: DecodeGroup, result: PassResult) -> PassResult:
        finite = np.isfinite(result.predicted.values)
        if finite.all():
            return result
        healthy = np.logical_and.reduceat(finite.all(axis=0), result.predicted.offsets[:-1])
        firsts = np.flatnonzero(np.diff(healthy, prepend=not healthy[0]))
        runs = group.split(np.diff(firsts, append=len(healthy)).tolist())
        parts = result.split(runs)
        # Healthy runs and spoiled ones alternate.
        spoiled = slice(int(healthy[0]), None, 2)
        parts[spoiled] = self._plain.finish_pass(runs[spoiled])
        return PassResult.concat(parts)
