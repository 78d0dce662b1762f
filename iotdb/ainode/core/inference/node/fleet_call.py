"""Serves fleet frames: the fleet package prepares, the engine forecasts."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ..api import InferenceError, InvalidRequest, ModelFacts
from ..api.errors import Cancelled, TimedOut
from ..api.events import FleetAnswered, Listener, RequestsEnded
from ..engine.call import Answer, Call, Result
from ..engine.engine import Engine
from ..engine.options import read_options, without
from ..fleet.job import FleetJob, Model, Part
from ..store.spec import ModelSpec
from ..tuning import keys
from ..tuning.settings import Settings
from ..wire import frame
from ..wire.structs import BlocksReply, ForecastRequest, Status
from .memory import FleetMemory
from .server import Cancel, Respond, status_of

# Two, so that a large untidy frame does not hold up another caller's.
_THREADS = 2
_TIMEOUT_SLACK_S = 0.1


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
        job = FleetJob(fleet, request.horizon, model)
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
        )
        timeout_s = read_options(empty, facts, self._settings.timeout_s).timeout_s
        release = self._memory.reserve(len(request.block) + job.working_bytes)
        run = _Run(self._engine, self._threads, self._notify, spec, job, empty, timeout_s)
        task = asyncio.create_task(run.reply_to(respond))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: release())

        def cancel() -> None:
            task.cancel()

        return cancel

    def _model(self, model_id: str, facts: ModelFacts, horizon: int) -> Model:
        if facts.labels_rows:
            raise InvalidRequest(
                f"Model {model_id} is a detector, not a forecaster: it labels one series, "
                "through CALL INFERENCE or CLASSIFY. For a fleet's anomalies, run a backtest with "
                "quantiles, which shows the values that lie outside their band."
            )
        return Model(
            joint=facts.forecasts_jointly(horizon),
            # A model that we know nothing about is sent gaps if asked, but may not survive them.
            takes_gaps=facts.accepts_gaps and facts.fills_horizon,
            min_points=facts.min_points,
            max_horizon=self._settings[keys.MAX_HORIZON],
        )


class _Run:
    """One frame, part after part, under one timeout. The engine counts the parts it is given."""

    def __init__(
        self,
        engine: Engine,
        threads: ThreadPoolExecutor,
        notify: Listener,
        spec: ModelSpec,
        job: FleetJob,
        empty: Call,
        timeout_s: float,
    ) -> None:
        self._engine, self._threads, self._notify = engine, threads, notify
        self._spec, self._job, self._empty = spec, job, empty
        self._loop = asyncio.get_running_loop()
        self._timeout_s, self._deadline_s = timeout_s, self._loop.time() + timeout_s

    async def reply_to(self, respond: Respond) -> None:
        try:
            reply = BlocksReply(Status(), [await self._forecasts()])
        except Exception as error:
            reply = BlocksReply(status_of(error))
        respond(reply)

    async def _forecasts(self) -> bytes:
        parts = self._job.parts()
        step = await self._advance(parts)
        if not isinstance(step, Part):
            # With nothing to forecast, the engine still checks the call and counts it.
            await self._submit(self._empty)
        while isinstance(step, Part):
            step = await self._advance(parts, (step, await self._submit(self._call(step))))
        reply, event = step
        self._notify(event)
        return reply

    async def _advance(
        self, parts: Iterator[Part], answered: tuple[Part, Answer] | None = None
    ) -> Part | tuple[bytes, FleetAnswered]:
        """The next part, or at last the reply and its counts."""

        def work() -> Part | tuple[bytes, FleetAnswered]:
            with np.errstate(all="ignore"):
                if answered:
                    part, answer = answered
                    self._job.settle(part, answer.values, answer.failures)
                return next(parts, None) or self._finish()

        try:
            async with asyncio.timeout_at(self._deadline_s):
                return await self._loop.run_in_executor(self._threads, work)
        except TimeoutError:
            self._count(TimedOut)
            raise TimedOut(
                f"after {self._timeout_s * 1000:.0f} ms, while its series were put on their grids."
            ) from None
        except asyncio.CancelledError:
            self._count(Cancelled)
            raise

    def _finish(self) -> tuple[bytes, FleetAnswered]:
        forecasts = self._job.forecasts()
        failed = len(forecasts.failures)
        ok = len(forecasts.row_counts) - failed
        return frame.encode_reply(forecasts), FleetAnswered(self._spec.model_id, ok, failed)

    def _count(self, ending: type[InferenceError]) -> None:
        self._notify(RequestsEnded(self._spec.model_id, ending.outcome))

    def _call(self, part: Part) -> Call:
        options, left_s = self._empty.options, self._deadline_s - self._loop.time()
        # Unchanged options are the usual case, and the engine has already read them.
        if left_s < self._timeout_s - _TIMEOUT_SLACK_S:
            left_ms = max(1, math.ceil(left_s * 1000))
            options = without(options, "timeout_ms") | {"timeout_ms": str(left_ms)}
        return replace(
            self._empty,
            values=part.values,
            points=part.points.tolist(),
            horizons=part.horizons.tolist(),
            options=options,
            future=part.future,
        )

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
