"""Decodes a request, starts the fleet function that it names, and encodes the result.

A client first sends a frame with no series. That validates the arguments, and is answered with the
function's layout. It then sends its series in any number of frames, each of which is a request of
its own. `accept` is the entry point for both kinds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from cachetools import LRUCache

from ..api import ModelFacts
from ..api.call import Call
from ..api.errors import printable
from ..api.events import Event
from ..wire import frame
from ..wire.frame import Frame
from ..wire.pacing import Pacing
from ..wire.structs import ForecastRequest
from . import limits, tallies
from .expiry import Expiry
from .functions import fleet_functions
from .model_versions import MODEL_VERSIONS, check_versions
from .request.function import FleetFunction, Layout, ResultAndFailures, Routine
from .request.invocation import BadArgument, Invocation, read_invocation
from .results import monitoring_events, series_findings
from .tallies import DOUBTFUL_NOTES, SLICE_PARAMETER

_PACING = Pacing()


class EncodedReply(NamedTuple):
    """An encoded reply, and how many of its series had each outcome."""

    block: bytes
    ok: int
    failed: int
    doubtful: int
    """How many series were answered although their data may have been misread."""
    events: Sequence[Event] = ()
    """Further events for the metrics, such as alarms."""


@dataclass(frozen=True)
class AcceptedRequest:
    """A valid request, with the routine that answers it and all that the node needs to run that."""

    empty_calls: Sequence[Call]
    """An empty call for each model that the function uses, which validates the model's options."""
    live_series: int
    """How many of its series the client has not given up on."""
    held_bytes: int
    """The memory to reserve until the reply is ready."""
    steps: Routine[EncodedReply]
    resumable: bool
    """Whether the client cannot split the request, and so would send it again after a timeout."""
    calls_per_series: int
    caller: str
    run: str
    """The name of the `ainode-batching run` that sent it, or an empty text."""
    tally: tallies.Tally | None = None


class _PreparedCall(NamedTuple):
    """A parsed head. It stays valid for as long as its models have the same facts."""

    invocation: Invocation
    function: FleetFunction
    facts_by_model: dict[str, ModelFacts]

    @property
    def run_slice(self) -> str:
        """The name of the run's slice that the call belongs to, or an empty text."""
        return self.invocation.text(SLICE_PARAMETER.name)


_prepared_calls = LRUCache[Hashable, _PreparedCall](maxsize=16)


def accept(
    request: ForecastRequest,
    get_facts: Callable[[str], ModelFacts],
    max_horizon: int,
    get_version: Callable[[str], str] = lambda model_id: "",
) -> AcceptedRequest:
    """Decode and validate a request, and return the routine that answers it.

    This is quick enough for the event loop. It raises InferenceError if the whole call is wrong.
    """
    rows = frame.decode(request.block)
    limits.check(rows.series, limits.MAX_SERIES, "series in one frame")
    limits.check(rows.offsets[-1], limits.MAX_ROWS, "rows in one frame")
    limits.check(rows.doubles.size, limits.MAX_INPUT_VALUES, "input values in one frame")
    call = _prepare(check_versions(rows.head, get_version), get_facts, max_horizon)
    invocation = call.invocation
    function = call.function
    versions = {model_id: get_version(model_id) for model_id in call.facts_by_model}
    layout = _client_layout(call)
    rows = _check_against_layout(rows, layout, invocation)
    if call.run_slice and not rows.series:
        _begin_tally(call, versions)

    # Any further text columns are the keys, which only the tally reads.
    function_texts = rows.texts[: len(function.layout.texts)]
    working_bytes, steps = function.begin(replace(rows, texts=function_texts))
    return AcceptedRequest(
        empty_calls=function.empty_calls,
        live_series=rows.series - len(invocation.abandoned),
        held_bytes=len(request.block) + working_bytes,
        steps=_run_and_encode(steps, call, rows, layout, versions),
        resumable=rows.series == 1,
        calls_per_series=layout.calls_per_series,
        caller=printable(invocation.caller),
        run=tallies.run_name(call.run_slice),
        tally=tallies.find(call.run_slice),
    )


def _prepare(head: Any, get_facts: Callable[[str], ModelFacts], max_horizon: int) -> _PreparedCall:
    """Parse a head and build its function. All frames of a call share a head, so this is cached."""
    key = repr(head), max_horizon
    cached = _prepared_calls.get(key)
    if cached and all(get_facts(model) is facts for model, facts in cached.facts_by_model.items()):
        return cached
    invocation = read_invocation(head)
    function_class = _find_function(invocation)
    function = function_class(invocation, get_facts, max_horizon)
    facts_by_model = {check.model_id: get_facts(check.model_id) for check in function.empty_calls}
    call = _PreparedCall(invocation, function, facts_by_model)
    _prepared_calls[key] = call
    return call


