"""What every fleet function asks of a model before it gives it any series."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ..api import InvalidRequest, ModelFacts
from ..api.call import Call
from ..api.errors import printable
from ..api.options import ENGINE_OPTIONS
from .arguments import Arguments
from .report import Report


def check_of(
    model_id: str, options: Mapping[str, str], given: Arguments, facts: ModelFacts, horizon: int
) -> Call:
    """Its call with no series. Raises InvalidRequest."""
    if facts.labels_rows:
        raise InvalidRequest(
            f"Model {model_id} is a detector, not a forecaster: it labels one series, through "
            "CALL INFERENCE or CLASSIFY. For a fleet's anomalies, give fleet_detect a forecaster."
        )
    together = given.targets if facts.forecasts_jointly(horizon) else 1
    empty = np.empty((together + given.covariates, 0))
    return Call(model_id, empty, [], [], options, given.covariates, None, given.quantiles)


def note_ignored_options(check: Call, facts: ModelFacts, report: Report) -> None:
    if (readers := facts.option_readers()) is None:
        return
    known = {name.lower() for name in [*readers, *ENGINE_OPTIONS]}
    for name in [name for name in check.options if name.lower() not in known]:
        report.note(
            np.arange(report.failed.shape[1]),
            f"{check.model_id} ignores the option {printable(name)}. "
            f"It takes {', '.join([*readers, *ENGINE_OPTIONS])}.",
            doubt="option",
        )
