"""Serves the RPCs that hold one series: decodes each, submits it to the engine, and replies."""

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
from ..rpc.server import Cancel, Respond, error_status
from .missing_steps import max_grid_steps, with_missing_steps
from .rows import TimedRows, is_steady, sort_single_series
from .statement import Statement, read_statement

_Request: TypeAlias = ForecastRequest | InferenceRequest

# A grid of this size takes a few milliseconds at most. Larger ones are made on a thread.
_MAX_GRID_VALUES_ON_LOOP = 32_768
# While a grid is made, at most about this many arrays of each size are alive.
_ARRAYS_OF_ROWS = 12
_COPIES_OF_THE_GRID = 4
# A reply is held as the answer, as its big-endian copy, and as the TsBlock.
_COPIES_OF_A_REPLY = 3
_BYTES_PER_VALUE = 8
_OK_STATUS = Status()


class StatementCalls:
    """Answers FORECAST, CALL INFERENCE, CLASSIFY and the `forecast` UDTF."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        notify: Listener,
        memory: CallMemory,
        find_spec: Callable[[str], ModelSpec],
    ) -> None:
        self._engine = engine
        self._notify = notify
        self._memory = memory
        self._find_spec = find_spec
        self._max_horizon: int = settings[keys.MAX_HORIZON]
        self._grid_thread = ThreadPoolExecutor(1)

    def serve(self, request: _Request, respond: Respond) -> Cancel | None:
        """Start a call, and return a function that cancels it.

        Raises InferenceError for a call that is refused before the engine has seen it.
        """
        spec = self._find_spec(request.model_id)
        # `read_candidate_facts` gives two sets for a user's pipeline on a known architecture. The
        # last is the pipeline's own, which accepts options that the architecture's would refuse.
        facts = spec.candidate_facts[-1]
        statement = read_statement(request, facts)
        rows = TimedRows(*tsblock.decode_rows(request.block))
        if facts.labels_rows and isinstance(request, ForecastRequest):
            self._check_labels_fit(statement, len(rows.times))
        if is_steady(rows.times):
            return self._submit(spec, statement, rows.values, respond)
        # Clients of the RPC port that have no times send zeros.
        has_no_times = not rows.times.any()
        ignores_gaps = statement.close_gaps or _is_labelling(request, facts, rows)
        if has_no_times or ignores_gaps or not rows.values.size:
            _, values = tsblock.in_time_order(*rows)
            return self._submit(spec, statement, values, respond)
        return self._serve_uneven(spec, statement, rows, respond)

    def _check_labels_fit(self, statement: Statement, rows: int) -> None:
        """Refuse a detector in FORECAST, where labels of past rows would get future times.

        CLASSIFY uses the same RPC, and differs only in asking for as many rows as it sends.
        """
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
        """Put unevenly spaced rows on their grid, and submit them."""
        facts = self._engine.facts(spec)
        options = typed_options(statement.options, facts.option_readers() or {})
        prepare = partial(_values_for_a_forecast, rows, facts, options)
        submit = partial(self._submit_prepared, statement, len(rows.times), respond)
        columns, row_count = rows.values.shape
        grid_values = columns * max_grid_steps(row_count, columns)
        if grid_values <= _MAX_GRID_VALUES_ON_LOOP:
            return submit(prepare())
        peak_values = _ARRAYS_OF_ROWS * row_count + _COPIES_OF_THE_GRID * grid_values
        return self._prepare_on_thread(
            statement.model_id, prepare, submit, _BYTES_PER_VALUE * peak_values, respond
        )

    def _prepare_on_thread(
        self,
        model_id: str,
        prepare: Callable[[], Series],
        submit: Callable[[Series, float], Cancel | None],
        peak_bytes: int,
        respond: Respond,
    ) -> Cancel:
        """Run `prepare` off the event loop, and submit its values unless the caller has left."""
        release = self._memory.reserve(peak_bytes)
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
                refusal = error_for(model_id, error)
                self._notify(RequestsEnded(model_id, refusal.outcome))
                respond(BlocksReply(error_status(refusal)))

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
        steps = values.shape[1]
        if steps != rows_sent:
            respond = partial(_explain_steps, respond, rows_sent, steps)
        # The model may have been dropped or replaced while a thread made the grid.
        spec = self._find_spec(statement.model_id)
        return self._submit(spec, statement, values, respond, began_s)

    def _submit(
        self,
        spec: ModelSpec,
        statement: Statement,
        values: Series,
        respond: Respond,
        began_s: float | None = None,
    ) -> Cancel | None:
        """Give the series to the engine, after reserving memory if the reply will be large."""
        call = Call.single(statement.model_id, values, statement.horizon, statement.options)
        call.began_s = began_s
        # Only a family's facts can mark a model as a detector, and those always come first.
        if spec.candidate_facts[0].labels_rows:
            # A detector labels every row, but if the statement sets a length, IoTDB insists on it.
            reply = partial(_reply, respond, statement.stated_length)
            reply_rows = values.shape[1]
        else:
            reply = partial(_reply, respond, None)
            # The engine refuses a horizon that is too long.
            reply_rows = min(statement.horizon, self._max_horizon)
        # Each row holds a time and one value for each column.
        reply_bytes = reply_rows * (1 + len(values)) * _BYTES_PER_VALUE
        if reply_bytes <= SLICE_BYTES:
            return self._engine.submit(spec, call, reply)
        release = self._memory.reserve(_COPIES_OF_A_REPLY * reply_bytes)
        return _submit_and_release(partial(self._engine.submit, spec, call), reply, release)


def _is_labelling(request: _Request, facts: ModelFacts, rows: TimedRows) -> bool:
    """Return whether the model labels these rows instead of forecasting from them.

    A user's own model does not declare that, so it counts as a detector only in CLASSIFY.
    """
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
    """Return the values in time order, with missing steps in place. Raises InvalidRequest."""
    ordered = sort_single_series(rows)
    if is_steady(ordered.times):
        return ordered.values
    on_grid = with_missing_steps(ordered, facts, options)
    return ordered.values if on_grid is None else on_grid


def _submit_and_release(
    submit: Callable[[Reply], Cancel | None], reply: Reply, release: Callable[[], None]
) -> Cancel:
    """Submit a call, and release its memory when it is answered, cancelled or refused."""

    def on_reply(result: Result) -> None:
        release()
        reply(result)

    def on_cancel() -> None:
        release()
        if cancel:
            cancel()

    try:
        cancel = submit(on_reply)
    except Exception:
        release()
        raise
    return on_cancel


def _reply(respond: Respond, max_rows: int | None, result: Result) -> None:
    if isinstance(result, InferenceError):
        respond(BlocksReply(error_status(result)))
    elif result.failures:
        respond(BlocksReply(error_status(result.failures[0])))
    else:
        values = result.values if max_rows is None else result.values[:, :max_rows]
        respond(BlocksReply(_OK_STATUS, [tsblock.encode(values)]))


def _explain_steps(respond: Respond, rows: int, steps: int, reply: Struct) -> None:
    """Pass a reply on, adding to a refusal that its row counts are those of the grid."""
    if isinstance(reply, BlocksReply) and reply.status.code == InvalidRequest.code:
        reply.status.message = (
            f"{reply.status.message} The input has missing steps, so its {rows:,} rows were read "
            f"as {steps:,} steps. The option gaps=close reads the rows as they are."
        )
    respond(reply)
