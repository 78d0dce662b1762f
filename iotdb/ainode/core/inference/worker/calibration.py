"""Times a few steps of growing size, from which the node learns what work costs."""

from __future__ import annotations

import logging
import math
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

# Each batch has this many times the requests of the one before it.
_GROWTH = 4
_MAX_REQUESTS = 1024
# Each batch is timed this often, and the quickest run counts.
_RUNS = 2
# A timed batch may take this share of the longest step allowed. Callers wait meanwhile, and real
# steps will show what larger batches cost.
_MAX_STEP_SHARE = 1 / 3
# The next batch is started only if this multiple of its predicted time fits before the deadline.
_TIME_MARGIN = 1.2


def calibrate(batcher: Batcher, command: Calibrate, meter: MemoryMeter) -> Calibrated:
    """Time ever larger batches, until the next would take too much time or memory."""
    facts = batcher.model.facts
    deadline_s = time.perf_counter() + CALIBRATION_S
    max_run_s = _MAX_STEP_SHARE * command.longest_step_s
    timings: list[tuple[int, float]] = []
    token_bytes = facts.token_bytes
    count = 1
    try:
        while count <= _MAX_REQUESTS:
            requests = typical_requests(facts, count, batcher.model.model_id)
            footprint = batcher.footprint(facts, requests[0])
            work = len(requests) * footprint.total_work
            run = partial(run_jobs, batcher, *as_fleet_jobs(batcher, requests))
            if count == 1:
                # The very first run also compiles kernels, so it may be slow. Add a run for it.
                seconds, _ = _measure(run, meter, _RUNS + 1, math.inf, deadline_s)
            else:
                seconds, peak_bytes = _measure(run, meter, _RUNS, max_run_s, deadline_s)
                token_bytes = max(facts.token_bytes, peak_bytes // work)
            timings.append((work, seconds))

            next_s = _GROWTH * seconds
            cannot_batch = footprint.key is None
            is_out_of_time = time.perf_counter() + _TIME_MARGIN * next_s > deadline_s
            next_is_too_slow = count > 1 and next_s > max_run_s
            next_is_too_large = _GROWTH * work * token_bytes > command.activation_bytes
            if cannot_batch or is_out_of_time or next_is_too_slow or next_is_too_large:
                break
            count *= _GROWTH
    except Exception as error:
        _log.info("%s: calibration ended early (%s)", batcher.model.model_id, describe(error))
    return Calibrated(tuple(timings), token_bytes)


def _measure(
    run: Callable[[], object],
    meter: MemoryMeter,
    max_runs: int,
    max_run_s: float,
    deadline_s: float,
) -> tuple[float, int]:
    """Return the seconds of the quickest run, and the peak memory of the first.

    A run is not repeated if it took `max_run_s`, or if another would pass the deadline.
    """
    durations_s: list[float] = []

    def timed_run() -> None:
        began_s = time.perf_counter()
        run()
        durations_s.append(time.perf_counter() - began_s)

    peak_bytes = meter.peak_bytes_of(timed_run)
    while len(durations_s) < max_runs:
        last_s = durations_s[-1]
        if time.perf_counter() + last_s >= deadline_s or last_s >= max_run_s:
            break
        timed_run()
    return min(durations_s), peak_bytes
