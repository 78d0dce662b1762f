"""Chooses a pool's accelerations when it loads.

The plain path is the executor in float32, with no fused kernels and no graphs. Each candidate is
built, compared with the plain path on probe series, and timed against the best so far. One that is
wrong, slower or unavailable is dropped, with a log line that begins "<model>: without".
"""

from __future__ import annotations

import gc
import logging
import sysconfig
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import replace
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

# A shift is the difference from the plain path's answer, in standard deviations of the input. We
# promise 1e-4 from the reference, so an exact acceleration gets half, and the plain path the rest.
_MAX_EXACT_SHIFT = 5e-5
# The hard probes get the whole promise, since float32 summed in another order shifts them by 6e-5.
# A GPU may well fail this with split float16. With a tensor core's rounding emulated, the
# default model's published weights shift by 1.9e-4 on the spike.
_MAX_HARD_SHIFT = 1e-4
_SPLIT = "split float16"
FAST_SHIFTS = {"float16": 0.02, "bfloat16": 0.1, "int8": 0.5}
"""The arithmetics of `fast` precision, and the largest shift that each may cause on a probe."""
# Accuracy is not given up for a gain that may be timing noise.
_MIN_FAST_SPEEDUP = 1.1
# An arithmetic gets no trial on the CPU if one product is this much slower than in float32. The
# margin is wide because that product has its weights in the cache. A whole pass reads them from
# memory, which favours the narrower types.
_HOPELESS_SLOWDOWN = 2.5


class Acceleration(NamedTuple):
    """A setup that passed its trials, and the executor that was built with it."""

    setup: Setup
    executor: Executor
    shift: float = 0.0
    """The largest difference from the plain path, in standard deviations of the input."""

    @property
    def kinds(self) -> tuple[str, ...]:
        """Return which of the `ACCELERATIONS` it uses, in their order."""
        is_used = {
            GRAPHS: self.setup.graphs,
            ARITHMETIC: self.setup.arithmetic != PLAIN.arithmetic,
            FUSED: self.setup.fused,
        }
        return tuple(kind for kind in ACCELERATIONS if is_used[kind])

    def __str__(self) -> str:
        shift = f" (shift {self.shift:.1e} standard deviations)" if self.setup != PLAIN else ""
        return f"{self.setup}{shift}"


def choose_acceleration(
    model_id: str,
    facts: PackableFacts,
    plain: Executor,
    build: Callable[[Setup], Executor],
    on_gpu: bool,
    fast: bool,
    without: Collection[str] = (),
) -> Acceleration:
    """Return the quickest setup whose answers match those of the `plain` executor.

    `build` makes an executor for a setup, and `without` has the `ACCELERATIONS` not to try. Each
    arithmetic is timed with the best kernels and graphs that work with it, as it would serve.
    This raises only if the process is broken, as it is by a CUDA fault or a failed capture.
    """
    arithmetics = [] if ARITHMETIC in without else _candidate_arithmetics(model_id, on_gpu, fast)
    fused_setups = _candidate_fused_setups(without) if on_gpu else []
    if not (arithmetics or fused_setups):
        return Acceleration(PLAIN, plain)
    try:
        search = _Search(model_id, Trials(model_id, facts, plain, on_gpu), plain, build)
    except torch.OutOfMemoryError:
        _log.warning("%s: without accelerations (no memory is left to try them)", model_id)
        return Acceleration(PLAIN, plain)

    # Kernels or graphs that fail even in float32 are not tried with any other arithmetic.
    while fused_setups and not search.offer(fused_setups[0]):
        del fused_setups[0]
    for arithmetic in arithmetics:
        for setup in (*fused_setups, PLAIN):
            if search.offer(replace(setup, arithmetic=arithmetic)):
                break

    best = search.best
    layer_class = ARITHMETICS.get(best.setup.arithmetic)
    if layer_class and layer_class.operand_type == torch.float16:
        return best._replace(executor=OverflowGuard(best.executor, plain))
    return best


def _candidate_arithmetics(model_id: str, on_gpu: bool, fast: bool) -> list[str]:
    arithmetics = [_SPLIT] if on_gpu else []
    if fast:
        for name in FAST_SHIFTS:
            if on_gpu or _is_worth_a_cpu_trial(model_id, name):
                arithmetics.append(name)
    return arithmetics


def _candidate_fused_setups(without: Collection[str]) -> list[Setup]:
    """Return the float32 setups to try on a GPU, the most promising first."""
    if FUSED in without:
        return []
    if GRAPHS in without:
        return [Setup(fused=True)]
    return [Setup(fused=True, graphs=True), Setup(fused=True)]


