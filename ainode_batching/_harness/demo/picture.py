from __future__ import annotations

from pathlib import Path

import pandas as pd

_METERS_SHOWN, _DAYS_SHOWN = 3, 6


def draw(history: pd.DataFrame, forecasts: pd.DataFrame, file: Path) -> bool:
    """A few meters with their bands. False without matplotlib."""
    try:
        from matplotlib.dates import DateFormatter
        from matplotlib.figure import Figure
    except ImportError:
        return False
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    panels = figure.subplots(_METERS_SHOWN, sharex=True, squeeze=False)[:, 0]
    recent = history[history["time"] > history["time"].max() - pd.Timedelta(days=_DAYS_SHOWN)]
    for panel, (meter, ahead) in zip(panels, forecasts.groupby("meter"), strict=False):
        past = recent[recent["meter"] == meter].sort_values("time")
        panel.plot(past["time"], past["kw"], ".-", color="0.35", lw=0.8, ms=3, label="readings")
        panel.plot(ahead["time"], ahead["kw"], color="C0", label="forecast")
        band = (ahead[name].astype(float) for name in ("kw_p10", "kw_p90"))
        panel.fill_between(ahead["time"], *band, color="C0", alpha=0.25, lw=0, label="p10 to p90")
        panel.set_ylabel(f"{meter}, kW")
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].xaxis.set_major_formatter(DateFormatter("%a"))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3)
    figure.savefig(file, dpi=110)
    return True
