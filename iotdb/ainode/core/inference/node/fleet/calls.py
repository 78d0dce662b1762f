"""Serves fleet frames: the fleet function prepares the inputs, and the engine runs the model.

A fleet function is a generator. It yields a `Call` when it needs a model and is sent the answer,
and it yields None where it may be paused.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ...api import InferenceError, ModelFacts
from ...api.call import Answer, Call, Result
from ...api.errors import Cancelled, Downloading, Overloaded, ShuttingDown, TimedOut, Unfinished
from ...api.events import DEFERRED, Event, FleetAnswered, Listener, RequestsEnded
from ...api.options import without_options
from ...engine.engine import Engine
from ...engine.options import read_timeout_s
from ...fleet.dispatch import AcceptedRequest, EncodedReply, accept
from ...fleet.model_versions import ModelReplaced
from ...store.spec import ModelSpec
from ...tuning import keys
from ...tuning.settings import Settings
from ...wire.structs import BlocksReply, ForecastRequest, Status
from ..rpc.memory import CallMemory
from ..rpc.server import Cancel, Respond, error_status
from .work import UnfinishedWork

_log = logging.getLogger(__name__)

_THREADS = 2
# Frames take turns of this length on the threads, so that heavy ones cannot hold up the others.
_TURN_S = 0.02
# Work that can be resumed goes to the model in parts that should take this long, and no more than
# this share of the timeout.
_PART_S = 1.0
_PART_SHARE_OF_TIMEOUT = 1 / 8
# Unfinished work is kept for this many timeouts, as the client may first await its other frames.
_TIMEOUTS_TO_KEEP_WORK = 2

_TurnOutcome: TypeAlias = Call | EncodedReply | None
"""The outcome of a turn: a call for a model, the reply, or None if another turn is needed."""


class FleetCalls:
    """Answers the RPCs that hold a fleet frame.

    The functions run on threads, because a frame of irregular series can take a second.
    """

    def __init__(
        self, settings: Settings, engine: Engine, notify: Listener, memory: CallMemory
    ) -> None:
        self.settings = settings
        self.engine = engine
        self.notify = notify
        self.cache = memory.cache
        self.threads = ThreadPoolExecutor(_THREADS)
        self.unfinished = UnfinishedWork(memory)
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(
        self, find_spec: Callable[[str], ModelSpec], request: ForecastRequest, respond: Respond
    ) -> Cancel | None:
        """Start a frame's function, and return a function that cancels it.

        Raises InferenceError for a fault in the call as a whole.
        """
        try:
            run = _FrameRun(self, request, find_spec)
        except (Overloaded, ShuttingDown, Downloading) as error:
            with contextlib.suppress(InferenceError):
                self.notify(RequestsEnded(find_spec(request.model_id).model_id, DEFERRED))
            respond(BlocksReply(error_status(_as_retryable(error))))
            return None
        task = asyncio.create_task(run.reply_to(respond))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: run.end())

        def cancel() -> None:
            task.cancel()

        return cancel


class _FrameRun:
    """Runs one request's function, turn after turn, under one timeout.

    The engine reports the outcome of each call that it is given. This class reports only the
    failures that happen outside the engine.
    """

    def __init__(
        self, fleets: FleetCalls, request: ForecastRequest, find_spec: Callable[[str], ModelSpec]
    ) -> None:
        self._fleets = fleets
        self._find_spec = find_spec
        self._options = request.options or {}
        self._loop = asyncio.get_running_loop()
        self._began_s = self._loop.time()
        # The whole request uses each model as it was when first looked up.
        self._pinned_spec = functools.cache(find_spec)

        def find_facts(model_id: str) -> ModelFacts:
            return fleets.engine.facts(self._pinned_spec(model_id))

        def find_version(model_id: str) -> str:
            return self._pinned_spec(model_id).version

        accepted = accept(request, find_facts, fleets.settings[keys.MAX_HORIZON], find_version)
        # Each of these is a call with no series, which stands for one of the frame's models.
        self._empty_calls = accepted.empty_calls
        self._caller = accepted.caller
        self._run_name = accepted.run
        if accepted.tally and accepted.live_series:
            models = {call.model_id for call in self._empty_calls}
            accepted.tally.loading_models = sorted(models - _serving_models(fleets.engine))
        self._timeout_s = self._choose_timeout_s(accepted)
        self._turn: asyncio.Future[_TurnOutcome] | None = None
        self._ended = False
        self._keeps_work = False
        specs = [self._pinned_spec(call.model_id) for call in self._empty_calls]
        if len(specs) > 1:
            fleets.engine.require_room_for_all(specs)
        if any(call.repeats for call in self._empty_calls):
            identify = functools.partial(_cache_identity, specs, self._options)
            steps = fleets.cache.wrap(accepted.steps, identify, self._notify_from_thread)
            accepted = replace(accepted, steps=steps)
        self._work = fleets.unfinished.resume_or_begin((request.block, specs), accepted)
        self._initial_answer_count = self._work.answer_count

    async def reply_to(self, respond: Respond) -> None:
        """Run the function to its end, and respond with its result or its failure."""
        try:
            reply = BlocksReply(Status(), [await self._reply()])
        except Exception as error:
            reply = BlocksReply(error_status(self._handle_failure(error)))
        respond(reply)

    def end(self) -> None:
        """Close the work or keep it for resuming, once the current turn has ended.

        A thread cannot be interrupted, so until then the work's memory is still in use.
        """
        self._ended = True
        if self._turn and not self._turn.done():
            self._turn.add_done_callback(lambda _: self.end())
            return
        self._turn = None
        if self._keeps_work:
            keep_s = _TIMEOUTS_TO_KEEP_WORK * self._fleets.settings.timeout_s
            self._fleets.unfinished.keep(self._work, keep_s)
        else:
            self._work.close()

    def _choose_timeout_s(self, accepted: AcceptedRequest) -> float:
        longest_s = self._fleets.settings.timeout_s
        timeouts_s = [
            read_timeout_s(self._merged_options(call), longest_s) for call in self._empty_calls
        ]
        # A frame with nothing to compute asks for the layout, or for the row of a series that
        # timed out. The client needs that reply however short its timeout_ms is.
        if not (timeouts_s and accepted.live_series):
            return longest_s
        return min(timeouts_s)

    @property
    def _has_progressed(self) -> bool:
        """Whether this request has made progress that a later one could build on."""
        return self._work.resumable and self._work.answer_count > self._initial_answer_count

    def _handle_failure(self, error: Exception) -> Exception:
        """Return the error for the client, and decide whether the work is kept for resuming."""
        work = self._work
        models = " and ".join(call.model_id for call in self._empty_calls)
        part_timed_out = isinstance(error, TimedOut) and work.next_part() is not None
        can_retry = part_timed_out and (work.shrink() or self._has_progressed)
        if isinstance(error, Unfinished) or can_retry:
            self._keeps_work = True
            _log.info("A series needs more than one request of %s, and goes on", models)
            return Unfinished("The series is not finished. Send it again.")
        if isinstance(error, TimedOut):
            _log.warning("A fleet frame for %s from %s failed: %s", models, self._caller, error)
        self._keeps_work = (
            isinstance(error, Overloaded) and work.resumable and work.answer_count > 0
        )
        return _as_retryable(error)

    async def _reply(self) -> bytes:
        """Alternate between the function and the model, and return the reply's frame."""
        work = self._work
        while True:
            await self._submit_parts()
            outcome = await self._advance(work.take_answer())
            if isinstance(outcome, EncodedReply):
                break
            work.begin_call(outcome)
        for call in self._empty_calls:
            if not work.answer_count:
                # With nothing to forecast, the engine still validates the call and counts it.
                await self._submit(call)
            counts = outcome.ok, outcome.failed, outcome.doubtful
            self._fleets.notify(FleetAnswered(call.model_id, *counts, self._caller, self._run_name))
        for event in outcome.events:
            self._fleets.notify(event)
        return outcome.block

    async def _submit_parts(self) -> None:
        """Have the model answer the function's call. Raises Unfinished to continue it later."""
        target_s = min(_PART_S, self._timeout_s * _PART_SHARE_OF_TIMEOUT)
        while part := self._work.next_part():
            sent_s = self._loop.time()
            # Stopping at half of the timeout leaves time for a part that turns out to be slow.
            if self._has_progressed and sent_s > self._began_s + self._timeout_s / 2:
                raise Unfinished
            answer = await self._submit(part)
            elapsed_s = self._loop.time() - sent_s
            self._work.record_answer(part, answer, elapsed_s / target_s)

    async def _advance(self, answer: Answer | None) -> _TurnOutcome:
        """Give the function one turn on a thread, within the request's timeout."""
        self._turn = self._loop.run_in_executor(self._fleets.threads, self._take_turn, answer)
        try:
            async with asyncio.timeout_at(self._began_s + self._timeout_s):
                return await asyncio.shield(self._turn)
        except TimeoutError:
            self._report_outcome(TimedOut)
            raise TimedOut(
                f"after {self._timeout_s * 1000:.0f} ms, while its series were put on their grids."
            ) from None
        except asyncio.CancelledError:
            self._report_outcome(Cancelled)
            raise
        except InferenceError as error:
            self._report_outcome(type(error))
            raise

    def _take_turn(self, answer: Any) -> _TurnOutcome:
        """Run the function until it needs a model, finishes, or has used up its turn."""
        turn_ends_s = time.monotonic() + _TURN_S
        try:
            with np.errstate(all="ignore"):
                while not self._ended:
                    call = self._work.steps.send(answer)
                    answer = None
                    if call or time.monotonic() > turn_ends_s:
                        return call
        except StopIteration as finished:
            return finished.value
        return None

    def _notify_from_thread(self, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._fleets.notify, event)

    def _report_outcome(self, error_type: type[InferenceError]) -> None:
        for call in self._empty_calls:
            self._fleets.notify(RequestsEnded(call.model_id, error_type.outcome))

    def _merged_options(self, call: Call) -> dict[str, str]:
        """Return the call's options, with the RPC's options as defaults."""
        return without_options(self._options, *call.options) | dict(call.options)

    def _unchanged_spec(self, model_id: str) -> ModelSpec:
        """Return the model's spec. Raises InferenceError if it was dropped or replaced."""
        spec = self._find_spec(model_id)
        if spec.version != self._pinned_spec(model_id).version:
            raise ModelReplaced(model_id)
        return spec

    async def _submit(self, original_call: Call) -> Answer:
        """Submit a call to the engine, and return its answer or raise its error."""
        future: asyncio.Future[Result] = self._loop.create_future()

        def reply(result: Result) -> None:
            if not future.done():
                future.set_result(result)

        call = original_call.with_params(options=self._merged_options(original_call))
        call = replace(call, began_s=self._began_s, from_fleet=True)
        cancel = self._fleets.engine.submit(self._unchanged_spec(call.model_id), call, reply)
        try:
            result = await future
        except asyncio.CancelledError:
            if cancel:
                cancel()
            raise
        if isinstance(result, InferenceError):
            raise result
        return result


def _serving_models(engine: Engine) -> set[str]:
    """Return the models that have at least one pool that serves."""
    return {
        gauges.model for gauges in engine.gauges() if any(device.pools for device in gauges.devices)
    }


def _as_retryable(error: Exception) -> Exception:
    """Turn a shutdown or a download into an overload, which a fleet client waits out."""
    return Overloaded(str(error)) if isinstance(error, ShuttingDown | Downloading) else error


def _cache_identity(specs: list[ModelSpec], defaults: dict[str, str], call: Call) -> Hashable:
    """Return what a cached forecast depends on besides its window: the weights and the options."""
    # The folder is a private copy, which is a new one whenever the model's files have changed.
    folder = next(spec.folder for spec in specs if spec.model_id == call.model_id)
    return call.model_id, str(folder), _options_key(defaults), _options_key(call.options)


def _options_key(options: Mapping[str, str]) -> Hashable:
    """Return the options that can change an answer, in a fixed order."""
    return tuple(sorted(without_options(options, "priority", "timeout_ms").items()))
