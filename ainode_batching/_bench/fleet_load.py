"""One fleet by each route that can forecast it whole. A mix's horizons take one call each."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from iotdb.utils.exception import StatementExecutionException

from .._local.cluster import LocalCluster, query
from .._local.jars import iotdb_jars
from .._local.processes import LocalError
from .._local.tables import store
from .._sql import Server, install_function
from ..client import FleetError, fleet_forecast
from .frames import as_frame
from .peak import needed_flops
from .report import Row
from .samples import Figures
from .sides import Side
from .workloads import MIXES, Order, orders

_MAKERS_BATCH_SIZES = {"cpu": (16, 32, 64), "gpu": (256, 512, 1024)}
_WARM_UP_SERIES = 32

Fleet = dict[int, list[Order]]
"""By horizon."""


@dataclass(frozen=True, eq=False)
class _Route:
    name: str
    label: str
    run: Callable[[], int]
    """Returns the rows that it forecast."""
    side: Side | None = None


def measure_fleet(
    arguments: argparse.Namespace, mix: str, sides: Sequence[Side], weights: Path, peak: float
) -> list[Row]:
    """Ratios are to the first side's Python call."""
    if mix == "multivariate":
        raise LocalError("A fleet's series have the same columns, so it takes no multivariate mix.")
    whole = list(itertools.islice(orders(MIXES[mix], 0), arguments.series))
    flops, rows = needed_flops(arguments.model, weights, whole), sum(o.horizon for o in whole)
    fleet: Fleet = {h: [o for o in whole if o.horizon == h] for h in {o.horizon for o in whole}}
    routes = [route for side in sides for route in _routes(side, mix, fleet)]
    if arguments.makers:
        routes += _makers(weights, arguments.device, fleet)
    rounds: defaultdict[_Route, list[Figures]] = defaultdict(list)
    for number in range(1, arguments.rounds + 1):
        for route in routes:
            found = _time(route, len(whole), rows)
            rounds[route].append(found)
            found["speed_ratio"] = found["per_second"] / rounds[routes[0]][-1]["per_second"]
            found["share_of_peak"] = flops * found["per_second"] / peak
            progress = f"[{mix}, round {number}/{arguments.rounds}] {route.name}, {route.label}"
            print(f"{progress}: {found['per_second']:.1f} series/s", flush=True)
    return [Row(mix, route.name, route.label, found) for route, found in rounds.items()]


def _time(route: _Route, series: int, rows: int) -> Figures:
    before, began_s = route.side.counters() if route.side else [], time.perf_counter()
    try:
        forecast = route.run()
    except (FleetError, StatementExecutionException) as error:
        raise LocalError(f"{route.label} on {route.name} failed: {error}") from None
    found = {"per_second": series / (time.perf_counter() - began_s)}
    if forecast != rows:
        raise LocalError(f"{route.label} on {route.name} gave {forecast} good rows of {rows}.")
    return found | (route.side.figures_since(before) if route.side else {})


def _routes(side: Side, mix: str, fleet: Fleet) -> list[_Route]:
    target, frames = side.target, {horizon: as_frame(own) for horizon, own in fleet.items()}
    address = f"{target.host}:{target.port}"
    call = partial(
        fleet_forecast, address=address, model_id=target.model, keys="id", progress=False
    )

    def in_python() -> int:
        results = (call(frame, output_length=horizon) for horizon, frame in frames.items())
        return sum(int((result["status"] == "ok").sum()) for result in results)

    routes = [_Route(side.name, "Python call", in_python, side)]
    if not (cluster := side.cluster):
        return routes
    install_function(Server(port=cluster.sql_port), iotdb_jars(), model_id=target.model)
    with contextlib.closing(cluster.table_session("fleet")) as session:
        for horizon, frame in frames.items():
            store(session, f"{mix}_{horizon}", frame, ["id"])
    statements = {
        "statement": "fleet_forecast(data => ({}) ORDER BY (id, time), {}) WHERE status = 'ok'",
        "FORECAST PARTITION BY": "FORECAST(targets => ({}) PARTITION BY id ORDER BY time, {})",
    }
    for label, function in statements.items():
        run = partial(_in_sql, cluster, function, target.model, mix, fleet)
        # A JVM takes a while to warm up.
        run(f" WHERE id < '{_WARM_UP_SERIES:07}'")
        routes.append(_Route(side.name, label, run, side))
    return routes


def _in_sql(
    cluster: LocalCluster, function: str, model: str, mix: str, fleet: Fleet, where: str = ""
) -> int:
    rows = 0
    with contextlib.closing(cluster.table_session("fleet")) as session:
        for horizon in fleet:
            data = f"SELECT time, id, value FROM {mix}_{horizon}{where}"
            called = function.format(data, f"model_id => '{model}', output_length => {horizon}")
            rows += len(query(session, f"SELECT * FROM {called}"))
    return rows


def _makers(weights: Path, device: str, fleet: Fleet) -> list[_Route]:
    """At its best: in memory, sorted by length, with no times to read or write."""
    try:
        from chronos import Chronos2Pipeline
    except ImportError:
        raise LocalError("--makers needs the standalone extra, for chronos-forecasting.") from None
    pipeline = Chronos2Pipeline.from_pretrained(weights)
    pipeline.model.to("cpu" if device == "cpu" else f"cuda:{device}")
    inputs = {
        horizon: sorted((order.series[0].astype("f4") for order in own), key=len)
        for horizon, own in fleet.items()
    }

    def run(size: int, most: int | None = None) -> int:
        return sum(
            horizon * len(pipeline.predict(own[:most], horizon, batch_size=size))
            for horizon, own in inputs.items()
        )

    sizes = _MAKERS_BATCH_SIZES["cpu" if device == "cpu" else "gpu"]
    run(sizes[0], _WARM_UP_SERIES)
    return [_Route("chronos-forecasting", f"batches of {n}", partial(run, n)) for n in sizes]
