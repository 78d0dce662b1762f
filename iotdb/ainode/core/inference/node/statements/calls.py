"""Serves the RPCs that hold one series: reads each, gives it to the engine, and replies."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

from ...api import InferenceError, InvalidRequest, ModelFacts, Series
from ...api.call import Call, Reply, Result
from ...api.errors import Cancelled
from ...api.events import Listener, RequestsEnded
from ...api.options import typed_options
from ...engine.engine import Engine
from ...engine.tickets.intake import error_for
from ...families.declared import DeclaredFacts
from ...store.spec import ModelSpec
from ...tuning import keys
from ...tuning.settings import Settings
from ...wire import tsblock
from ...wire.structs import BlocksReply, ForecastRequest, InferenceRequest, Status, Struct
from ..rpc.memory import SLICE_BYTES, CallMemory
from ..rpc.server import Cancel, Respond, status_of
from .missing_steps import most_steps, with_missing_steps
from .rows import TimedRows, is_steady, one_series
from .statement import Statement, read_statement

_Request: TypeAlias = ForecastRequest | InferenceRequest

# A grid of this size takes a few milliseconds at most. Larger ones are made on a thread.
_MOST_GRID_VALUES_ON_THE_LOOP = 32_768
_ARRAYS_OF_ROWS = 12
_COPIES_OF_THE_GRID = 4
_ANSWERED = Status()


class StatementCalls:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        notify: Listener,
        memory: CallMemory,
        spec_of: Callable[[str], ModelSpec],
    ) -> None:
        self._engine = engine
        self._notify = notify
        self._memory = memory
        self._spec_of = spec_of
        self._max_horizon: int = settings[keys.MAX_HORIZON]
        self._grid_thread = ThreadPoolExecutor(1)

    def serve(self, request: _Request, respond: Respond) -> Cancel | None:
        """Raises InferenceError for a call that is refused before the engine has seen it."""
        spec = self._spec_of(request.model_id)
        # The last reading is the one that knows whether the model has a pipeline of its own.
        facts = spec.readings[-1]
        statement = read_statement(request, facts)
        rows = TimedRows(*tsblock.decode_rows(request.block))
        if facts.labels_rows and isinstance(request, ForecastRequest):
            self._check_labels_fit(statement, len(rows.times))
        if is_steady(rows.times):
            return self._submit(spec, statement, rows.values, respond)
        # Clients of the RPC port that have no times send zeros.
        timeless = not rows.times.any()
        if (
            timeless
            or statement.close_gaps
            or not rows.values.size
            or _labels(request, facts, rows)
        ):
            return self._submit(spec, statement, tsblock.in_time_order(*rows)[1], respond)
        return self._serve_uneven(spec, statement, rows, respond)

    def _check_labels_fit(self, statement: Statement, rows: int) -> None:
        """CLASSIFY uses the same RPC as FORECAST, and only its length tells it apart."""
        # The engine refuses an empty input and a length out of range, in words that IoTDB tests.
        if rows and statement.horizon != rows and 1 <= statement.horizon <= self._max_horizon:
            raise InvalidRequest(
                f"Model {statement.model_id} is a detector, not a forecaster: it labels each of "
                f"the {rows:,} rows that it is given, but output_length is {statement.horizon:,}. "
                "Use CLASSIFY or CALL INFERENCE."
            )

    def _serve_uneven(
        self, spec: ModelSpec, statement: Statement, rows: TimedRows, respond: Respond
    ) -> Cancel | None:
        facts = self._engine.facts(spec)
        options = typed_options(statement.options, facts.option_readers() or {})
        prepare = partial(_values_for_a_forecast, rows, facts, options)
        submit = partial(self._submit_prepared, statement, len(rows.times), respond)
        columns, count = rows.values.shape
        grid_values = columns * most_steps(count, columns)
        if grid_values <= _MOST_GRID_VALUES_ON_THE_LOOP:
            return submit(prepare())

        release = self._memory.reserve(
            8 * (_ARRAYS_OF_ROWS * count + _COPIES_OF_THE_GRID * grid_values)
        )
        loop = asyncio.get_running_loop()
        began_s = loop.time()
        cancel_in_engine: Cancel | None = None
        abandoned = False

        def on_prepared(prepared: asyncio.Future[Series]) -> None:
            nonlocal cancel_in_engine
            release()
            try:
                values = prepared.result()
                if abandoned:
                    raise Cancelled("The caller has left.")
                cancel_in_engine = submit(values, began_s)
            except Exception as error:
                refusal = error_for(statement.model_id, error)
                self._notify(RequestsEnded(statement.model_id, refusal.outcome))
                respond(BlocksReply(status_of(refusal)))

        def cancel() -> None:
            nonlocal abandoned
            abandoned = True
            if cancel_in_engine:
                cancel_in_engine()

        loop.run_in_executor(self._grid_thread, prepare).add_done_callback(on_prepared)
        return cancel

    def _submit_prepared(
        self,
        statement: Statement,
        rows_sent: int,
        respond: Respond,
        values: Series,
        began_s: float | None = None,
    ) -> Cancel | None:
        if (steps := values.shape[1]) != rows_sent:
            respond = partial(_explain_steps, respond, rows_sent, steps)
        # The model may have been dropped or replaced while a thread made the grid.
        return self._submit(self._spec_of(statement.model_id), statement, values, respond, began_s)

    def _submit(
        self,
        spec: ModelSpec,
        statement: Statement,
        values: Series,
        respond: Respond,
        began_s: float | None = None,
    ) -> Cancel | None:
        call = Call.single(statement.model_id, values, statement.horizon, statement.options)
        call.began_s = began_s
        if spec.readings[0].labels_rows:
            # A detector labels every row, but IoTDB insists on a length that the statement has set.
            reply = partial(_reply, respond, statement.stated_length)
            reply_rows = values.shape[1]
        else:
            reply = partial(_reply, respond, None)
            # The engine refuses a horizon that is too long.
            reply_rows = min(statement.horizon, self._max_horizon)
        reply_bytes = reply_rows * (8 + 8 * len(values))
        if reply_bytes <= SLICE_BYTES:
            return self._engine.submit(spec, call, reply)
        # The answer, the same in big-endian, and the TsBlock.
        release = self._memory.reserve(3 * reply_bytes)
        return _submit_and_release(partial(self._engine.submit, spec, call), reply, release)


def _labels(request: _Request, facts: ModelFacts, rows: TimedRows) -> bool:
    """Whether the model labels these rows. Of a user's own model, only CLASSIFY can tell us."""
    # CLASSIFY is the one statement that leaves the RPC's options unset.
    classifies = (
        isinstance(request, ForecastRequest)
        and request.options is None
        and request.horizon == len(rows.times)
    )
    return facts.labels_rows or (classifies and isinstance(facts, DeclaredFacts))


