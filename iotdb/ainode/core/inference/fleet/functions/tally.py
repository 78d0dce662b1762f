"""`fleet_tally`, through which `ainode-batching run` reads a slice's tally, as one row of JSON."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from ...api import ModelFacts
from ...api.call import Call
from ...api.errors import TallyLost
from ...wire.frame import Frame, Texts
from .. import tallies
from ..findings import Key
from ..request.function import OK, Layout, Parameter, ResultAndFailures, Routine
from ..request.invocation import Invocation

_log = logging.getLogger(__name__)


class FleetTally:
    """Returns a slice's tally, and forgets it. It implements `FleetFunction`."""

    parameters: ClassVar[Sequence[Parameter]] = (Parameter("name", required=True),)
    layout = Layout.single_value(("tally", "text"))
    empty_calls: Sequence[Call] = ()

    def __init__(
        self, invocation: Invocation, get_facts: Callable[[str], ModelFacts], max_horizon: int
    ) -> None:
        self._name = invocation.text("name")

    def begin(self, rows: Frame) -> tuple[int, Routine[ResultAndFailures]]:
        """Take the tally, unless the request is only for the layout."""
        return 0, self._run([self._take() for _ in range(rows.series)])

    def _take(self) -> tallies.Tally:
        tally = tallies.take(self._name)
        if not tally:
            raise TallyLost(
                "The node has lost its count of the series, because it restarted or the count was "
                "left unread for too long."
            )
        return tally

    def _run(self, taken: list[tallies.Tally]) -> Routine[ResultAndFailures]:
        yield None
        summaries = [tally.as_json() for tally in taken]
        for summary in summaries:
            self._log_slice(summary["series"])
        count = len(summaries)
        texts = [json.dumps(summary, separators=(",", ":")) for summary in summaries]
        no_integers = np.zeros((0, count), np.int64)
        no_doubles = np.zeros((0, count))
        column = Texts.from_runs(texts, [1] * count)
        return Frame(np.arange(count + 1), no_integers, no_doubles, [column]), {}

    def _log_slice(self, keys_by_status: Mapping[str, Sequence[Key]]) -> None:
        if keys_by_status:
            ok = len(keys_by_status.get(OK, ()))
            failed = sum(map(len, keys_by_status.values())) - ok
            _log.info(
                "Run %s ended a slice: ok=%d failed=%d", tallies.run_name(self._name), ok, failed
            )


FUNCTION = FleetTally
