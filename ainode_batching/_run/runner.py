"""Keeps several slices running until each device has its outcome, or there is no progress."""

from __future__ import annotations

import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from .._errors import CommandError
from .display import Display
from .failures import Cause, SqlFailure
from .job import FleetJob, SliceResult
from .progress import Progress
from .resume import RunPlan
from .retries import RetryPolicy, Verdict
from .slicer import Slicer
from .slices import EndedSlice, Shortfall, find_shortfalls, was_emptied
from .totals import Totals

NOT_STORED = (
    "The function gave it rows, but the target table holds none. They may be older than its TTL, "
    "or another device's rows may have the same tags and times."
)
_POLL_S = 0.5
# How often to check that we still hold the job. A takeover needs a much longer silence.
_HOLD_CHECK_S = 1.0


class Runner:
    """Takes one run from where its plan begins to its end."""

    def __init__(self, job: FleetJob, progress: Progress, plan: RunPlan, flushing: bool) -> None:
        self.now = plan.now
        self.failed_statements = 0
        self.totals = Totals()
        self.done = 0
        """How many devices have their outcome."""
        self._job = job
        self._progress = progress
        self._plan = plan
        self._flushing = flushing
        self._slices: list[EndedSlice] = []
        for ended in plan.slices:
            self._count(ended)
        self.done_before = self.done
        self._slicer = slicer_for(job, plan)
        self._retries = RetryPolicy(self._slicer)
        self._open: dict[Future[SliceResult], range] = {}
        self._unrecorded = deque[EndedSlice]()
        self._repeated_for_lost_rows = set[int]()
        self._has_ended = False
        self._advanced_s = time.monotonic()
        self._held_s = time.monotonic()
        self._trouble = "IoTDB has not answered."

    @property
    def slices(self) -> int:
        """How many slices have ended."""
        return len(self._slices)

    def run(self, parallel: int, patience_s: float, display: Display) -> None:
        """Run until the end is recorded. Raises CommandError if it cannot, and AlreadyRunning."""
        threads = ThreadPoolExecutor(parallel)
        try:
            while not self._has_ended:
                if time.monotonic() > self._advanced_s + patience_s:
                    raise CommandError(f"No slice has ended for {patience_s:g} s. {self._trouble}")
                if time.monotonic() >= self._retries.paused_until_s:
                    self._start_slices(threads, parallel)
                    self._record(display)
                self._collect(display)
                display.update(self.done, self.totals)
        finally:
            threads.shutdown(wait=False)

    def _start_slices(self, threads: ThreadPoolExecutor, parallel: int) -> None:
        while self._slicer and len(self._open) < parallel:
            devices = self._slicer.take()
            future = threads.submit(self._job.run, devices, self.now, self._flushing)
            self._open[future] = devices

    def _collect(self, display: Display) -> None:
        if not self._open:
            time.sleep(max(0.0, self._retries.paused_until_s - time.monotonic()))
            return
        for future in wait(self._open, _POLL_S, FIRST_COMPLETED).done:
            devices = self._open.pop(future)
            try:
                self._slice_ended(future.result())
            except SqlFailure as failure:
                self._slice_failed(devices, failure, display)

    def _slice_ended(self, result: SliceResult) -> None:
        self._slicer.ended(result.slice.devices, result.seconds, result.input_rows)
        self._retries.succeeded()
        self._advanced_s = time.monotonic()
        self._count(result.slice)
        self._unrecorded.append(result.slice)

    def _slice_failed(self, devices: range, failure: SqlFailure, display: Display) -> None:
        self.failed_statements += 1
        self._trouble = str(failure)
        verdict = self._retries.failed(devices, failure)
        # While slices are halved to find a faulty device, only the result is worth a line.
        if verdict is Verdict.GIVEN_UP or failure.cause is not Cause.VALUE:
            display.say(f"{self._job.devices.name(devices)}: {verdict}. {self._trouble}")
        if verdict is Verdict.GIVEN_UP:
            # This does not count as progress, so a run whose devices all fail stops and says why.
            ended = EndedSlice(devices)
            ended.fail(str(failure), [self._job.series_key(devices.start)])
            self._count(ended)
            # Any other cause may have passed by the next start, which should try again.
            if failure.cause is Cause.VALUE:
                self._unrecorded.append(ended)

    def _count(self, ended: EndedSlice) -> None:
        self._slices.append(ended)
        self.totals.merge(ended.totals.as_json())
        self.done += len(ended.devices)

    def _record(self, display: Display) -> None:
        try:
            while self._unrecorded:
                if time.monotonic() > self._held_s + _HOLD_CHECK_S:
                    self._check_held()
                detail = self._unrecorded[0].as_json(self._job.devices)
                self._progress.record("slice", self._plan.as_json() | detail)
                self._unrecorded.popleft()
            if self.done == len(self._job.devices) and self._all_is_stored(display):
                self._record_end()
        except SqlFailure as failure:
            self._trouble = f"The run's progress cannot be checked and recorded. {failure}"
            if failure.cause is Cause.FINAL:
                raise CommandError(self._trouble) from None
            display.say(self._trouble)
            self._retries.pause()

    def _all_is_stored(self, display: Display) -> bool:
        """Look for each device's rows. A slice that lacks some is repeated once, and then fails."""
        target = self._job.target
        if was_emptied(self._slices, target):
            raise CommandError(f"{target.name} was emptied, so the next start will begin anew.")
        shortfalls = find_shortfalls(self._slices, self._job.devices, target)
        to_repeat = set[range]()
        for shortfall in shortfalls:
            if self._repeated_for_lost_rows.issuperset(shortfall.missing_devices):
                self._fail_missing_devices(shortfall)
                continue
            devices = shortfall.slice.devices
            display.say(f"{self._job.devices.name(devices)}: repeated. {target.name} lacks rows.")
            self._repeated_for_lost_rows.update(devices)
            self._slicer.try_later(devices)
            to_repeat.add(devices)
        if shortfalls:
            self._recount([ended for ended in self._slices if ended.devices not in to_repeat])
        return not to_repeat

    def _fail_missing_devices(self, shortfall: Shortfall) -> None:
        ended = shortfall.slice
        keys = [self._job.series_key(device) for device in shortfall.missing_devices]
        ended.totals.remove_ok(keys)
        ended.fail(NOT_STORED, keys)
        ended.without_rows += [device - ended.devices.start for device in shortfall.missing_devices]

    def _recount(self, slices: list[EndedSlice]) -> None:
        self._slices = []
        self.totals = Totals()
        self.done = 0
        for ended in slices:
            self._count(ended)

    def _record_end(self) -> None:
        self._check_held()
        failures = [
            {"now": self.now, "key": key, "status": status}
            for ended in self._slices
            for status, keys in ended.failed.items()
            for key in keys
        ]
        self._progress.record_many("failure", failures)
        summary = {"where": self._job.where, "failed_statements": self.failed_statements}
        self._progress.record("end", self._plan.as_json() | summary | self.totals.as_json())
        self._has_ended = True

    def _check_held(self) -> None:
        self._progress.check_held()
        self._held_s = time.monotonic()


def slicer_for(job: FleetJob, plan: RunPlan) -> Slicer:
    """Return a queue of the devices that the plan has left to do."""
    done = [ended.devices for ended in plan.slices]
    return Slicer(len(job.devices), done, job.devices.fitting, job.timeout_s)
