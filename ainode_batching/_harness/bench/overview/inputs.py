"""The overview's series: hourly sensors, in memory and in IoTDB."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...local import fleet
from ...local.cluster import LocalCluster
from ...local.tables import store
from .cases import HORIZON

GROWTH = 10
"""The large input is this many times the small one."""
STATEMENT_ROWS = (288, 2880)
"""The small and large input of FORECAST and CALL INFERENCE. FORECAST reads at most 2,880 rows."""
FLEET_ROWS = 336
MIN_SERIES = 2
WEATHER_TABLE = "weather"
_HOUR_MS = 3_600_000


@dataclass(frozen=True)
class FleetSize:
    """Selects the first `series` series of the stored fleet whose series have `rows` rows."""

    series: int
    rows: int = FLEET_ROWS

    @property
    def table(self) -> str:
        """Return the name of the table that holds series of this length."""
        return f"hours_{self.rows}"

    @property
    def condition(self) -> str:
        """Return the SQL condition that selects these series."""
        return f"id < '{_series_id(self.series)}'"


class Inputs:
    """Stores the series in the cluster, and keeps the same rows for the Python call."""

    def __init__(self, cluster: LocalCluster, max_series: int) -> None:
        self.max_series = max_series
        max_long_series = max(MIN_SERIES, max_series // GROWTH)
        sensors = [fleet.sensor(number, rows) for number, rows in enumerate(STATEMENT_ROWS)]
        fleet.store_in_table(cluster, sensors)
        fleet.store_in_tree(cluster, sensors)
        hours = np.arange(FLEET_ROWS + HORIZON)
        self.weather = pd.DataFrame(
            {"time": fleet.START_MS + _HOUR_MS * hours, "temperature": fleet.sensor(0, len(hours))}
        )
        """One temperature for all series, through the end of their forecast."""
        self._frames: dict[str, pd.DataFrame] = {}
        sizes = FleetSize(max_series), FleetSize(max_long_series, GROWTH * FLEET_ROWS)
        with contextlib.closing(cluster.table_session(fleet.DATABASE)) as session:
            for size in sizes:
                self._frames[size.table] = _hourly_frame(size)
                store(session, size.table, self._frames[size.table], ["id"])
            store(session, WEATHER_TABLE, self.weather, [])
            # Otherwise the first `run` would flush the inputs too.
            session.execute_non_query_statement("FLUSH")

    def frame(self, size: FleetSize) -> pd.DataFrame:
        """Return the rows of these series, for the Python call."""
        return self._frames[size.table][: size.series * size.rows]


def _series_id(number: int) -> str:
    return f"{number:07}"


def _hourly_frame(size: FleetSize) -> pd.DataFrame:
    numbers = range(size.series)
    times = fleet.START_MS + _HOUR_MS * np.arange(size.rows)
    return pd.DataFrame(
        {
            "id": np.repeat([_series_id(number) for number in numbers], size.rows),
            "time": np.tile(times, size.series),
            "value": np.concatenate([fleet.sensor(number, size.rows) for number in numbers]),
        }
    )
