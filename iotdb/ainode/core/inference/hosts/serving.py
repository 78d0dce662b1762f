from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ..api import InferenceError
from ..engine.engine import Engine
from ..engine.messages import ModelSpec
from ..tuning.settings import Settings
from .models.copies import PoolCopies
from .models.loads_file import read_loads, write_loads
from .store import ModelStore

_log = logging.getLogger(__name__)

_COPIES_FOLDER, _LOADS_FILE = "loaded_model_files", "loaded_models.json"
_LOOK_AGAIN_S = 1


class ServedModels:
    """Between the store and the engine: the files that a model is served from, and its loads.

    Use it on the event loop. A change returns a future that is done once it would survive a crash.
    """

    def __init__(self, settings: Settings, engine: Engine, store: ModelStore) -> None:
        self._settings, self._engine, self._store = settings, engine, store
        self._loop, self._writer = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        self._copies = PoolCopies(settings.path("ain_system_dir") / _COPIES_FOLDER)
        self._file = settings.path("ain_system_dir") / _LOADS_FILE
        self._loads = read_loads(self._file)
        for model_id in list(self._loads):
            self._restore(model_id)

    def spec(self, model_id: str) -> ModelSpec:
        """For a known model. Raises InferenceError."""
        return self._engine.spec_in_use(model_id) or self._copies.pin(self._store.spec(model_id))

    def load(self, model_id: str, devices: Sequence[str]) -> asyncio.Future[None]:
        """Raises InferenceError."""
        self._store.retry_download(model_id)
        self._engine.load(self.spec(model_id), devices)
        return self._remember(model_id, {*self._loads.get(model_id, ()), *devices})

    def unload(self, model_id: str, devices: Sequence[str]) -> asyncio.Future[None]:
        self._engine.unload(model_id, devices)
        return self._remember(model_id, {*self._loads.get(model_id, ())} - {*devices})

    def drop(self, model_id: str) -> asyncio.Future[None]:
        self._engine.drop(model_id)
        self._copies.discard(model_id)
        return self._remember(model_id, set())

    def close(self) -> None:
        """Once every pool has ended."""
        self._copies.clear()
        self._writer.shutdown()

    def _remember(self, model_id: str, devices: set[str]) -> asyncio.Future[None]:
        loads = self._loads | {model_id: sorted(devices)}
        self._loads = {name: own for name, own in loads.items() if own}
        return self._loop.run_in_executor(self._writer, write_loads, self._file, self._loads)

    def _restore(self, model_id: str, reported: bool = False) -> None:
        """A model that is not active yet is loaded when it is, unless it is unloaded first."""
        if model_id not in self._loads:
            return
        if not self._store.knows(model_id):
            _log.error("%s is not loaded again, since there is no such model now", model_id)
            self._remember(model_id, set())
            return
        try:
            spec = self.spec(model_id)
        except InferenceError as error:
            if not reported:
                _log.error("%s is loaded again once it is active. %s", model_id, error)
            self._loop.call_later(_LOOK_AGAIN_S, self._restore, model_id, True)
            return
        for device in self._loads[model_id]:
            try:
                if device not in self._settings.devices:
                    raise InferenceError("There is no such device now.")
                self._engine.load(spec, [device])
                _log.info("Loading %s on %s again", model_id, device)
            except InferenceError as error:
                _log.error("%s is not loaded on %s again. %s", model_id, device, error)
