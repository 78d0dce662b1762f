from __future__ import annotations

import shutil
import threading
import uuid
from dataclasses import replace
from pathlib import Path

from .spec import ModelSpec


class PoolCopies:
    """Pins a model's pools to a private copy of its files, which the first of them makes.

    Whatever then happens to the model's folder, a pool that restarts or joins reads the same config
    and weights. A link would not do, since `cp` overwrites a file in place.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._pinned: dict[str, ModelSpec] = {}
        self.clear()

    def pin(self, spec: ModelSpec) -> ModelSpec:
        """For a model that has no pool, since the copy of other files than these is deleted."""
        if spec.origin is None:
            return spec
        pinned = self._pinned.get(spec.model_id)
        if pinned is None or pinned.origin != spec.origin:
            self.discard(spec.model_id)
            folder = self._root / uuid.uuid4().hex / spec.folder.name
            arguments = {**spec.arguments, "folder": str(folder)}
            pinned = self._pinned[spec.model_id] = replace(spec, folder=folder, arguments=arguments)
        return pinned

    def discard(self, model_id: str) -> None:
        if pinned := self._pinned.pop(model_id, None):
            # Freeing a large file would hold up the event loop.
            threading.Thread(target=shutil.rmtree, args=[pinned.folder.parent, True]).start()

    def clear(self) -> None:
        """When no pool runs."""
        self._pinned.clear()
        shutil.rmtree(self._root, ignore_errors=True)