def _is_worth_a_cpu_trial(model_id: str, name: str) -> bool:
    """Time one product. A whole trial would take minutes on a CPU that lacks the instructions."""
    try:
        float32_s = seconds_per_row(cpu_kernels().float32_layer)
        slowdown = seconds_per_row(ARITHMETICS[name]) / float32_s
    except (AttributeError, RuntimeError) as error:
        _log.warning("%s: without %s (%s)", model_id, name, describe(error))
        return False
    if slowdown >= _HOPELESS_SLOWDOWN:
        _log.info("%s: without %s (a product takes %.2g times as long)", model_id, name, slowdown)
    return slowdown < _HOPELESS_SLOWDOWN


def _missing_header_hint() -> str:
    """Return advice if Python.h is missing. Triton's error shows only a compiler command."""
    has_header = Path(sysconfig.get_path("include"), "Python.h").exists()
    return "" if has_header else "; Triton needs Python.h, from a package such as python3-dev"


class _Search:
    """Holds the best acceleration so far, which a candidate must beat."""

    def __init__(
        self, model_id: str, trials: Trials, plain: Executor, build: Callable[[Setup], Executor]
    ) -> None:
        self._model_id = model_id
        self._trials = trials
        self._build = build
        self.best = Acceleration(PLAIN, plain)

    def offer(self, setup: Setup) -> bool:
        """Try a setup, and keep it if it is the quickest. Return whether it works at all."""
        try:
            fault = self._try(setup)
        except CaptureFailed:
            raise
        except Exception as error:
            fault = describe(error)
            if setup.fused:
                fault += _missing_header_hint()
        # Free the losing executor's weights before the next candidate's are read.
        gc.collect()
        if fault:
            _log.warning("%s: without %s (%s)", self._model_id, setup, fault)
            self._trials.require_plain_path()
        return not fault

    def _try(self, setup: Setup) -> str | None:
        """Return what is wrong with the setup's answers, or None if they are right."""
        executor = self._build(setup)
        shift = self._trials.shift(executor)
        if shift > FAST_SHIFTS.get(setup.arithmetic, _MAX_EXACT_SHIFT):
            return f"answers shift by {shift:.2g} standard deviations"
        if setup.arithmetic == _SPLIT:
            hard_shift = self._trials.hard_shift(executor)
            if hard_shift > _MAX_HARD_SHIFT:
                return (
                    "answers on growth, a level shift or a spike "
                    f"shift by {hard_shift:.2g} standard deviations"
                )

        time_ratio = self._trials.time_ratio(executor, self.best.executor)
        required_speedup = _MIN_FAST_SPEEDUP if setup.arithmetic in FAST_SHIFTS else 1
        if time_ratio * required_speedup > 1:
            message = "%s: without %s (a pass takes %.2f times as long)"
            _log.info(message, self._model_id, setup, time_ratio)
        else:
            self.best = Acceleration(setup, executor, shift)
        return None


class OverflowGuard(Executor):
    """Runs a float16 executor, and repeats the pass on the plain path for series that overflow.

    A value past float16's range leaves NaN in its own series' answer, and in no other. Both paths
    use the same caches. For the repeat, a pool that computes in float16 keeps the float32 weights.
    """

    def __init__(self, narrow: Executor, plain: Executor) -> None:
        self._narrow = narrow
        self._plain = plain

    def run_pass(self, groups: Sequence[DecodeGroup]) -> Generator[float, None, list[PassResult]]:
        results = yield from self._narrow.run_pass(groups)
        return list(map(self._redo_overflowed, groups, results))

    def finish_pass(self, groups: Sequence[DecodeGroup]) -> list[PassResult]:
        results = self._narrow.finish_pass(groups)
        return list(map(self._redo_overflowed, groups, results))

    def _redo_overflowed(self, group: DecodeGroup, result: PassResult) -> PassResult:
        finite = np.isfinite(result.predicted.values)
        if finite.all():
            return result
        healthy = np.logical_and.reduceat(finite.all(axis=0), result.predicted.offsets[:-1])
        run_starts = np.flatnonzero(np.diff(healthy, prepend=not healthy[0]))
        runs = group.split(np.diff(run_starts, append=len(healthy)).tolist())
        parts = result.split(runs)
        # Runs of healthy series and runs of overflowed ones alternate.
        overflowed = slice(int(healthy[0]), None, 2)
        parts[overflowed] = self._plain.finish_pass(runs[overflowed])
        return PassResult.concat(parts)
