"""Serves fleet frames: the fleet package prepares, the engine forecasts."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ..api import InferenceError, InvalidRequest, ModelFacts
from ..api.errors import Cancelled, TimedOut
from ..api.events import FleetAnswered, Listener, RequestsEnded
from ..engine.call import Answer, Call, Result
from ..engine.engine import Engine
from ..engine.options import read_options
from ..fleet.forecaster import Forecaster, ModelTraits
from ..store.spec import ModelSpec
from ..tuning import keys
from ..tuning.settings import Settings
from ..wire import frame
from ..wire.structs import BlocksReply, ForecastRequest, Status
from .memory import FleetMemory
from .server import Cancel, Respond, status_of

_THREADS = 2
# Frames take turns of this length on the threads, so that heavy ones cannot hold up the others.
_TURN_S = 0.02

_Work = Generator[Call | None, Answer | None, tuple[bytes, FleetAnswered]]
"""Yields a call and gets its answer, or yields None where it can pause. Returns the reply."""


class FleetCalls:
    """Array work runs on threads, since a frame of untidy series can take a second."""

    def __init__(
        self, settings: Settings, engine: Engine, notify: Listener, memory: FleetMemory
    ) -> None:
        self._settings, self._engine, self._notify = settings, engine, notify
        self._threads = ThreadPoolExecutor(_THREADS)
        self._memory, self._tasks = memory, set[asyncio.Task[None]]()

    def serve(self, spec: ModelSpec, request: ForecastRequest, respond: Respond) -> Cancel:
        """Raises InferenceError for what is wrong with the whole call."""
        fleet, facts = frame.decode_request(request.block), self._engine.facts(spec)
        given, model = fleet.arguments, self._model(spec.model_id, facts, request.horizon)
        job = Forecaster(fleet, request.horizon, model)
        rows = (given.targets if model.joint else 1) + given.covariates
        options = request.options or {}
        empty = Call(
            spec.model_id,
            np.empty((rows, 0)),
            [],
            [],
            options,
            given.covariates,
            quantiles=given.quantiles,
            began_s=asyncio.get_running_loop().time(),
        )
        timeout_s = read_options(empty, facts, self._settings.timeout_s).timeout_s
        release = self._memory.reserve(len(request.block) + job.working_bytes)
        run = _Run(self._engine, self._threads, self._notify, spec, _work(job, empty), timeout_s)
        task = asyncio.create_task(run.reply_to(respond))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: run.end(release))

        def cancel() -> None:
            task.cancel()

        return cancel

    def _model(self, model_id: str, facts: ModelFacts, horizon: int) -> ModelTraits:
        if facts.labels_rows:
            raise InvalidRequest(
                f"Model {model_id} is a detector, not a forecaster: it labels one series, "
                "through CALL INFERENCE or CLASSIFY. For a fleet's anomalies, run a backtest with "
                "quantiles, which shows the values that lie outside their band."
            )
        return ModelTraits(
            joint=facts.forecasts_jointly(horizon),
            # A model that we know nothing about is sent gaps if asked, but may not survive them.
            takes_gaps=facts.accepts_gaps and facts.fills_horizon,
            min_points=facts.min_points,
            max_horizon=self._settings[keys.MAX_HORIZON],
        )


def _work(job: Forecaster, empty: Call) -> _Work:
    asked = False
    for windows in job.windows():
        if windows is None:
            yield None
            continue
        points, horizons = windows.points.tolist(), windows.horizons.tolist()
        answer = yield replace(
            empty, values=windows.values, points=points, horizons=horizons, future=windows.future
        )
        assert answer
        job.settle(windows, answer.values, answer.failures)
        asked = True
    if not asked:
        yield empty
    forecasts = job.forecasts()
    failed = len(forecasts.failures)
    ok = len(forecasts.row_counts) - failed
    return frame.encode_reply(forecasts), FleetAnswered(empty.model_id, ok, failed)


class _Run:
    """One frame, turn after turn, under one timeout. The engine counts the calls it is given."""

    def __init__(
        self,
        engine: Engine,
        threads: ThreadPoolExecutor,
        notify: Listener,
        spec: ModelSpec,
        work: _Work,
        timeout_s: float,
    ) -> None:
        self._engine, self._threads, self._notify = engine, threads, notify
        self._spec, self._work = spec, work
        self._loop = asyncio.get_running_loop()
        self._timeout_s, self._deadline_s = timeout_s, self._loop.time() + timeout_s
        self._turn: asyncio.Future[Call | tuple[bytes, FleetAnswered] | None] | None = None
        self._ended = False

    async def reply_to(self, respond: Respond) -> None:
        try:
            step = await self._advance(None)
            while not isinstance(step, tuple):
                step = await self._advance(await self._submit(step) if step else None)
            self._notify(step[1])
            reply = BlocksReply(Status(), [step[0]])
        except Exception as error:
            reply = BlocksReply(status_of(error))
        respond(reply)

    def end(self, release: Callable[[], None]) -> None:
        """A thread cannot be interrupted, so the memory is free only when its turn has ended."""
        self._ended = True
        if self._turn and not self._turn.done():
            self._turn.add_done_callback(lambda _: self.end(release))
        else:
            self._work.close()
            release()

    async def _advance(self, answer: Answer | None) -> Call | tuple[bytes, FleetAnswered] | None:
        self._turn = self._loop.run_in_executor(self._threads, self._take_turn, answer)
        try:
            async with asyncio.timeout_at(self._deadline_s):
                return await asyncio.shield(self._turn)
        except TimeoutError:
            self._count(TimedOut)
            raise TimedOut(
                f"after {self._timeout_s * 1000:.0f} ms, while its series were put on their grids."
            ) from None
        except asyncio.CancelledError:
            self._count(Cancelled)
            raise

    def _take_turn(self, answer: Answer | None) -> Call | tuple[bytes, FleetAnswered] | None:
        until_s, call = time.monotonic() + _TURN_S, None
        try:
            with np.errstate(all="ignore"):
                while not (call or self._ended):
                    call, answer = self._work.send(answer), None
                    if time.monotonic() > until_s:
                        break
        except StopIteration as finished:
            return finished.value
        return call

    def _count(self, ending: type[InferenceError]) -> None:
        self._notify(RequestsEnded(self._spec.model_id, ending.outcome))

    async def _submit(self, call: Call) -> Answer:
        future: asyncio.Future[Result] = self._loop.create_future()

        def reply(result: Result) -> None:
            if not future.done():
                future.set_result(result)

        cancel = self._engine.submit(self._spec, call, reply)
        try:
            result = await future
        except asyncio.CancelledError:
            if cancel:
                cancel()
            raise
        if isinstance(result, InferenceError):
            raise result
        return result
