"""A pool, as an actor on another machine."""

from __future__ import annotations

import contextlib
import os
import pickle
from dataclasses import replace
from pathlib import Path

from iotdb.ainode.core.inference.families.registry import families
from iotdb.ainode.core.inference.hosts.choice import stock_is_present
from iotdb.ainode.core.inference.hosts.plugin.host import PIPELINES
from iotdb.ainode.core.inference.store.files import Unusable
from iotdb.ainode.core.inference.store.loaders import Loader, Loaders, NeedsPlugin
from iotdb.ainode.core.inference.store.spec import ModelSpec, record_file
from iotdb.ainode.core.inference.worker.main import forward_log
from iotdb.ainode.core.inference.worker.messages import Load, LoadFailed, Report
from iotdb.ainode.core.inference.worker.spawn import pool_environment
from iotdb.ainode.core.inference.worker.worker import Worker

from .._cache import cache_folder


class PoolActor:
    def open(self, slot: str, folder: str | None) -> int:
        """Returns its process id."""
        os.environ.update(pool_environment())
        self._slot, self._folder = slot, folder
        self._worker, self._reports = Worker(), list[Report]()
        forward_log(self._reports.append)
        return os.getpid()

    def handle_command(self, body: bytes) -> list[bytes]:
        """The pickled report, after what was logged on the way to it."""
        try:
            command = pickle.loads(body)
            if isinstance(command, Load):
                spec = self._here(command.spec)
                record = record_file(cache_folder(), spec.model_id, self._slot)
                command = replace(command, spec=spec, device=self._slot, record=record)
        except (Unusable, ImportError) as error:
            self._reports.append(LoadFailed(str(error)))
        else:
            if report := self._worker.handle_command(command):
                self._reports.append(report)
        bodies = [pickle.dumps(each, pickle.HIGHEST_PROTOCOL) for each in self._reports]
        self._reports.clear()
        return bodies

    def _here(self, spec: ModelSpec) -> ModelSpec:
        """Raises Unusable."""
        folder, loader = Path(self._folder or spec.folder), _loader(spec)
        arguments = {**loader.arguments, "folder": str(folder)}
        return replace(
            spec, folder=folder, origin=None, loader=loader.function, arguments=arguments
        )


def _loader(spec: ModelSpec) -> Loader:
    """A worker needs stock AINode only for what the standalone host cannot run."""
    if (spec.loader or "").startswith(PIPELINES) and stock_is_present():
        return Loader(spec.loader, spec.arguments)
    if spec.family and spec.family not in families():
        raise Unusable(f"The package that has the family {spec.family} is not installed there.")
    with contextlib.suppress(NeedsPlugin):
        if spec.family:
            return Loaders().of_family(families()[spec.family])
    raise Unusable("It needs stock AINode, which is not installed there.")
