"""Generated meters, as untidy as real ones."""

from __future__ import annotations

import numpy as np
import pandas as pd

SITES = ("north", "south")
_HISTORY_HOURS = 14 * 24 - 2
_FUTURE_HOURS = 50
_JITTER_MS = 90_000


def readings(count: int) -> pd.DataFrame:
    """Two weeks of hourly load up to now, and tomorrow's temperature. The last two are bad."""
    now = pd.Timestamp.now("UTC").floor("h").as_unit("ms")
    times = now + pd.to_timedelta(np.arange(1 - _HISTORY_HOURS, 1 + _FUTURE_HOURS), "h")
    meters = [_meter(number, times) for number in range(count)]
    new, dead = meters[-2:]
    new.loc[new.index != new["kw"].last_valid_index(), "kw"] = np.nan
    dead["kw"] = np.nan
    return pd.concat(meters, ignore_index=True)


def _meter(number: int, times: pd.DatetimeIndex) -> pd.DataFrame:
    site, hours = number % len(SITES), times.hour.to_numpy()
    weather, rng = np.random.default_rng([0, site]), np.random.default_rng([1, number])
    spells = np.convolve(weather.normal(0, 0.7, len(times) + 47), np.hanning(48), "valid")
    temperature = 8 + spells - 4 * np.cos(2 * np.pi * (hours - 3) / 24)
    shift = np.exp(-np.square((hours - rng.uniform(9, 15)) / rng.uniform(2, 5)))
    heating = rng.uniform(0.3, 0.9) * np.maximum(0, 15 - temperature)
    kw = rng.uniform(5, 30) + rng.uniform(8, 20) * shift + heating + rng.normal(0, 1.2, len(times))

    outage, past = rng.integers(40, _HISTORY_HOURS - 40), np.arange(len(times)) < _HISTORY_HOURS
    kw[outage : outage + rng.integers(3, 14)] = kw[~past] = np.nan
    # Readings go missing, arrive a little late or early, and are sometimes sent twice.
    copies = np.where(past, rng.choice(3, len(times), p=[0.03, 0.95, 0.02]), 1)
    copies[_HISTORY_HOURS - 1] = 1
    rows = np.arange(len(times)).repeat(copies)
    jitter = pd.to_timedelta(rng.integers(-_JITTER_MS, _JITTER_MS, len(rows)), "ms")
    columns = {"site": SITES[site], "meter": f"m{number:03}", "kw": kw[rows].round(2)}
    return pd.DataFrame(
        {"time": times[rows] + jitter, **columns, "temperature": temperature[rows].round(1)}
    )
