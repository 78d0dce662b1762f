"""Rounds of figures become a table, a JSON file and a plot."""

from __future__ import annotations

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .samples import Figures

# Figure: (heading, format)
_COLUMNS = {
    "per_second": ("req/s", ".1f"),
    "speed_ratio": ("ratio", ".2f"),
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


@dataclass(frozen=True)
class Row:
    mix: str
    side: str
    load: str
    rounds: Sequence[Figures]

    @property
    def medians(self) -> Figures:
        names = {name for figures in self.rounds for name in figures}
        return {n: statistics.median(r[n] for r in self.rounds if n in r) for n in sorted(names)}


def table(rows: Sequence[Row]) -> str:
    medians = [row.medians for row in rows]
    shown = {name: how for name, how in _COLUMNS.items() if any(m.get(name) for m in medians)}
    lines = [["mix", "side", "load", *(heading for heading, _ in shown.values())]]
    for row, found in zip(rows, medians, strict=True):
        cells = [
            format(found[name], how) if name in found else "" for name, (_, how) in shown.items()
        ]
        lines.append([row.mix, row.side, row.load, *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < 3 else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        for line in lines
    )


def write_json(rows: Sequence[Row], setting: Mapping[str, Any], file: Path) -> None:
    results = [
        {"mix": r.mix, "side": r.side, "load": r.load, "median": r.medians, "rounds": r.rounds}
        for r in rows
    ]
    file.write_text(json.dumps({**setting, "results": results}, indent=2))


def draw(rows: Sequence[Row], title: str, file: Path) -> bool:
    """False if matplotlib is not installed."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return False
    mixes = list(dict.fromkeys(row.mix for row in rows))
    figure = Figure(figsize=(max(6.0, 4.2 * len(mixes)), 3.8), layout="constrained")
    for axes, mix in zip(figure.subplots(1, len(mixes), squeeze=False)[0], mixes, strict=True):
        if not any("p50_ms" in row.medians for row in rows):
            own = [row for row in reversed(rows) if row.mix == mix]
            axes.barh([f"{r.side}\n{r.load}" for r in own], [r.medians["per_second"] for r in own])
            axes.set(title=mix, xlabel="series/s")
            continue
        for side in dict.fromkeys(row.side for row in rows):
            line = [r for r in rows if (r.mix, r.side) == (mix, side) and "p50_ms" in r.medians]
            points = [(row.medians["per_second"], row.medians["p50_ms"]) for row in line]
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
