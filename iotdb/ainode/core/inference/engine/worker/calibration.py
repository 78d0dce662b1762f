"""A few timed steps, from which the node fits time and memory against work."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from functools import partial

from ...api import Request
from ...api.errors import describe
from ...batching import Batcher
from ...batching.selfcheck import Probe, probe_requests, run_together
from ..messages import Calibrate, Calibrated
from .memory import Meter

_log = logging.getLogger(__name__)

LIMIT_S = 3.0
_GROWTH = 4
_MOST_REQUESTS = 1024
_RUNS = 2


def calibrate(batcher: Batcher, command: Calibrate, meter: Meter) -> Calibrated:
    """Grows the batch until a step nears the deadline, the memory or the time allowed."""
    facts, stop_s = batcher.model.facts, time.perf_counter() + LIMIT_S
    probe: Probe = (1, max(facts.min_points, 192), 16, {})
    timings: list[tuple[int, float]] = []
    token_bytes, count = facts.token_bytes, 1
    try:
        while count <= _MOST_REQUESTS:
            requests = probe_requests(facts, [probe] * count, batcher.model.model_id)
            footprint = batcher.footprint(facts, requests[0])
            work = count * footprint.total_work
            runs: list[float] = []
            peak_bytes = meter.peak_bytes_of(partial(_time, batcher, requests, runs))
            # A batch's first run also pays for compiling its kernels.
            while len(runs) < _RUNS + (count == 1) and time.perf_counter() + runs[-1] < stop_s:
                _time(batcher, requests, runs)
            timings.append((work, min(runs)))
            if count > 1:
                token_bytes = max(facts.token_bytes, peak_bytes // work)
            if (
                footprint.key is None
                or time.perf_counter() + 1.2 * _GROWTH * min(runs) > stop_s
                or (count > 1 and 2 * min(runs) > command.longest_step_s)
                or _GROWTH * work * token_bytes > command.working_bytes
            ):
                break
            count *= _GROWTH
    except Exception as error:
        _log.info("%s: calibration ended early (%s)", batcher.model.model_id, describe(error))
    return Calibrated(tuple(timings), token_bytes)


def _time(batcher: Batcher, requests: Sequence[Request], runs: list[float]) -> None:
    began_s = time.perf_counter()
    run_together(batcher, requests)
    runs.append(time.perf_counter() - began_s)