def _find_function(invocation: Invocation) -> type[FleetFunction]:
    """Return the class of the named function, once the argument names fit its signature."""
    advice = "Use one release of ainode-batching for the node and its callers."
    function_class = fleet_functions().get(invocation.function)
    if not function_class:
        raise BadArgument(f"This node has no function {printable(invocation.function)}. {advice}")
    known_names = {parameter.name for parameter in (*function_class.parameters, SLICE_PARAMETER)}
    for name in invocation.arguments:
        if name not in known_names:
            raise BadArgument(
                f"On this node the function has no argument {printable(name)}. {advice}"
            )
    for parameter in function_class.parameters:
        if parameter.required and parameter.name not in invocation.arguments:
            raise BadArgument(f"{parameter.name} is required. Add it to the call.")
    return function_class


def _client_layout(call: _PreparedCall) -> Layout:
    """Return the function's layout for the client, capped by the limits, and with a run's keys."""
    layout = call.function.layout
    max_rows = min(limits.MAX_ROWS, limits.MAX_INPUT_VALUES // max(len(layout.doubles), 1))
    return replace(
        layout,
        most_series=min(layout.most_series, limits.MAX_SERIES),
        most_rows=min(layout.most_rows, max_rows),
        # The keys usually stay with the client, but a tally must name its series.
        texts=[*layout.texts, *layout.keys] if call.run_slice else layout.texts,
    )


def _check_against_layout(rows: Frame, layout: Layout, invocation: Invocation) -> Frame:
    """Refuse rows that do not fit the layout. An empty frame is given the layout's columns."""
    # The time is the only integer column.
    widths = 1, len(layout.doubles), len(layout.texts)
    if not rows.series:
        rows = frame.empty_frame({}, *widths)
    abandoned_in_range = all(0 <= series < rows.series for series in invocation.abandoned)
    if rows.widths != widths or not abandoned_in_range:
        raise frame.damaged("its columns or series are not those of its call")
    return rows


def _begin_tally(call: _PreparedCall, versions: Mapping[str, str]) -> None:
    invocation = call.invocation
    layout = call.function.layout
    tallies.begin(
        call.run_slice,
        keys=[invocation.columns[key].name or "" for key in layout.keys],
        outputs=layout.outputs,
        query_timeout_ms=invocation.query_timeout_ms,
        model_versions=versions,
        covariate_layout=layout.covariate_data,
        covariate_columns=invocation.covariate_columns,
    )


def _run_and_encode(
    steps: Routine[ResultAndFailures],
    call: _PreparedCall,
    rows: Frame,
    layout: Layout,
    versions: Mapping[str, str],
) -> Routine[EncodedReply]:
    result, failures = yield from steps
    doubtful = result.head.get("doubtful", 0)
    if not rows.series:
        head = vars(layout) | {"pacing": asdict(_PACING), MODEL_VERSIONS: versions}
        result = replace(result, head=head)
    elif tally := tallies.find(call.run_slice):
        result, failures = _record_in_tally(tally, call, rows, result, failures)
    # Only a tally needs every note, so they are not sent to the client.
    result.head.pop(DOUBTFUL_NOTES, None)
    return EncodedReply(
        block=frame.encode(result),
        ok=rows.series - len(failures),
        failed=len(failures),
        doubtful=doubtful,
        events=monitoring_events(call.function, result),
    )


def _record_in_tally(
    tally: tallies.Tally,
    call: _PreparedCall,
    rows: Frame,
    result: Frame,
    failures: Mapping[int, str],
) -> ResultAndFailures:
    """Drop the rows that the run's table cannot hold, tally the result, and return what is left."""
    layout = call.function.layout
    time_scale = call.invocation.times
    _, first_output_type = layout.outputs[0]
    has_times = first_output_type == "timestamp"
    expiry = Expiry.from_slice_name(call.run_slice)
    if expiry and has_times and time_scale:
        ticks_per_ms = time_scale.ticks_per_second // 1000
        result, failures = expiry.apply(result, failures, ticks_per_ms)
    key_columns = rows.texts[len(layout.texts) :]
    findings = series_findings(call.function, result, time_scale)
    tally.add(rows, key_columns, result, failures, has_times, findings)
    return result, failures
