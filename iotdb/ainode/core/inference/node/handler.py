"""Routes each RPC to the code that answers it, and answers the management calls."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import psutil

from ..api import InferenceError
from ..api.errors import LoadRefused, UnknownDevice, UnknownModel, UnloadRefused, printable
from ..api.events import Listener, RequestsEnded
from ..engine.engine import Engine
from ..store.spec import ModelSpec
from ..store.store import ModelStore
from ..tuning.describe import describe_device_type
from ..tuning.settings import Settings
from ..wire import structs, tsblock
from ..wire.frame import is_fleet
from ..wire.structs import INFERENCE_CALLS, OK, ForecastRequest, Status, Struct
from .access import Access, NotPermitted
from .fleet.calls import FleetCalls
from .rpc.callers import Caller
from .rpc.memory import CallMemory
from .rpc.server import Cancel, Respond, error_status
from .serving import ServedModels
from .statements.calls import StatementCalls

_log = logging.getLogger(__name__)

# A request with more values takes long to decode, so it goes through the server's slow lane.
_HEAVY_VALUES = 100_000
# Anyone may make these calls. The other management calls need permission.
_READ_ONLY_CALLS = ("getAIHeartbeat", "showAIDevices", "showModels", "showLoadedModels")


class Handler:
    """Answers AINode's twelve RPCs. It runs on the event loop and never blocks it."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        store: ModelStore,
        memory: CallMemory,
        notify: Listener,
        leave_cluster: Callable[[], None],
        access: Access,
    ) -> None:
        self._access = access
        self._engine = engine
        self._store = store
        self._notify = notify
        self._leave_cluster = leave_cluster
        self._statements = StatementCalls(settings, engine, notify, memory, self._find_spec)
        self._fleets = FleetCalls(settings, engine, notify, memory)
        self.models = ServedModels(settings, engine, store)
        self._tasks: set[asyncio.Task[None]] = set()
        self._management: dict[str, Callable[[Any], Awaitable[Struct]]] = {
            "getAIHeartbeat": self._heartbeat,
            "showAIDevices": self._show_devices,
            "showModels": self._show_models,
            "showLoadedModels": self._show_loaded,
            "registerModel": self._register,
            "deleteModel": self._delete,
            "loadModel": self._load,
            "unloadModel": self._unload,
            "createTuningTask": self._tune,
            "stopAINode": self._stop,
        }
        # The first sample only sets the starting point for the next.
        psutil.cpu_percent()

    def handle(self, method: str, argument: Any, caller: Caller, respond: Respond) -> Cancel | None:
        """Start a call, and return a function that cancels it, if it is an inference call."""
        if method in INFERENCE_CALLS:
            return self._infer(argument, respond)
        task = asyncio.create_task(self._manage(method, argument, caller, respond))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return None

    def is_heavy(self, method: str, argument: Any) -> bool:
        """Return whether the call holds so many values that decoding it would delay others."""
        return method in INFERENCE_CALLS and tsblock.count_values(argument.block) > _HEAVY_VALUES

    def _infer(self, request: Any, respond: Respond) -> Cancel | None:
        try:
            if is_fleet(request.block) and isinstance(request, ForecastRequest):
                return self._fleets.serve(self._find_spec, request, respond)
            return self._statements.serve(request, respond)
        except InferenceError as error:
            if self._store.has_model(request.model_id):
                self._notify(RequestsEnded(request.model_id, error.outcome))
            raise

    async def _manage(self, method: str, argument: Any, caller: Caller, respond: Respond) -> None:
        try:
            if method not in _READ_ONLY_CALLS:
                await self._authorize(method, argument, caller)
            reply = await self._management[method](argument)
        except Exception as error:
            reply = structs.failure(method, error_status(error))
        respond(reply)

    async def _authorize(self, method: str, argument: Any, caller: Caller) -> None:
        """Log who asks for a change, and raise NotPermitted if they may not make it."""
        model_id = getattr(argument, "model_id", "")
        change = f"{method} {printable(model_id)}" if model_id else method
        try:
            await self._access.require_manager(caller)
        except NotPermitted as refusal:
            _log.warning("Refused %s: %s", change, refusal)
            raise
        _log.info("%s asks for %s", caller, change)

    async def _heartbeat(self, request: structs.HeartbeatRequest) -> Struct:
        reply = structs.HeartbeatReply(request.timestamp)
        if request.sample_load:
            disk = psutil.disk_usage("/")
            memory = psutil.virtual_memory()
            # CPU use since the previous sample, which takes no time to measure.
            cpu_percent = psutil.cpu_percent()
            reply.load = structs.LoadSample(
                cpu_percent, memory.percent, disk.percent, disk.free / 2**30
            )
        return reply

    async def _show_devices(self, _: object) -> Struct:
        devices = self._engine.devices()
        kinds = {
            device_id: describe_device_type(budget.device) for device_id, budget in devices.items()
        }
        return structs.DevicesReply(Status(), kinds)

    async def _show_models(self, request: structs.ModelRequest) -> Struct:
        rows = [row for row in self._store.rows() if request.model_id in ("", row.model_id)]
        # A loaded model is served from a private copy, so it is active even if its folder is gone.
        in_use = self._engine.spec_in_use
        return structs.ModelsReply(
            Status(),
            [row.model_id for row in rows],
            {row.model_id: row.model_type for row in rows},
            {row.model_id: row.category for row in rows},
            {row.model_id: "active" if in_use(row.model_id) else row.state for row in rows},
        )

    async def _show_loaded(self, request: structs.DevicesRequest) -> Struct:
        devices = self._check_devices(request.devices) or list(self._engine.devices())
        loaded = {device_id: self._engine.loaded_models(device_id) for device_id in devices}
        return structs.LoadedReply(Status(), loaded)

    async def _load(self, request: structs.PlacementRequest) -> Struct:
        devices = self._check_placement(request, LoadRefused)
        try:
            await self.models.load(request.model_id, devices)
        except InferenceError as error:
            _log.error("LOAD MODEL %s is refused. %s", request.model_id, error)
            raise LoadRefused(str(error)) from None
        return Status(OK, "The model is loading. SHOW LOADED MODELS lists it once it serves.")

    async def _unload(self, request: structs.PlacementRequest) -> Struct:
        # A disconnected device may be named too, or it would load the model again when it returned.
        requested = self.models.requested_devices(request.model_id)
        devices = self._check_placement(request, UnloadRefused, requested)
        await self.models.unload(request.model_id, devices)
        return Status(OK, "The model unloads once it has answered its open requests.")

    async def _register(self, request: structs.RegisterRequest) -> Struct:
        await self.models.create(request.model_id, request.uri)
        return structs.RegisterReply(Status())

    async def _delete(self, request: structs.ModelRequest) -> Struct:
        await self.models.drop(request.model_id)
        return Status()

    async def _tune(self, _: object) -> Struct:
        raise InferenceError(
            "This AINode does not fine-tune models. Fine-tune a copy elsewhere, and register its "
            "folder with CREATE MODEL."
        )

    async def _stop(self, _: object) -> Struct:
        self._leave_cluster()
        return Status(OK, "AINode is stopping.")

    def _find_spec(self, model_id: str) -> ModelSpec:
        self._require_known(model_id)
        return self.models.spec(model_id)

    def _require_known(self, model_id: str) -> None:
        if not self._store.has_model(model_id):
            raise UnknownModel(model_id)

    def _check_placement(
        self,
        request: structs.PlacementRequest,
        refusal: type[InferenceError],
        absent: Sequence[str] = (),
    ) -> list[str]:
        """Return the devices of a LOAD or UNLOAD request, after checking them and the model."""
        self._require_known(request.model_id)
        if len(set(request.devices)) < len(request.devices):
            # IoTDB's own tests match this text.
            raise refusal("Device ID list contains duplicate entries.")
        return self._check_devices(request.devices, absent)

    def _check_devices(self, device_ids: Sequence[str], absent: Sequence[str] = ()) -> list[str]:
        """Return the ids. Raises UnknownDevice for one that is neither attached nor `absent`."""
        known = {*self._engine.devices(), *absent}
        for device_id in device_ids:
            if device_id not in known:
                raise UnknownDevice(device_id)
        return list(device_ids)
