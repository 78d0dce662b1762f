"""Which release of this package a machine has. It travels as code, so it imports none of ours."""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
from pathlib import Path

# By name, since stock AINode's own modules may lie beside them.
_PACKAGES = "api batching engine families hosts nn node remote scheduler store tuning worker"
_CODE = (
    "ainode_batching/__init__.py",
    "ainode_batching/_cache.py",
    "ainode_batching/_ray/*.py",
    *(f"iotdb/ainode/core/inference/{name}/**/*.py" for name in _PACKAGES.split()),
)
"""All that a remote pool or an agent imports."""


def installed() -> str | None:
    """With a digest of the code, since installs from git may share a version number."""
    spec = importlib.util.find_spec("ainode_batching")
    if not (spec and spec.origin):
        return None
    root, digest = Path(spec.origin).parents[1], hashlib.sha256()
    for file in (file for pattern in _CODE for file in sorted(root.glob(pattern))):
        digest.update(file.read_text(encoding="utf-8").encode())
    versions = (each.version for each in importlib.metadata.distributions(name="ainode-batching"))
    return f"{next(versions, 'UNKNOWN')} (code {digest.hexdigest()[:10]})"


def mismatch(theirs: str | None, ours: str | None) -> str | None:
    if theirs == ours:
        return None
    has = f"has ainode-batching {theirs}" if theirs else "does not have ainode-batching"
    return f"it {has}, and this node has {ours}. Install the same there"
