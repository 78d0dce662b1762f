"""From a request's bytes to the function that it names, and from its result back to bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..api import ModelFacts
from ..api.call import Call
from ..api.errors import printable
from ..wire import frame
from ..wire.structs import ForecastRequest
from . import limits, version1
from .function import FleetFunction, Layout, Routine
from .functions import fleet_functions
from .invocation import BadArgument, Invocation, read_invocation


@dataclass(frozen=True)
class Accepted:
    checks: Sequence[Call]
    live_series: int
    """Those that the pipe has not given up on."""
    held_bytes: int
    steps: Routine[tuple[bytes, int, int]]
    """To the reply, and how many series it answers and how many failed."""


def accept(
    request: ForecastRequest, facts_of: Callable[[str], ModelFacts], max_horizon: int
) -> Accepted:
    """Quick. Raises InferenceError for what is wrong with the whole call."""
    if frame.version_of(request.block) == 1:
        rows, encode = version1.decode(request.block, request.model_id, request.horizon)
    else:
        rows, encode = frame.decode(request.block), frame.encode
    limits.check(rows.series, limits.MAX_SERIES, "series in one frame")
    limits.check(rows.offsets[-1], limits.MAX_ROWS, "rows in one frame")
    limits.check(rows.doubles.size, limits.MAX_INPUT_VALUES, "input values in one frame")
    invocation = read_invocation(rows.head)
    function = _find(invocation)(invocation, facts_of, max_horizon)
    widths = 1, len(function.layout.doubles), len(function.layout.texts)
    if not rows.series:
        rows = frame.no_series({}, *widths)
    if rows.widths != widths or not all(0 <= n < rows.series for n in invocation.abandoned):
        raise frame.damaged("its columns or series are not those of its call")
    working_bytes, steps = function.begin(rows)

    def to_reply() -> Routine[tuple[bytes, int, int]]:
        result, failed = yield from steps
        if not rows.series:
            result = replace(result, head=vars(_within_limits(function.layout)))
        return encode(result), rows.series - failed, failed

    live_series = rows.series - len(invocation.abandoned)
    return Accepted(function.checks, live_series, len(request.block) + working_bytes, to_reply())


def _find(invocation: Invocation) -> type[FleetFunction]:
    advice = "Use one release of ainode-batching for the node and its callers."
    if not (function := fleet_functions().get(invocation.function)):
        raise BadArgument(f"This node has no function {printable(invocation.function)}. {advice}")
    for name in invocation.arguments.keys() - {each.name for each in function.parameters}:
        raise BadArgument(f"On this node the function has no argument {printable(name)}. {advice}")
    for each in function.parameters:
        if each.required and each.name not in invocation.arguments:
            raise BadArgument(f"{each.name} is required.")
    return function


def _within_limits(layout: Layout) -> Layout:
    rows = min(limits.MAX_ROWS, limits.MAX_INPUT_VALUES // max(len(layout.doubles), 1))
    series = min(layout.most_series, limits.MAX_SERIES)
    return replace(layout, most_series=series, most_rows=min(layout.most_rows, rows))
