"""Reads what a call asks of all its series, or says plainly what is wrong with it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..api import InvalidRequest, ModelFacts, Priority
from ..api.batch import Params
from ..api.call import Call
from ..api.errors import printable
from ..api.limits import MAX_OPTION_CHARS, MAX_OPTIONS
from ..api.options import ENGINE_OPTIONS, Reader
from ..api.request import DEFAULT_SEED
from ..families.registry import packed_models_that

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    params: Params
    priority: Priority
    timeout_s: float


def read_options(call: Call, facts: ModelFacts, longest_timeout_s: float) -> Options:
    """Raises InvalidRequest."""
    check_limits(call.options)
    if find_option(call.options, "output_length") is not None:
        raise InvalidRequest(
            "The horizon cannot be set by the option output_length. Use FORECAST's output_length "
            "argument, or outputLength in CALL INFERENCE."
        )
    engine_options = typed_options(call.options, ENGINE_OPTIONS)
    options = _model_options(call, facts)
    targets = len(call.values) - call.covariates
    _check_columns(call, targets, facts)
    seed = engine_options.get("seed", DEFAULT_SEED)
    return Options(
        Params(call.model_id, targets, call.covariates, options, seed, call.quantiles),
        Priority[engine_options.get("priority", "normal").upper()],
        timeout_of(call.options, longest_timeout_s),
    )


def timeout_of(options: Mapping[str, str], longest_s: float) -> float:
    """Raises InvalidRequest."""
    engine_options = typed_options(options, {"timeout_ms": ENGINE_OPTIONS["timeout_ms"]})
    return min(engine_options.get("timeout_ms", float("inf")) / 1000, longest_s)


def find_option(options: Mapping[str, str], name: str) -> str | None:
    """Its text, whatever the case of its name. Raises InvalidRequest if it has two."""
    # CALL INFERENCE leaves the quotes around a string.
    texts = {text.strip().strip("'\"") for key, text in options.items() if _is(key, name)}
    if len(texts) > 1:
        raise InvalidRequest(f"Option {name} is given twice, with different values.")
    return texts.pop() if texts else None


def without(options: Mapping[str, str], *names: str) -> dict[str, str]:
    unwanted = {name.lower() for name in names}
    return {key: text for key, text in options.items() if plain_name(key) not in unwanted}


def advice(ability: str) -> str:
    """The end of a refusal, which names the models that could do it."""
    return f", or use {' or '.join(packed_models_that(ability))}"


def _is(key: str, name: str) -> bool:
    return plain_name(key) == name.lower()


def plain_name(key: str) -> str:
    # CALL INFERENCE leaves the quotes around a name too.
    return key.strip().strip("`'\"").lower()


def check_limits(options: Mapping[str, str]) -> None:
    """Raises InvalidRequest."""
    if len(options) > MAX_OPTIONS:
        raise InvalidRequest(f"There are {len(options)} options; the limit is {MAX_OPTIONS}.")
    for name, text in options.items():
        if len(name) + len(text) > MAX_OPTION_CHARS:
            raise InvalidRequest(
                f"Option {printable(name)} passes the limit of {MAX_OPTION_CHARS} characters."
            )


def _model_options(call: Call, facts: ModelFacts) -> dict[str, Any]:
    readers = facts.option_readers()
    if readers is None:
        return without(call.options, "priority", "timeout_ms")
    options = typed_options(call.options, readers)
    unread = without(call.options, *readers, *ENGINE_OPTIONS)
    facts.check_options(options, [plain_name(name) for name in unread])
    for name in unread:
        _warn_once(call.model_id, name, ", ".join([*readers, *ENGINE_OPTIONS]))
    return options


def typed_options(options: Mapping[str, str], readers: Mapping[str, Reader]) -> dict[str, Any]:
    """The values of the options that these readers know. Raises InvalidRequest."""
    typed = {}
    for name, read in readers.items():
        if (text := find_option(options, name)) is not None:
            try:
                typed[name] = read(text)
            except ValueError as expected:
                message = f"Option {name} must be {expected}, not '{printable(text)}'."
                raise InvalidRequest(message) from None
    return {name: value for name, value in typed.items() if value is not None}


@functools.lru_cache(maxsize=256)
def _warn_once(model_id: str, name: str, known: str) -> None:
    _log.warning(
        "%s ignores the unknown option '%s'; it takes %s", model_id, printable(name), known
    )


def _check_columns(call: Call, targets: int, facts: ModelFacts) -> None:
    model = f"Model {call.model_id}"
    if targets < 1:
        raise InvalidRequest("Input is empty: it has no value column.")
    if facts.univariate and targets > 1:
        raise InvalidRequest(f"{model} takes one column, but the input has {targets}.")
    if call.covariates and not facts.takes_covariates:
        raise InvalidRequest(
            f"{model} takes no covariates. Leave them out{advice('takes_covariates')}."
        )
    if call.quantiles and not facts.gives_quantiles:
        raise InvalidRequest(
            f"{model} gives no quantiles. Leave them out{advice('gives_quantiles')}."
        )
    facts.check_quantiles(call.quantiles)
