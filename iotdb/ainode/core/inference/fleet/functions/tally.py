"""`fleet_tally`, through which `ainode-batching run` reads a slice's tally, as one row of JSON."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from ...api import InferenceError, ModelFacts
from ...api.call import Call
from ...wire.frame import Frame, Texts
from .. import tallies
from ..request.function import OK, Layout, Parameter, Routine
from ..request.invocation import Invocation

_log = logging.getLogger(__name__)


class FleetTally:
    """IoTDB calls a function only for some data. Any row that begins with a time will do."""

    parameters: ClassVar[Sequence[Parameter]] = (Parameter("name", required=True),)
    layout = Layout([], 0, [], [], [("tally", "text")], result_rows=1, most_series=1)
    checks: Sequence[Call] = ()

    def __init__(
        self, invocation: Invocation, facts_of: Callable[[str], ModelFacts], max_horizon: int
    ) -> None:
        self._name = invocation.text("name")

    def begin(self, rows: Frame) -> tuple[int, Routine[tuple[Frame, Mapping[int, str]]]]:
        return 0, self._steps([self._take() for _ in range(rows.series)])

    def _take(self) -> tallies.Tally:
        if not (tally := tallies.take(self._name)):
            raise InferenceError("The node has restarted, and lost its count of the series.")
        return tally

    def _steps(self, taken: list[tallies.Tally]) -> Routine[tuple[Frame, Mapping[int, str]]]:
        yield None
        found, count = [tally.as_json() for tally in taken], len(taken)
        for series in (summary["series"] for summary in found if summary["series"]):
            ok, total = len(series.get(OK, ())), sum(map(len, series.values()))
            run = tallies.run_of(self._name)
            _log.info("Run %s ended a slice: ok=%d failed=%d", run, ok, total - ok)
        texts = Texts.from_runs(
            [json.dumps(summary, separators=(",", ":")) for summary in found], [1] * count
        )
        numbers = np.zeros((0, count), np.int64), np.zeros((0, count))
        return Frame(np.arange(count + 1), *numbers, [texts]), {}


FUNCTION = FleetTally
