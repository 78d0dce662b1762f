"""What every fleet function asks of a model before it gives it any series."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ...api import Batch, InvalidRequest, ModelFacts, Params
from ...api.call import Call
from ...api.option_names import HORIZON_NAMES, refuse_unknown_options, without_stock_options
from ...api.options import ENGINE_OPTIONS, plain_name, without
from ..request.arguments import CONTEXT_OPTION
from ..request.function import Parameter
from ..request.horizon import HORIZON_PARAMETER
from ..request.options import ForecastOptions


def validation_call(
    model_id: str, model_options: Mapping[str, str], options: ForecastOptions, facts: ModelFacts
) -> Call:
    """An empty call that validates the options. Raises InvalidRequest."""
    if facts.labels_rows:
        raise InvalidRequest(
            f"Model {model_id} is a detector, not a forecaster: it labels one series, through "
            "CALL INFERENCE or CLASSIFY. For a fleet's anomalies, give fleet_detect a forecaster."
        )
    together = options.columns.targets if facts.forecasts_jointly(options.extent.horizon) else 1
    params = Params(
        model_id, together, options.columns.covariates, model_options, quantiles=options.quantiles
    )
    return Call(Batch.empty(params))


def options_for_models(
    options: Mapping[str, str], models: Mapping[str, ModelFacts], parameters: Sequence[Parameter]
) -> dict[str, dict[str, str]]:
    """For each model, those of the options that it has. Raises InvalidRequest if none has one."""
    readers = {model_id: facts.option_readers() for model_id, facts in models.items()}
    known = [name for names in readers.values() for name in names or ()]
    # A model without readers has a pipeline of its own, which is given every option as text.
    if None not in readers.values():
        refuse_unknown_options(
            without_stock_options(options, known),
            list(models),
            [*known, CONTEXT_OPTION],
            _advice(parameters),
        )
    return {model_id: _taken(options, names) for model_id, names in readers.items()}


def _taken(options: Mapping[str, str], names: Iterable[str] | None) -> dict[str, str]:
    if names is None:
        return dict(options)
    return without(options, *map(plain_name, without(options, *names, *ENGINE_OPTIONS)))


def _advice(parameters: Sequence[Parameter]) -> dict[str, str]:
    """For the names that belong somewhere else."""
    advice = {
        parameter.name: f"{parameter.name} is an argument of the function, and not a model option."
        for parameter in parameters
    }
    if HORIZON_PARAMETER in parameters:
        sentence = "The horizon is set by the argument horizon or output_length."
        advice |= dict.fromkeys(HORIZON_NAMES, sentence)
    advice["gaps"] = "gaps is only for FORECAST and CALL INFERENCE. A fleet has the argument fill."
    return advice
