"""Rounds of figures become a table and a plot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from .samples import Figures

# Figure: (heading, format)
_COLUMNS = {
    "per_second": ("req/s", ".1f"),
    "speed_ratio": ("ratio", ".2f"),
    "slowdown": ("x quiet time", ".1f"),
    "restart_s": ("restart s", ".1f"),
    "peak_mib": ("peak MiB", ".0f"),
    "p50_ms": ("p50 ms", ".1f"),
    "p50_ratio": ("p50 ratio", ".2f"),
    "p99_ms": ("p99 ms", ".0f"),
    "shortest_quarter_p99_ms": ("short p99", ".0f"),
    "batch_size": ("batch", ".1f"),
    "padding": ("padding", ".0%"),
    "share_of_peak": ("of peak", ".0%"),
    "busy": ("in steps", ".0%"),
    "gpu_busy": ("GPU busy", ".0%"),
    "node_us": ("node us", ".1f"),
    "client_us": ("client us", ".1f"),
    "pool_mib": ("pool MiB", ".0f"),
    "refused": ("refused", ".0f"),
    "failed": ("failed", ".0f"),
    "p100_ms": ("max ms", ".0f"),
    "refusal_p99_ms": ("refusal p99", ".1f"),
    "heartbeat_max_ms": ("heartbeat max", ".0f"),
    "high_p99_ms": ("high p99", ".0f"),
    "low_served": ("low served", ".0f"),
    "p50_after_ms": ("p50 after", ".0f"),
}


@dataclass
class Row:
    """Its fields are those of the JSON file."""

    mix: str
    side: str
    load: str
    median: Figures = field(init=False)
    rounds: Sequence[Figures]

    def __post_init__(self) -> None:
        self.median = pd.DataFrame(self.rounds).median().sort_index().to_dict()


def table(rows: Sequence[Row]) -> str:
    shown = {name: how for name, how in _COLUMNS.items() if any(r.median.get(name) for r in rows)}
    lines = [["mix", "side", "load", *(heading for heading, _ in shown.values())]]
    for row in rows:
        found = row.median
        cells = [format(found[n], how) if n in found else "" for n, (_, how) in shown.items()]
        lines.append([row.mix, row.side, row.load, *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < 3 else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        for line in lines
    )


def draw(rows: Sequence[Row], title: str, file: Path) -> bool:
    """False if matplotlib is not installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return False
    mixes = list(dict.fromkeys(row.mix for row in rows))
    figure = Figure(figsize=(max(6.0, 4.2 * len(mixes)), 3.8), layout="constrained")
    for axes, mix in zip(figure.subplots(1, len(mixes), squeeze=False)[0], mixes, strict=True):
        if not any("p50_ms" in row.median for row in rows):
            own = [row for row in reversed(rows) if row.mix == mix]
            axes.barh([f"{r.side}\n{r.load}" for r in own], [r.median["per_second"] for r in own])
            axes.set(title=mix, xlabel="series/s")
            continue
        for side in dict.fromkeys(row.side for row in rows):
            line = [r for r in rows if (r.mix, r.side) == (mix, side) and "p50_ms" in r.median]
            points = [(row.median["per_second"], row.median["p50_ms"]) for row in line]
            axes.plot([x for x, _ in points], [y for _, y in points], marker="o", label=side)
            for row, point in zip(line, points, strict=True):
                axes.annotate(row.load, point, (5, -9), textcoords="offset points", fontsize=7)
        axes.set(title=mix, xlabel="requests/s", ylabel="median latency (ms)")
        axes.set(xlim=(0, 1.2 * axes.get_xlim()[1]), ylim=(0, None))
        axes.grid(alpha=0.3)
    if figure.axes[0].lines:
        figure.axes[0].legend(fontsize=8)
    figure.suptitle(title)
    figure.savefig(file, dpi=110)
    return True
