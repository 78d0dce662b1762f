from __future__ import annotations

import importlib.metadata


def version() -> str:
    """UNKNOWN in a checkout that is not installed."""
    try:
        return importlib.metadata.version("ainode-batching")
    except importlib.metadata.PackageNotFoundError:
        return "UNKNOWN"
