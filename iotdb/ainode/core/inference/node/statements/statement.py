"""What one RPC asks for, and the refusal of options that its model does not have."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ...api import InvalidRequest, ModelFacts
from ...api.errors import printable
from ...api.options import ENGINE_OPTIONS, flag, one_of, whole
from ...engine.options import check_limits, find_option, plain_name, typed_options, without
from ...wire.structs import ForecastRequest, InferenceRequest

_LENGTH_ATTRIBUTE = "outputLength"
_DEFAULT_HORIZON = 96
_STATEMENT_OPTIONS = {"gaps": one_of(["keep", "close"])}
# All of stock AINode's pipelines read this. It only concerns covariates, which IoTDB never sends.
_STOCK_OPTIONS = {"auto_adapt": flag}
# These belong to CALL INFERENCE itself, and the DataNode acts on them.
_DATA_NODE_ATTRIBUTES = "generateTime", "window"

# What other libraries, and earlier releases of IoTDB, call these things.
_HORIZON_NAMES = (
    *("output_length", "outputlength", "predict_length", "prediction_length", "forecast_length"),
    *("horizon", "forecast_horizon", "fh", "h", "length", "periods", "steps"),
)
_SEASON_NAMES = (
    *("sp", "season", "seasons", "seasonal", "seasonality", "season_length", "m"),
    *("period", "periodicity", "seasonal_period", "seasonal_periods"),
)
_SEASON_OPTIONS = "sp", "seasonal_order"
_FORECAST_ARGUMENTS = "output_interval", "output_start_time", "preserve_input", "timecol"


@dataclass(slots=True)
class Statement:
    model_id: str
    stated_length: int | None
    """The rows of the answer, if the statement has set them."""
    options: Mapping[str, str]
    """Those for the engine and the model."""
    close_gaps: bool = False

    @property
    def horizon(self) -> int:
        return _DEFAULT_HORIZON if self.stated_length is None else self.stated_length


def read_statement(request: ForecastRequest | InferenceRequest, facts: ModelFacts) -> Statement:
    """Raises InvalidRequest."""
    length: int | None
    if isinstance(request, ForecastRequest):
        if request.history_covariates or request.future_covariates:
            raise InvalidRequest("Covariates are not supported.")
        length = request.horizon
        options = request.options or {}
    else:
        attributes = request.attributes or {}
        length = _read_length(attributes)
        options = without(attributes, _LENGTH_ATTRIBUTE)
    if not options:
        return Statement(request.model_id, length, options)

    check_limits(options)
    close_gaps = typed_options(options, _STATEMENT_OPTIONS).get("gaps") == "close"
    options = without(options, *_STATEMENT_OPTIONS)
    # A model without readers has a pipeline of its own, which is given every option as text.
    if (readers := facts.option_readers()) is not None:
        in_call_inference = isinstance(request, InferenceRequest)
        typed_options(options, _STOCK_OPTIONS)
        unused = [*_STOCK_OPTIONS, *(_DATA_NODE_ATTRIBUTES if in_call_inference else ())]
        options = without(options, *(name for name in unused if name not in readers))
        known = [*readers, *_STATEMENT_OPTIONS, *ENGINE_OPTIONS]
        if unknown := list(without(options, *known)):
            name = plain_name(unknown[0])
            raise InvalidRequest(
                f"Model {request.model_id} has no option {printable(name)}. "
                f"It takes {', '.join(known)}.{_advice(name, known, in_call_inference)}"
            )
    return Statement(request.model_id, length, options, close_gaps)


def _read_length(attributes: Mapping[str, str]) -> int | None:
    text = find_option(attributes, _LENGTH_ATTRIBUTE)
    try:
        return None if text is None else whole(-(2**63), 2**63)(text)
    except ValueError:
        message = f"{_LENGTH_ATTRIBUTE} must be a whole number, not '{printable(text or '')}'."
        raise InvalidRequest(message) from None


def _advice(name: str, known: Collection[str], in_call_inference: bool) -> str:
    """The sentence that gives the right name, or nothing if no name is near."""
    if in_call_inference:
        length_advice = f" The horizon is set by {_LENGTH_ATTRIBUTE}."
        known = [*known, *_DATA_NODE_ATTRIBUTES]
    else:
        length_advice = " The horizon is set by the argument output_length."
    season_option = next((option for option in _SEASON_OPTIONS if option in known), None)

    advice = dict.fromkeys(_HORIZON_NAMES, length_advice)
    if season_option:
        advice |= dict.fromkeys(_SEASON_NAMES, f" Did you mean {season_option}?")
    for argument in _FORECAST_ARGUMENTS:
        advice[argument] = f" {argument} is an argument of FORECAST, and not a model option."
    advice |= {option.lower(): f" Did you mean {option}?" for option in known}
    nearest = difflib.get_close_matches(name, advice, n=1, cutoff=0.7)
    return advice[nearest[0]] if nearest else ""
