"""A few timed steps, from which the node fits time and memory against work."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from functools import partial

from ..api.errors import describe
from ..batching import Batcher
from .memory import MemoryMeter
from .messages import CALIBRATION_S, Calibrate, Calibrated
from .probes import typical_requests
from .running import as_fleet_jobs, run_jobs

_log = logging.getLogger(__name__)

_GROWTH = 4
_MOST_REQUESTS = 1024
_RUNS = 2
# Of the deadline. Callers wait meanwhile, and live steps will tell about the larger sizes.
_LONGEST_SHARE = 1 / 3


def calibrate(batcher: Batcher, command: Calibrate, meter: MemoryMeter) -> Calibrated:
    """Grows the batch until the next would pass the time or the memory allowed."""
    facts = batcher.model.facts
    stop_s = time.perf_counter() + CALIBRATION_S
    timings: list[tuple[int, float]] = []
    token_bytes = facts.token_bytes
    longest_s = _LONGEST_SHARE * command.longest_step_s
    count = 1
    try:
        while count <= _MOST_REQUESTS:
            requests = typical_requests(facts, count, batcher.model.model_id)
            footprint = batcher.footprint(facts, requests[0])
            work = len(requests) * footprint.total_work
            run = partial(run_jobs, batcher, *as_fleet_jobs(batcher, requests))
            runs: list[float] = []
            peak_bytes = meter.peak_bytes_of(partial(_time, run, runs))
            # A batch's first run also pays for compiling its kernels.
            while (
                len(runs) < _RUNS + (count == 1)
                and time.perf_counter() + runs[-1] < stop_s
                and (count == 1 or runs[-1] < longest_s)
            ):
                _time(run, runs)
            timings.append((work, min(runs)))
            if count > 1:
                token_bytes = max(facts.token_bytes, peak_bytes // work)
            if (
                footprint.key is None
                or time.perf_counter() + 1.2 * _GROWTH * min(runs) > stop_s
                or (count > 1 and _GROWTH * min(runs) > longest_s)
                or _GROWTH * work * token_bytes > command.working_bytes
            ):
                break
            count *= _GROWTH
    except Exception as error:
        _log.info("%s: calibration ended early (%s)", batcher.model.model_id, describe(error))
    return Calibrated(tuple(timings), token_bytes)


def _time(run: Callable[[], object], runs: list[float]) -> None:
    began_s = time.perf_counter()
    run()
    runs.append(time.perf_counter() - began_s)
