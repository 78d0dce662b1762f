"""Two weeks of a meter's hourly running total, with the same use each day."""

import numpy as np

from .fleets import HOUR, ms

T0 = ms("2026-01-05")
ROWS = 337
TIMES = T0 + HOUR * np.arange(ROWS)
DAILY_USE = 3 + np.sin(np.arange(24) * np.pi / 12)
USE = np.resize(DAILY_USE, ROWS + 72)
"""The use in the hour that begins at each row."""
TOTAL = 2000 + USE.cumsum() - USE
"""The running total, which goes on for three days after the rows."""
