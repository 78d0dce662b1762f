"""Times one fleet by each route that can forecast all of it. Each horizon takes one call."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import pandas as pd

from iotdb.ainode.core.inference.api.address import Address
from iotdb.utils.exception import StatementExecutionException

from ..._errors import CommandError
from ..._sql.query import query
from ...client import FleetError
from ..local.cluster import LocalCluster
from ..local.runs import install_sql, require_success, run_statement
from ..local.tables import store
from .meters import cpu_costs, metered
from .samples import Measured, Runs
from .sides import Side
from .workloads import Order, as_frame

_WARM_UP_SERIES = 32
_Route = Callable[[], list[pd.DataFrame]]


def fleet_runs(
    sides: Sequence[Side],
    mix: str,
    gpu_uuid: str | None,
    fleet: Sequence[Order],
    routes: Sequence[str],
) -> Runs:
    """Return a run for each side and route. The first side's Python call comes first."""

    def measure(side: Side, label: str, route: _Route) -> Measured:
        name = f"{label} on {side.name}"
        expected_rows = sum(order.horizon for order in fleet)
        try:
            with metered(side.node, gpu_uuid) as usage:
                results = route()
        except (FleetError, StatementExecutionException) as error:
            raise CommandError(f"{name} failed: {error}") from None
        good = sum(map(_count_good_rows, results))
        if good != expected_rows:
            raise CommandError(f"{name} gave {good} good rows of {expected_rows}.")
        usage["per_second"] = len(fleet) / usage["seconds"]
        return usage | cpu_costs(usage), fleet

    frames = {
        horizon: as_frame([order for order in fleet if order.horizon == horizon])
        for horizon in {order.horizon for order in fleet}
    }
    return {
        (side.name, label): partial(measure, side, label, route)
        for side in sides
        for label, route in _routes(side, mix, frames, routes)
    }


def _count_good_rows(result: pd.DataFrame) -> int:
    """Count the rows whose status is ok. IoTDB's FORECAST has no status, so all its rows count."""
    return int((result["status"] == "ok").sum()) if "status" in result else len(result)


def _routes(
    side: Side, mix: str, frames: Mapping[int, pd.DataFrame], routes: Sequence[str]
) -> Iterator[tuple[str, _Route]]:
    """Prepare a side for its routes, and yield each one's label and function."""
    target = side.target
    address = str(Address(target.host, target.port))
    call = partial(
        side.call,
        "fleet_forecast",
        address=address,
        model_id=target.model,
        keys="id",
        progress=False,
    )
    yield (
        "Python call",
        lambda: [call(frame, output_length=horizon) for horizon, frame in frames.items()],
    )
    if not (cluster := side.cluster):
        return
    require_success(install_sql(cluster, target.model, side.checkout))
    with contextlib.closing(cluster.table_session("fleet")) as session:
        for horizon, frame in frames.items():
            store(session, f"{mix}_{horizon}", frame, ["id"])

    def run_sql(function: str, where: str = "") -> list[pd.DataFrame]:
        results = []
        with contextlib.closing(cluster.table_session("fleet")) as session:
            for horizon in frames:
                data = f"SELECT time, id, value FROM {mix}_{horizon}{where}"
                options = f"model_id => '{target.model}', output_length => {horizon}"
                results.append(query(session, f"SELECT * FROM {function.format(data, options)}"))
        return results

    statements = {
        "statement": ("statement", "fleet_forecast(data => ({}) ORDER BY (id, time), {})"),
        "partition": (
            "FORECAST PARTITION BY",
            "FORECAST(targets => ({}) PARTITION BY id ORDER BY time, {})",
        ),
    }
    for route, (label, function) in statements.items():
        # This warms up the JVM on a few series.
        run_sql(function, f" WHERE id < '{_WARM_UP_SERIES:07}'")
        if route in routes:
            yield label, partial(run_sql, function)
    if "run" in routes:
        yield "run", partial(_run_jobs, side, cluster, mix, list(frames))


def _run_jobs(
    side: Side, cluster: LocalCluster, mix: str, horizons: Sequence[int]
) -> list[pd.DataFrame]:
    """Forecast from table to table with `ainode-batching run`, whose start counts in the time.

    The stored rows are only counted, so the frames that it returns have a length but no columns.
    """
    results = []
    with contextlib.closing(cluster.table_session("fleet")) as session:
        for horizon in horizons:
            source = f"{mix}_{horizon}"
            stored = f"stored_{uuid.uuid4().hex}"
            session.execute_non_query_statement(
                f"CREATE TABLE {stored} (id STRING TAG, value DOUBLE FIELD, status STRING FIELD)"
            )
            statement = (
                f"INSERT INTO {stored} SELECT time, id, value, status FROM fleet_forecast(data => "
                f"(SELECT time, id, value FROM {source} WHERE {{slice}}) ORDER BY (id, time), "
                f"model_id => '{side.target.model}', output_length => {horizon})"
            )
            finished = run_statement(
                cluster, statement, "fleet", source, "--max-failed", "0", checkout=side.checkout
            )
            require_success(finished)
            count = f"SELECT count(value) FROM {stored} WHERE status = 'ok'"
            results.append(pd.DataFrame(index=range(query(session, count).iat[0, 0])))
    return results
