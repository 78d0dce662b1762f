"""Turns a caller's input into a Request, or says plainly what is wrong with it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..api import InvalidRequest, ModelFacts, Priority, Request, Series
from ..api.errors import printable
from ..api.limits import MAX_OPTION_CHARS, MAX_OPTIONS
from ..api.options import Reader, one_of, whole
from ..api.request import DEFAULT_SEED

_log = logging.getLogger(__name__)

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_ENGINE_OPTIONS: dict[str, Reader] = {
    "priority": one_of([priority.name.lower() for priority in Priority]),
    "timeout_ms": whole(1, 2**63 - 1),
    "seed": whole(0, 2**63 - 1),
}


@dataclass(frozen=True)
class Call:
    """A forecast as the caller sent it."""

    model_id: str
    series: Series
    horizon: int
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Terms:
    priority: Priority
    timeout_s: float


def read_terms(call: Call, longest_timeout_s: float) -> Terms:
    if len(call.options) > MAX_OPTIONS:
        raise InvalidRequest(f"There are {len(call.options)} options; the limit is {MAX_OPTIONS}.")
    for name, text in call.options.items():
        if len(name) + len(text) > MAX_OPTION_CHARS:
            raise InvalidRequest(
                f"Option {printable(name)} passes the limit of {MAX_OPTION_CHARS} characters."
            )
    priority = Priority[_engine_option(call, "priority", "normal").upper()]
    timeout_s = _engine_option(call, "timeout_ms", float("inf")) / 1000
    return Terms(priority, min(timeout_s, longest_timeout_s))


def validate(call: Call, facts: ModelFacts, request_id: int, max_horizon: int) -> Request:
    if not 1 <= call.horizon <= max_horizon:
        # IoTDB's own tests match this text.
        raise InvalidRequest(
            f"Attribute output_length expect value between 1 and {max_horizon}, "
            f"got {call.horizon} instead."
        )
    options = _model_options(call, facts)
    _check_shape(call, facts)
    series = facts.context(call.series, options)
    if not np.abs(series).max() <= _FLOAT32_MAX:
        _check_values(call, series, facts)
    seed = _engine_option(call, "seed", DEFAULT_SEED)
    request = Request(request_id, call.model_id, series, call.horizon, options, seed)
    facts.check(request)
    return request


def _engine_option(call: Call, name: str, default: Any) -> Any:
    text = call.options.get(name)
    return default if text is None else _read(name, text, _ENGINE_OPTIONS[name])


def _model_options(call: Call, facts: ModelFacts) -> dict[str, Any]:
    if "output_length" in call.options:
        raise InvalidRequest(
            "The horizon cannot be set by the option output_length. Use FORECAST's output_length "
            "argument, or outputLength in CALL INFERENCE."
        )
    readers = facts.option_readers()
    if readers is None:
        return {k: v for k, v in call.options.items() if k not in ("priority", "timeout_ms")}
    typed = {}
    for name, text in call.options.items():
        if name in readers:
            typed[name] = _read(name, text, readers[name])
        elif name not in _ENGINE_OPTIONS:
            _warn_once(call.model_id, name, ", ".join([*readers, *_ENGINE_OPTIONS]))
    return {name: value for name, value in typed.items() if value is not None}


def _read(name: str, text: str, read: Reader) -> Any:
    try:
        # CALL INFERENCE leaves the quotes around a string.
        return read(text.strip().strip("'\""))
    except ValueError as expected:
        raise InvalidRequest(
            f"Option {name} must be {expected}, not '{printable(text)}'."
        ) from None


@functools.lru_cache(maxsize=256)
def _warn_once(model_id: str, name: str, known: str) -> None:
    _log.warning(
        "%s ignores the unknown option '%s'; it takes %s", model_id, printable(name), known
    )


def _check_shape(call: Call, facts: ModelFacts) -> None:
    targets, points = call.series.shape
    if targets == 0:
        raise InvalidRequest("Input is empty: it has no value column.")
    if points == 0:
        raise InvalidRequest("Input is empty: it has no rows.")
    if facts.univariate and targets > 1:
        raise InvalidRequest(
            f"Model {call.model_id} takes one column, but the input has {targets}."
        )
    if points < facts.min_points:
        raise InvalidRequest(
            f"Input length must be at least {facts.min_points} for model {call.model_id}, "
            f"but it is {points}."
        )


def _check_values(call: Call, series: Series, facts: ModelFacts) -> None:
    def first(where: Any) -> str:
        column, row = np.argwhere(where)[0]
        skipped = call.series.shape[1] - series.shape[1]
        return f"{series[column, row]:g} in row {skipped + row + 1} of column {column + 1}"

    if (too_large := np.abs(series) > _FLOAT32_MAX).any():
        raise InvalidRequest(f"Input holds {first(too_large)}; values must lie within ±3.4e38.")
    gaps = np.isnan(series)
    if (empty := gaps.all(axis=1)).any():
        raise InvalidRequest(f"Input column {empty.argmax() + 1} holds only NULL or NaN.")
    if not facts.accepts_gaps:
        raise InvalidRequest(
            f"Model {call.model_id} cannot forecast across a gap, and the input holds NULL or "
            f"{first(gaps)}. Fill the gap, or use chronos2."
        )
