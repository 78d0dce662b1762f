"""Serves fleet frames: their function prepares, the engine forecasts."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ..api import InferenceError, ModelFacts
from ..api.call import Answer, Call, Result
from ..api.errors import Cancelled, TimedOut
from ..api.events import FleetAnswered, Listener, RequestsEnded
from ..engine.engine import Engine
from ..engine.options import read_options, without
from ..fleet.dispatch import accept
from ..store.spec import ModelSpec
from ..tuning import keys
from ..tuning.settings import Settings
from ..wire.structs import BlocksReply, ForecastRequest, Status
from .memory import CallMemory
from .server import Cancel, Respond, status_of

_THREADS = 2
# Frames take turns of this length on the threads, so that heavy ones cannot hold up the others.
_TURN_S = 0.02

_Next: TypeAlias = Call | tuple[bytes, int, int] | None
"""After a turn: what to ask a model, or the reply and its counts, or just another turn."""


class FleetCalls:
    """Array work runs on threads, since a frame of untidy series can take a second."""

    def __init__(
        self, settings: Settings, engine: Engine, notify: Listener, memory: CallMemory
    ) -> None:
        self.settings, self.engine, self.notify = settings, engine, notify
        self.threads = ThreadPoolExecutor(_THREADS)
        self._memory, self._tasks = memory, set[asyncio.Task[None]]()

    def serve(
        self, spec_of: Callable[[str], ModelSpec], request: ForecastRequest, respond: Respond
    ) -> Cancel:
        """Raises InferenceError for what is wrong with the whole call."""
        run = _FrameRun(self, request, functools.cache(spec_of))
        release = self._memory.reserve(run.held_bytes)
        task = asyncio.create_task(run.reply_to(respond))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: run.end(release))

        def cancel() -> None:
            task.cancel()

        return cancel


class _FrameRun:
    """One frame, turn after turn, under one timeout. The engine counts the calls it is given."""

    def __init__(
        self, node: FleetCalls, request: ForecastRequest, spec_of: Callable[[str], ModelSpec]
    ) -> None:
        self._node, self._spec_of, self._options = node, spec_of, request.options or {}
        self._loop = asyncio.get_running_loop()
        self._began_s, longest_s = self._loop.time(), node.settings.timeout_s

        def facts_of(model_id: str) -> ModelFacts:
            return node.engine.facts(spec_of(model_id))

        accepted = accept(request, facts_of, node.settings[keys.MAX_HORIZON])
        self._checks, self._steps = accepted.checks, accepted.steps
        self.held_bytes = accepted.held_bytes
        timeouts_s = [
            read_options(self._call(check), facts_of(check.model_id), longest_s).timeout_s
            for check in self._checks
        ]
        # A pipe must get its layout, and the row of a series that timed out, whatever the option.
        self._timeout_s = min(timeouts_s) if timeouts_s and accepted.live_series else longest_s
        self._turn: asyncio.Future[_Next] | None = None
        self._ended = False

    async def reply_to(self, respond: Respond) -> None:
        try:
            reply = BlocksReply(Status(), [await self._reply()])
        except Exception as error:
            reply = BlocksReply(status_of(error))
        respond(reply)

    def end(self, release: Callable[[], None]) -> None:
        """A thread cannot be interrupted, so the memory is free only when its turn has ended."""
        self._ended = True
        if self._turn and not self._turn.done():
            self._turn.add_done_callback(lambda _: self.end(release))
        else:
            self._steps.close()
            self._turn = None
            release()

    async def _reply(self) -> bytes:
        answer, asked = None, False
        while not isinstance(step := await self._advance(answer), tuple):
            answer = await self._submit(step) if step else None
            asked |= answer is not None
        for check in self._checks:
            if not asked:
                # With nothing to forecast, the engine still checks the call and counts it.
                await self._submit(check)
            self._node.notify(FleetAnswered(check.model_id, *step[1:]))
        return step[0]

    async def _advance(self, answer: Answer | None) -> _Next:
        self._turn = self._loop.run_in_executor(self._node.threads, self._take_turn, answer)
        try:
            async with asyncio.timeout_at(self._began_s + self._timeout_s):
                return await asyncio.shield(self._turn)
        except TimeoutError:
            self._count(TimedOut)
            raise TimedOut(
                f"after {self._timeout_s * 1000:.0f} ms, while its series were put on their grids."
            ) from None
        except asyncio.CancelledError:
            self._count(Cancelled)
            raise
        except InferenceError as error:
            self._count(type(error))
            raise

    def _take_turn(self, answer: Any) -> _Next:
        until_s = time.monotonic() + _TURN_S
        try:
            with np.errstate(all="ignore"):
                while not self._ended:
                    step, answer = self._steps.send(answer), None
                    if step or time.monotonic() > until_s:
                        return step
        except StopIteration as finished:
            return finished.value
        return None

    def _count(self, ending: type[InferenceError]) -> None:
        for check in self._checks:
            self._node.notify(RequestsEnded(check.model_id, ending.outcome))

    def _call(self, step: Call) -> Call:
        """The RPC's options are defaults for the function's own."""
        options = without(self._options, *step.options) | dict(step.options)
        return replace(step, options=options, began_s=self._began_s)

    async def _submit(self, step: Call) -> Answer:
        future: asyncio.Future[Result] = self._loop.create_future()

        def reply(result: Result) -> None:
            if not future.done():
                future.set_result(result)

        cancel = self._node.engine.submit(self._spec_of(step.model_id), self._call(step), reply)
        try:
            result = await future
        except asyncio.CancelledError:
            if cancel:
                cancel()
            raise
        if isinstance(result, InferenceError):
            raise result
        return result
