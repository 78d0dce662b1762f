"""Advice that fits the cause of a run's trouble."""

from __future__ import annotations

import re
from collections.abc import Sequence

from iotdb.ainode.core.inference.api.errors import printable

# The SQL function's advice is for a statement sent by hand. A run sizes its slices by itself.
_ADVICE_FOR_ONE_STATEMENT = re.compile(r" Select fewer series[^.]*\.?")


def explain_timeout(message: str, loading_models: Sequence[str], devices: int) -> str:
    """Return the message of a statement that timed out, with advice for the user of a run."""
    message = _ADVICE_FOR_ONE_STATEMENT.sub("", message)
    if loading_models:
        models = printable(" and ".join(loading_models))
        return (
            f"{message} The node was still loading {models}. LOAD MODEL loads it ahead of a run, "
            "and --patience waits longer."
        )
    if devices == 0:
        return f"{message} The node's log shows whether a model is still downloading."
    if devices == 1:
        return (
            f"{message} Unless the node is stalled, select less history, or raise IoTDB's "
            "query_timeout_threshold."
        )
    return message
