"""The overview's measurements, and the table that shows them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class Cell:
    """One call through one interface, on a small input and on a ten times larger one."""

    case: str
    interface: str
    fleet: str
    """The two fleet sizes, as text. It is empty for FORECAST and CALL INFERENCE."""
    small_s: float
    large_s: float

    @property
    def growth(self) -> float:
        """Return how many times as long the large input took. Linear cost gives at most 10."""
        return self.large_s / self.small_s


def format_table(cells: Sequence[Cell]) -> str:
    """Return a row for each case, and a column for each interface."""
    rows: dict[str, dict[str, str]] = {}
    for cell in cells:
        row = rows.setdefault(cell.case, {})
        if cell.fleet:
            row.setdefault("Fleet", cell.fleet)
        row[cell.interface] = f"{1000 * cell.small_s:,.0f} / {1000 * cell.large_s:,.0f}"
    return pd.DataFrame(list(rows.values()), index=list(rows)).fillna("").to_string()
