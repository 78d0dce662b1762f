"""Keeps all the series of one fleet call on one set of weights.

The layout gives the version of each model, and a client sends those back with every frame. So the
node needs no memory of the call, and the check also holds across a restart.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..api.errors import InferenceError, printable
from ..wire.frame import damaged

MODEL_VERSIONS = "model_versions"
"""The field of a layout, of a request's head and of a tally: a version for each model id."""


class ModelReplaced(InferenceError):
    """The model's id now names other files than when the call began."""

    code = 1530

    def __init__(self, model_id: str) -> None:
        super().__init__(
            f"Model {printable(model_id)} was replaced during this call, so its series would come "
            "from two sets of weights. Run the call again."
        )


def check_versions(head: Any, get_version: Callable[[str], str]) -> Any:
    """Return a request's head without its versions. Raises InferenceError if one is outdated."""
    if not isinstance(head, dict) or MODEL_VERSIONS not in head:
        return head
    if not isinstance(head[MODEL_VERSIONS], dict):
        raise damaged(f"its field {MODEL_VERSIONS} is not a JSON object")
    for model_id, version in head[MODEL_VERSIONS].items():
        if get_version(model_id) != version:
            raise ModelReplaced(model_id)
    return {name: value for name, value in head.items() if name != MODEL_VERSIONS}
