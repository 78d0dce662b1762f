from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import psutil

from ..api import InferenceError, InvalidRequest
from ..api.call import Call, Reply, Result
from ..api.errors import LoadRefused, UnknownDevice, UnknownModel, UnloadRefused, printable
from ..api.events import Listener, RequestsEnded
from ..api.options import whole
from ..engine.engine import Engine
from ..engine.options import find_option, without
from ..store.spec import ModelSpec
from ..store.store import ModelStore
from ..tuning import keys
from ..tuning.describe import kind_text
from ..tuning.settings import Settings
from ..wire import structs, tsblock
from ..wire.frame import is_fleet
from ..wire.structs import INFERENCE_CALLS, OK, ForecastRequest, InferenceRequest, Status, Struct
from .fleet.calls import FleetCalls
from .rpc.memory import SLICE_BYTES, CallMemory
from .rpc.server import Cancel, Respond, status_of
from .serving import ServedModels

_log = logging.getLogger(__name__)

_HORIZON, _DEFAULT_HORIZON = "outputLength", 96
_HEAVY_VALUES = 100_000
_ANSWERED = Status()


class Handler:
    """AINode's twelve calls, for either host. Runs on the event loop and never blocks it."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        store: ModelStore,
        memory: CallMemory,
        notify: Listener,
        leave_cluster: Callable[[], None],
    ) -> None:
        self._engine, self._store, self._memory = engine, store, memory
        self._max_horizon: int = settings[keys.MAX_HORIZON]
        self._notify, self._leave_cluster = notify, leave_cluster
        self._fleets = FleetCalls(settings, engine, notify, memory)
        self.served = ServedModels(settings, engine, store)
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
        psutil.cpu_percent()

    def handle(self, method: str, argument: Any, respond: Respond) -> Cancel | None:
        if method in INFERENCE_CALLS:
            return self._infer(argument, respond)
        self._tasks.add(task := asyncio.create_task(self._manage(method, argument, respond)))
        task.add_done_callback(self._tasks.discard)
        return None

    def is_heavy(self, method: str, argument: Any) -> bool:
        return method in INFERENCE_CALLS and tsblock.values_in(argument.block) > _HEAVY_VALUES

    def _infer(self, request: Any, respond: Respond) -> Cancel | None:
        model_id = request.model_id
        try:
            if is_fleet(request.block) and isinstance(request, ForecastRequest):
                return self._fleets.serve(self._spec, request, respond)
            spec = self._spec(model_id)
            call, length = _read_call(request)
            labels_rows = spec.readings[0].labels_rows
            rows = call.points[0] if labels_rows else call.horizons[0]
            release = None
            if (row_bytes := 8 + 8 * len(call.values)) * rows > SLICE_BYTES:
                # The answer, in big-endian, and as a TsBlock. A horizon too long is refused later.
                rows = rows if labels_rows else min(rows, self._max_horizon)
                release = self._memory.reserve(3 * row_bytes * rows)
        except InferenceError as error:
            if self._store.knows(model_id):
                self._notify(RequestsEnded(model_id, error.outcome))
            raise
        # A detector labels every row, but IoTDB insists on a length that the statement has set.
        reply = partial(_reply, respond, length if labels_rows else None)
        if release:
            return _submit_and_release(partial(self._engine.submit, spec, call), reply, release)
        return self._engine.submit(spec, call, reply)

    async def _manage(self, method: str, argument: Any, respond: Respond) -> None:
        try:
            reply = await self._management[method](argument)
        except Exception as error:
            reply = structs.failure(method, status_of(error))
        respond(reply)

    async def _heartbeat(self, request: structs.HeartbeatRequest) -> Struct:
        reply = structs.HeartbeatReply(request.timestamp)
        if request.sample_load:
            disk, memory = psutil.disk_usage("/"), psutil.virtual_memory()
            # CPU use since the previous sample, which takes no time to measure.
            cpu_percent = psutil.cpu_percent()
            reply.load = structs.LoadSample(
                cpu_percent, memory.percent, disk.percent, disk.free / 2**30
            )
        return reply

    async def _show_devices(self, _: object) -> Struct:
        kinds = {n: kind_text(limits.device) for n, limits in self._engine.devices().items()}
        return structs.DevicesReply(Status(), kinds)

    async def _show_models(self, request: structs.ModelRequest) -> Struct:
        rows = [row for row in self._store.rows() if request.model_id in ("", row.model_id)]
        # A model serves on from its pools' copy, whatever has become of its folder.
        in_use = self._engine.spec_in_use
        return structs.ModelsReply(
            Status(),
            [row.model_id for row in rows],
            {row.model_id: row.model_type for row in rows},
            {row.model_id: row.category for row in rows},
            {row.model_id: "active" if in_use(row.model_id) else row.state for row in rows},
        )

    async def _show_loaded(self, request: structs.DevicesRequest) -> Struct:
        devices = self._devices(request.devices) or list(self._engine.devices())
        return structs.LoadedReply(Status(), {d: self._engine.loaded_models(d) for d in devices})

    async def _load(self, request: structs.PlacementRequest) -> Struct:
        devices = self._placement(request, LoadRefused)
        try:
            await self.served.load(request.model_id, devices)
        except InferenceError as error:
            _log.error("LOAD MODEL %s is refused. %s", request.model_id, error)
            raise LoadRefused(str(error)) from None
        return Status(OK, "The model is loading. SHOW LOADED MODELS lists it once it serves.")

    async def _unload(self, request: structs.PlacementRequest) -> Struct:
        # A device that is away would take the model again when it returned.
        remembered = self.served.devices_of(request.model_id)
        devices = self._placement(request, UnloadRefused, remembered)
        await self.served.unload(request.model_id, devices)
        return Status(OK, "The model unloads once it has answered what it was given.")

    async def _register(self, request: structs.RegisterRequest) -> Struct:
        await self.served.create(request.model_id, request.uri)
        return structs.RegisterReply(Status())

    async def _delete(self, request: structs.ModelRequest) -> Struct:
        await self.served.drop(request.model_id)
        return Status()

    async def _tune(self, _: object) -> Struct:
        raise InferenceError("This AINode does not fine-tune models.")

    async def _stop(self, _: object) -> Struct:
        self._leave_cluster()
        return Status(OK, "AINode is stopping.")

    def _spec(self, model_id: str) -> ModelSpec:
        self._require_known(model_id)
        return self.served.spec(model_id)

    def _require_known(self, model_id: str) -> None:
        if not self._store.knows(model_id):
            raise UnknownModel(model_id)

    def _placement(
        self,
        request: structs.PlacementRequest,
        refusal: type[InferenceError],
        absent: Sequence[str] = (),
    ) -> list[str]:
        self._require_known(request.model_id)
        if len(set(request.devices)) < len(request.devices):
            # IoTDB's own tests match this text.
            raise refusal("Device ID list contains duplicate entries.")
        return self._devices(request.devices, absent)

    def _devices(self, device_ids: Sequence[str], absent: Sequence[str] = ()) -> list[str]:
        known = {*self._engine.devices(), *absent}
        for device_id in device_ids:
            if device_id not in known:
                raise UnknownDevice(device_id)
        return list(device_ids)


def _read_call(request: ForecastRequest | InferenceRequest) -> tuple[Call, int | None]:
    """With the length that the statement has set, if it has."""
    length: int | None
    if isinstance(request, ForecastRequest):
        if request.history_covariates or request.future_covariates:
            raise InvalidRequest("Covariates are not supported.")
        options, length = request.options or {}, request.horizon
    else:
        attributes = request.attributes or {}
        options, text = without(attributes, _HORIZON), find_option(attributes, _HORIZON)
        try:
            length = None if text is None else whole(-(2**63), 2**63)(text)
        except ValueError:
            message = f"{_HORIZON} must be a whole number, not '{printable(text or '')}'."
            raise InvalidRequest(message) from None
    horizon = _DEFAULT_HORIZON if length is None else length
    return Call.single(request.model_id, tsblock.decode(request.block), horizon, options), length


def _submit_and_release(
    submit: Callable[[Reply], Cancel | None], reply: Reply, release: Callable[[], None]
) -> Cancel:
    """Releases when the call ends, in whichever way."""

    def replied(result: Result) -> None:
        release()
        reply(result)

    def cancelled() -> None:
        release()
        if cancel:
            cancel()

    try:
        cancel = submit(replied)
    except Exception:
        release()
        raise
    return cancelled


def _reply(respond: Respond, most_rows: int | None, result: Result) -> None:
    if isinstance(result, InferenceError):
        respond(structs.BlocksReply(status_of(result)))
    elif result.failures:
        respond(structs.BlocksReply(status_of(result.failures[0])))
    else:
        values = result.values if most_rows is None else result.values[:, :most_rows]
        respond(structs.BlocksReply(_ANSWERED, [tsblock.encode(values)]))
