"""Times one case through its interfaces, at sizes that suit its speed."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from functools import partial

from .cases import FleetCase, ModelCase
from .inputs import FLEET_ROWS, GROWTH, MIN_SERIES, STATEMENT_ROWS, FleetSize, Inputs
from .interfaces import Interfaces
from .table import Cell

# A call that has taken this long in all is not repeated, since noise is then a small share of it.
_ENOUGH_S = 0.5


class CaseTimer:
    """Times cases. `seconds` is about the longest that one call of a large fleet may take."""

    def __init__(self, interfaces: Interfaces, inputs: Inputs, seconds: float, rounds: int) -> None:
        self._interfaces = interfaces
        self._inputs = inputs
        self._seconds = seconds
        self._rounds = rounds

    def time_model(self, case: ModelCase) -> Iterator[Cell]:
        """Yield a cell for each interface that takes the model."""
        statements = {
            "FORECAST": self._interfaces.forecast,
            "CALL INFERENCE": self._interfaces.call_inference,
        }
        # The first call may start the model's workers.
        self._interfaces.forecast(case, STATEMENT_ROWS[0])
        for name, call in statements.items():
            small_s, large_s = (self._median(partial(call, case, rows)) for rows in STATEMENT_ROWS)
            yield Cell(case.label, name, "", small_s, large_s)
        if not case.is_detector:
            yield from self.time_fleet(case.as_fleet_case())

    def time_fleet(self, case: FleetCase) -> Iterator[Cell]:
        """Yield a cell for each interface of the fleet functions."""
        small, large = self._sizes(case)
        if case.grows_in_rows:
            fleet = f"{small.series:,} of {small.rows:,} / {large.rows:,} rows"
        else:
            fleet = f"{small.series:,} / {large.series:,}"
        interfaces = {
            "SQL": self._interfaces.sql,
            "Python": self._interfaces.python,
            "run": self._interfaces.run,
        }
        for name, call in interfaces.items():
            small_s, large_s = (self._median(partial(call, case, size)) for size in (small, large))
            yield Cell(case.label, name, fleet, small_s, large_s)

    def _sizes(self, case: FleetCase) -> tuple[FleetSize, FleetSize]:
        """Return the small and the large fleet, grown tenfold while the large one ends in time."""
        self._interfaces.sql(case, FleetSize(MIN_SERIES))
        series = MIN_SERIES
        while GROWTH**2 * series <= self._inputs.max_series:
            seconds = self._interfaces.python(case, FleetSize(GROWTH * series))
            if GROWTH * seconds > self._seconds:
                break
            series *= GROWTH
        if case.grows_in_rows:
            return FleetSize(series), FleetSize(series, GROWTH * FLEET_ROWS)
        return FleetSize(series), FleetSize(GROWTH * series)

    def _median(self, call: Callable[[], float]) -> float:
        times = [call()]
        while len(times) < self._rounds and sum(times) < _ENOUGH_S:
            times.append(call())
        return statistics.median(times)
