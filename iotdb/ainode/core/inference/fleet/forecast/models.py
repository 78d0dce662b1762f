"""What every fleet function asks of a model before it gives it any series."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...api import Batch, InvalidRequest, ModelFacts, Params
from ...api.call import Call
from ...api.errors import printable
from ...api.options import ENGINE_OPTIONS
from ..quality.status import StatusReport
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


def note_ignored_options(check: Call, facts: ModelFacts, report: StatusReport) -> None:
    if (readers := facts.option_readers()) is None:
        return
    known = {name.lower() for name in [*readers, *ENGINE_OPTIONS]}
    for name in [name for name in check.options if name.lower() not in known]:
        report.note(
            np.arange(report.failed.shape[1]),
            f"{check.model_id} ignores the option {printable(name)}. "
            f"It takes {', '.join([*readers, *ENGINE_OPTIONS])}.",
            warning="option",
        )
