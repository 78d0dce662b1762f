"""What one RPC asks for, and the refusal of options that its model does not have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...api import InvalidRequest, ModelFacts
from ...api.errors import printable
from ...api.option_names import HORIZON_NAMES, refuse_unknown_options, without_stock_options
from ...api.options import find_option, one_of, typed_options, whole, without
from ...engine.options import check_limits
from ...wire.structs import ForecastRequest, InferenceRequest

_LENGTH_ATTRIBUTE = "outputLength"
_DEFAULT_HORIZON = 96
_STATEMENT_OPTIONS = {"gaps": one_of(["keep", "close"])}
# These belong to CALL INFERENCE itself, and the DataNode acts on them.
_DATA_NODE_ATTRIBUTES = "generateTime", "window"

_FORECAST_ARGUMENTS = "output_interval", "output_start_time", "preserve_input", "timecol"
_FORECAST_ADVICE = {
    **dict.fromkeys(HORIZON_NAMES, "The horizon is set by the argument output_length."),
    **{
        name: f"{name} is an argument of FORECAST, and not a model option."
        for name in _FORECAST_ARGUMENTS
    },
}
_CALL_INFERENCE_ADVICE = {
    **_FORECAST_ADVICE,
    **dict.fromkeys(HORIZON_NAMES, f"The horizon is set by {_LENGTH_ATTRIBUTE}."),
    **{name.lower(): f"Did you mean {name}?" for name in _DATA_NODE_ATTRIBUTES},
}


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
        options = without_stock_options(options, readers)
        if in_call_inference:
            options = without(options, *(set(_DATA_NODE_ATTRIBUTES) - set(readers)))
        refuse_unknown_options(
            options,
            [request.model_id],
            [*readers, *_STATEMENT_OPTIONS],
            _CALL_INFERENCE_ADVICE if in_call_inference else _FORECAST_ADVICE,
        )
    return Statement(request.model_id, length, options, close_gaps)


def _read_length(attributes: Mapping[str, str]) -> int | None:
    text = find_option(attributes, _LENGTH_ATTRIBUTE)
    try:
        return None if text is None else whole(-(2**63), 2**63)(text)
    except ValueError:
        message = f"{_LENGTH_ATTRIBUTE} must be a whole number, not '{printable(text or '')}'."
        raise InvalidRequest(message) from None
