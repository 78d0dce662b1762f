"""Carries out CREATE, DROP, LOAD and UNLOAD MODEL, and restores the loads after a restart."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import shutil
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from ..api.errors import (
    Downloading,
    DropFailed,
    InferenceError,
    LoadRefused,
    UnknownDevice,
    UnloadRefused,
)
from ..engine.engine import Engine
from ..remote.ids import is_remote
from ..store.durable import VersionedFile
from ..store.spec import ModelSpec, PoolCopies, record_file
from ..store.store import ModelStore
from ..tuning import keys
from ..tuning.settings import Settings

_log = logging.getLogger(__name__)

_COPIES_FOLDER = "loaded_model_files"
_LOADS_FILE = "loaded_models.json"
_RESTORE_RETRY_S = 1


def loads_file(path: Path) -> VersionedFile[list[str]]:
    """Return the file that records the LOAD MODEL statements in force: device ids by model id."""
    return VersionedFile(
        path,
        "loaded",
        _is_device_list,
        expected="a list of devices for each model",
        consequence_if_unreadable="No model is loaded again",
    )


def _is_device_list(devices: object) -> bool:
    return isinstance(devices, list) and all(isinstance(device, str) for device in devices)


class ServedModels:
    """Keeps the model store, the engine and the record of loaded models in step.

    Use it on the event loop. A change either survives a crash, or raises InferenceError and is not
    made.
    """

    def __init__(self, settings: Settings, engine: Engine, store: ModelStore) -> None:
        self._settings = settings
        self._engine = engine
        self._store = store
        self._loads_lock = asyncio.Lock()
        self._folders_lock = asyncio.Lock()
        self._copies = PoolCopies(settings.path("ain_system_dir") / _COPIES_FOLDER)
        self._file = loads_file(settings.path("ain_system_dir") / _LOADS_FILE)
        self._loads = self._file.read()
        self._forget_missing_models()
        self.restore(*{device for devices in self._loads.values() for device in devices})

    def requested_devices(self, model_id: str) -> list[str]:
        """Return the devices that LOAD MODEL named for a model, attached or not."""
        return self._loads.get(model_id, [])

    def restore(self, *devices: str) -> None:
        """Load on these devices the models that are recorded for them."""
        for model_id in list(self._loads):
            self._restore(model_id, devices)

    def spec(self, model_id: str) -> ModelSpec:
        """Return the spec from which a known model is served. Raises InferenceError."""
        return self._engine.spec_in_use(model_id) or self._copies.pin(self._store.spec(model_id))

    async def load(self, model_id: str, devices: Sequence[str]) -> None:
        """Load a model on the devices. If it is being downloaded, load it once that has ended."""
        self._store.retry_download(model_id)
        with contextlib.suppress(Downloading):
            self.spec(model_id)
        async with self._recording_change(model_id, lambda old: old | set(devices), LoadRefused):
            # The files and the devices may have changed meanwhile.
            if detached := set(devices) - self._engine.devices().keys():
                raise UnknownDevice(detached.pop())
            try:
                self._engine.load(self.spec(model_id), devices)
            except Downloading:
                self._restore(model_id, devices, already_logged=True)

    async def unload(self, model_id: str, devices: Sequence[str]) -> None:
        """Unload a model from the devices."""
        async with self._recording_change(model_id, lambda old: old - set(devices), UnloadRefused):
            self._engine.unload(model_id, devices)

    async def create(self, model_id: str, uri: str) -> None:
        """Register the model at `uri` in the store."""
        async with self._folders_lock:
            await asyncio.to_thread(self._store.register, model_id, uri)

    async def drop(self, model_id: str) -> None:
        """Delete a model: its files, its pools and what was measured about it."""
        async with self._folders_lock:
            self._store.require_droppable(model_id)
            async with self._recording_change(model_id, lambda _: set(), DropFailed):
                await asyncio.to_thread(self._store.delete, model_id)
                self._engine.drop(model_id)
                self._copies.discard(model_id)
                # Any device's record gives the folder that holds all of the model's self-checks.
                records = record_file(self._settings.path("ain_system_dir"), model_id, "cpu").parent
                shutil.rmtree(records, ignore_errors=True)

    def close(self) -> None:
        """Delete the pools' copies of model files. Call it after every pool has ended."""
        self._copies.clear()

    @contextlib.asynccontextmanager
    async def _recording_change(
        self, model_id: str, change: Callable[[set[str]], set[str]], refusal: type[InferenceError]
    ) -> AsyncIterator[None]:
        """Record a change of the model's devices, and undo it if the `with` body is refused."""
        async with self._loads_lock:
            before = self._loads
            new_devices = change(set(self.requested_devices(model_id)))
            after = before | {model_id: sorted(new_devices)}
            try:
                await self._save({name: devices for name, devices in after.items() if devices})
            except OSError as error:
                raise refusal(
                    f"Nothing is changed, since {self._file.path} cannot be written "
                    f"(ain_system_dir): {error}. Make that folder writable, and try again."
                ) from None
            try:
                yield
            except InferenceError:
                # If the undo fails too, the change stays recorded and is tried at the next start.
                with contextlib.suppress(OSError):
                    await self._save(before)
                raise

    async def _save(self, loads: dict[str, list[str]]) -> None:
        if loads != self._loads:
            await asyncio.to_thread(self._file.write, loads)
            self._loads = loads

    def _forget_missing_models(self) -> None:
        known = {
            name: devices for name, devices in self._loads.items() if self._store.has_model(name)
        }
        for model_id in self._loads.keys() - known:
            _log.error("%s is not loaded again, since there is no such model now", model_id)
        # If the file cannot be written, the next start tries again.
        with contextlib.suppress(OSError):
            if known != self._loads:
                self._file.write(known)
                self._loads = known

    def _restore(
        self, model_id: str, candidates: Collection[str], already_logged: bool = False
    ) -> None:
        """Load a model on its recorded devices that are in `candidates`.

        If the model is not active yet, try again until it is, or until it is unloaded.
        """
        devices = [device for device in self.requested_devices(model_id) if device in candidates]
        if not (devices and self._store.has_model(model_id)):
            return
        try:
            spec = self.spec(model_id)
        except InferenceError as error:
            if not already_logged:
                _log.error("%s is loaded again once it is active. %s", model_id, error)
            retry = partial(self._restore, model_id, candidates, already_logged=True)
            asyncio.get_running_loop().call_later(_RESTORE_RETRY_S, retry)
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
                _log.info("Loading %s on %s, as LOAD MODEL asked", model_id, device)
            except InferenceError as error:
                _log.error("%s is not loaded on %s again. %s", model_id, device, error)
