"""Keeps several slices running until each device has its outcome, or there is no progress."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from .._errors import CommandError
from .database import SqlFailure
from .display import Display
from .job import FleetJob, SliceResult
from .progress import Progress
from .slicer import Slicer
from .totals import Totals

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 8.0


class Runner:
    def __init__(
        self, job: FleetJob, progress: Progress, now: str, ended: Sequence[Any], flushing: bool
    ) -> None:
        """`ended` is what earlier starts of this run recorded."""
        self._job, self._progress, self.now, self._flushing = job, progress, now, flushing
        self.totals, self.slices, self.repeats = Totals(), len(ended), 0
        for each in ended:
            self.totals.merge(each)
        self._slicer = slicer_after(job, ended)
        self.done_before = self.done = len(job.devices) - len(self._slicer)
        self._open: dict[Future[SliceResult], range] = {}
        self._unrecorded = deque[dict[str, Any]]()
        self._has_ended = False
        self._pause_s, self._paused_until_s = 0.0, 0.0
        self._advanced_s, self._trouble = time.monotonic(), "IoTDB has not answered."

    def run(self, parallel: int, patience_s: float, display: Display) -> None:
        """Raises CommandError if it cannot end, and AlreadyRunning."""
        threads = ThreadPoolExecutor(parallel)
        try:
            while not self._has_ended:
                if time.monotonic() > self._advanced_s + patience_s:
                    raise CommandError(f"No slice has ended for {patience_s:g} s. {self._trouble}")
                if time.monotonic() >= self._paused_until_s:
                    self._start(threads, parallel)
                    self._record(display)
                self._collect(display)
                display.update(self.done, self.totals)
        finally:
            threads.shutdown(wait=False)

    def _start(self, threads: ThreadPoolExecutor, parallel: int) -> None:
        while self._slicer and len(self._open) < parallel:
            devices = self._slicer.take()
            future = threads.submit(self._job.run, devices, self.now, self._flushing)
            self._open[future] = devices

    def _collect(self, display: Display) -> None:
        if not self._open:
            time.sleep(max(0.0, self._paused_until_s - time.monotonic()))
            return
        for future in wait(self._open, _FIRST_PAUSE_S, FIRST_COMPLETED).done:
            devices = self._open.pop(future)
            try:
                self._ended(devices, future.result())
            except SqlFailure as failure:
                then = self._failed(devices, failure)
                display.say(f"{self._job.devices.name(devices)}: {then}. {failure}")

    def _ended(self, devices: range, result: SliceResult) -> None:
        self._slicer.ended(devices, result.seconds, result.rows)
        self.totals.merge(counts := result.totals.as_json())
        self.done, self.slices = self.done + len(devices), self.slices + 1
        self._advanced_s, self._pause_s, self._paused_until_s = time.monotonic(), 0.0, 0.0
        keys = self._job.devices.keys
        ends = {"first": keys[devices[0]], "last": keys[devices[-1]]}
        self._unrecorded.append(ends | counts)

    def _failed(self, devices: range, failure: SqlFailure) -> str:
        """Returns what happens to them."""
        if failure.final:
            raise CommandError(str(failure))
        self._trouble, self.repeats = str(failure), self.repeats + 1
        if failure.timed_out:
            again = self._slicer.halve(devices)
        elif failure.too_large:
            again = self._slicer.too_large(devices)
            # Other queries may hold the memory.
            self._pause()
        else:
            self._slicer.try_later(devices)
            self._pause()
            return "will be tried again"
        if again:
            return "halved" if len(devices) > 1 else "will be tried again"
        # Not recorded, and no progress: if all devices fare so, the run stops and can be resumed.
        self.totals.add(str(failure), [self._job.devices.keys[devices.start]])
        self.done += 1
        return "given up"

    def _record(self, display: Display) -> None:
        try:
            while self._unrecorded:
                self._write("slice", self._unrecorded[0])
                self._unrecorded.popleft()
            if self.done == len(self._job.devices):
                self._write("end", self.totals.as_json())
                self._has_ended = True
        except SqlFailure as failure:
            self._trouble = f"The progress table cannot be written. {failure}"
            display.say(self._trouble)
            self._pause()

    def _write(self, event: str, detail: dict[str, Any]) -> None:
        self._progress.check_held()
        self._progress.record(event, {"now": self.now, **detail})

    def _pause(self) -> None:
        self._pause_s = min(max(2 * self._pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        self._paused_until_s = time.monotonic() + self._pause_s


def slicer_after(job: FleetJob, ended: Sequence[Any]) -> Slicer:
    done = [job.devices.between(tuple(each["first"]), tuple(each["last"])) for each in ended]
    return Slicer(len(job.devices), done, job.devices.fitting, job.timeout_s)
