"""Runs any fleet function on a DataFrame. The node knows what it takes and what it gives."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import pandas as pd
from tqdm import tqdm

from iotdb.ainode.core.inference.wire import frame

from .arguments import as_text, host_and_port, tls_context
from .columns import read_columns
from .connection import NodeConnection
from .pacing import Pacer
from .table import Table

_BAR_AFTER_S = 2


def call_function(
    function: str,
    data: pd.DataFrame,
    address: str,
    keys: Any,
    arguments: Mapping[str, Any],
    time_unit: str = "ms",
    tls: Any = None,
    progress: bool = True,
) -> pd.DataFrame:
    """An argument that is None is not given. Raises FleetError."""
    model_id = str(arguments.get("model_id", function)).strip()
    node = *host_and_port(address), tls_context(tls), model_id
    columns, described = read_columns(data)
    head = {
        "function": function,
        "arguments": {name: as_text(each) for name, each in arguments.items() if each is not None},
        "columns": described,
        "keys": [] if keys is None else as_text(keys),
    }
    replies = []
    with contextlib.ExitStack() as stack:
        pacer = Pacer(lambda: stack.enter_context(contextlib.closing(NodeConnection(*node))))
        layout = pacer.probe(frame.encode(frame.no_series(head))).head
        table = Table(columns, head, layout, time_unit)
        bar = tqdm(total=table.series, unit=" series", delay=_BAR_AFTER_S, disable=not progress)
        stack.enter_context(bar)
        for series, reply in pacer.run(table):
            replies.append((series, reply))
            bar.update(len(series))
    return table.result(replies)
