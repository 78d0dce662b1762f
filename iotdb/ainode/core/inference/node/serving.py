from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..api import InferenceError
from ..engine.engine import Engine
from ..remote.ids import is_remote
from ..store.copies import PoolCopies
from ..store.loads_file import loads_file
from ..store.spec import ModelSpec
from ..store.store import ModelStore
from ..tuning import keys
from ..tuning.settings import Settings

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
        self._file = loads_file(settings.path("ain_system_dir") / _LOADS_FILE)
        self._loads = self._file.read()
        self.restore({device for devices in self._loads.values() for device in devices})

    def devices_of(self, model_id: str) -> list[str]:
        """Those that LOAD MODEL named, whether they are attached or not."""
        return self._loads.get(model_id, [])

    def restore(self, devices: Collection[str]) -> None:
        for model_id in list(self._loads):
            self._restore(model_id, devices)

    def spec(self, model_id: str) -> ModelSpec:
        """For a known model. Raises InferenceError."""
        return self._engine.spec_in_use(model_id) or self._copies.pin(self._store.spec(model_id))

    def load(self, model_id: str, devices: Sequence[str]) -> asyncio.Future[None]:
        """Raises InferenceError."""
        self._store.retry_download(model_id)
        self._engine.load(self.spec(model_id), devices)
        return self._remember(model_id, {*self.devices_of(model_id), *devices})

    def unload(self, model_id: str, devices: Sequence[str]) -> asyncio.Future[None]:
        self._engine.unload(model_id, devices)
        return self._remember(model_id, {*self.devices_of(model_id)} - {*devices})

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
        return self._loop.run_in_executor(self._writer, self._file.write, self._loads)

    def _restore(self, model_id: str, among: Collection[str], reported: bool = False) -> None:
        """A model that is not active yet is loaded when it is, unless it is unloaded first."""
        if not (devices := [device for device in self.devices_of(model_id) if device in among]):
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
            self._loop.call_later(_LOOK_AGAIN_S, self._restore, model_id, among, True)
            return
        for device in devices:
            absent = device not in self._engine.devices()
            if absent and is_remote(device) and self._settings[keys.RAY_ADDRESS]:
                _log.info("%s is loaded on %s again once that device has joined", model_id, device)
                continue
            try:
                if absent:
                    raise InferenceError("There is no such device now.")
                self._engine.load(spec, [device])
                _log.info("Loading %s on %s again", model_id, device)
            except InferenceError as error:
                _log.error("%s is not loaded on %s again. %s", model_id, device, error)