def _values_for_a_forecast(
    rows: TimedRows, facts: ModelFacts, options: Mapping[str, Any]
) -> Series:
    """Raises InvalidRequest."""
    ordered = one_series(rows)
    on_grid = None if is_steady(ordered.times) else with_missing_steps(ordered, facts, options)
    return ordered.values if on_grid is None else on_grid


def _submit_and_release(
    submit: Callable[[Reply], Cancel | None], reply: Reply, release: Callable[[], None]
) -> Cancel:
    """Releases when the call ends, in whichever way."""

    def replied(result: Result) -> None:
        release()
        reply(result)

    def cancelled() -> None:
        release()
        if cancel:
            cancel()

    try:
        cancel = submit(replied)
    except Exception:
        release()
        raise
    return cancelled


def _reply(respond: Respond, most_rows: int | None, result: Result) -> None:
    if isinstance(result, InferenceError):
        respond(BlocksReply(status_of(result)))
    elif result.failures:
        respond(BlocksReply(status_of(result.failures[0])))
    else:
        values = result.values if most_rows is None else result.values[:, :most_rows]
        respond(BlocksReply(_ANSWERED, [tsblock.encode(values)]))


def _explain_steps(respond: Respond, rows: int, steps: int, reply: Struct) -> None:
    """A refusal speaks of the input's length and its rows' numbers, which the grid has changed."""
    if isinstance(reply, BlocksReply) and reply.status.code == InvalidRequest.code:
        reply.status.message = (
            f"{reply.status.message} The input has missing steps, so its {rows:,} rows were read "
            f"as {steps:,} steps. The option gaps=close reads the rows as they are."
        )
    respond(reply)
