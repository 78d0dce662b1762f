"""The service's messages, by field id. The IoTDB client on PyPI ships no stubs for AINode."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, dataclass_transform

from thrift.protocol.TBase import TBase
from thrift.Thrift import TType

OK = 200

_Kind = tuple[int, Any]
_TEXT, _BYTES = (TType.STRING, "UTF8"), (TType.STRING, "BINARY")
_BOOL, _I32, _I64, _DOUBLE = ((t, None) for t in (TType.BOOL, TType.I32, TType.I64, TType.DOUBLE))


def _list(item: _Kind) -> _Kind:
    return TType.LIST, (*item, False)


def _map(value: _Kind) -> _Kind:
    return TType.MAP, (*_TEXT, *value, False)


def _at(field_id: int, kind: _Kind, default: Any = None) -> Any:
    return field(default=default, metadata={"wire": (field_id, kind)})


@dataclass_transform()
class Struct(TBase):
    """A subclass is a dataclass, whose fields give Thrift its spec."""

    thrift_spec: ClassVar[tuple[Any, ...]]

    def __init_subclass__(cls) -> None:
        spec = {}
        for member in fields(dataclass(cls)):
            field_id, (thrift_type, arguments) = member.metadata["wire"]
            spec[field_id] = field_id, thrift_type, member.name, arguments, None
        cls.thrift_spec = tuple(map(spec.get, range(max(spec, default=0) + 1)))

    @classmethod
    def kind(cls) -> _Kind:
        return TType.STRUCT, [cls, cls.thrift_spec]


class Status(Struct):
    code: int = _at(1, _I32, OK)
    message: str | None = _at(2, _TEXT)


class Ignored(Struct):
    """An argument that we do not read, or that the call does not have."""


class ForecastRequest(Struct):
    model_id: str = _at(1, _TEXT, "")
    block: bytes = _at(2, _BYTES, b"")
    horizon: int = _at(3, _I32, 0)
    history_covariates: str | None = _at(4, _TEXT)
    future_covariates: str | None = _at(5, _TEXT)
    options: dict[str, str] | None = _at(7, _map(_TEXT))


class InferenceRequest(Struct):
    model_id: str = _at(1, _TEXT, "")
    block: bytes = _at(2, _BYTES, b"")
    attributes: dict[str, str] | None = _at(3, _map(_TEXT))


class BlocksReply(Struct):
    status: Status = _at(1, Status.kind())
    blocks: list[bytes] = _at(2, _list(_BYTES), ())


class HeartbeatRequest(Struct):
    timestamp: int = _at(1, _I64, 0)
    sample_load: bool = _at(2, _BOOL, False)


class LoadSample(Struct):
    cpu_percent: float = _at(1, _DOUBLE)
    memory_percent: float = _at(2, _DOUBLE)
    disk_percent: float = _at(3, _DOUBLE)
    free_disk_gib: float = _at(4, _DOUBLE)


class HeartbeatReply(Struct):
    timestamp: int = _at(1, _I64, 0)
    state: str = _at(2, _TEXT, "Running")
    load: LoadSample | None = _at(4, LoadSample.kind())


class ModelRequest(Struct):
    model_id: str = _at(1, _TEXT, "")


class RegisterRequest(Struct):
    model_id: str = _at(1, _TEXT, "")
    uri: str = _at(2, _TEXT, "")


class RegisterReply(Struct):
    status: Status = _at(1, Status.kind())


class ModelsReply(Struct):
    status: Status = _at(1, Status.kind())
    model_ids: list[str] | None = _at(2, _list(_TEXT))
    types: dict[str, str] | None = _at(3, _map(_TEXT))
    categories: dict[str, str] | None = _at(4, _map(_TEXT))
    states: dict[str, str] | None = _at(5, _map(_TEXT))


class PlacementRequest(Struct):
    model_id: str = _at(1, _TEXT, "")
    devices: list[str] = _at(2, _list(_TEXT), ())


class DevicesRequest(Struct):
    devices: list[str] = _at(1, _list(_TEXT), ())


class LoadedReply(Struct):
    status: Status = _at(1, Status.kind())
    by_device: dict[str, dict[str, int]] | None = _at(2, _map(_map(_I32)))


class DevicesReply(Struct):
    status: Status = _at(1, Status.kind())
    types: dict[str, str] | None = _at(2, _map(_TEXT))


CALLS: dict[str, tuple[type[Struct], type[Struct]]] = {
    "forecast": (ForecastRequest, BlocksReply),
    "inference": (InferenceRequest, BlocksReply),
    "getAIHeartbeat": (HeartbeatRequest, HeartbeatReply),
    "showAIDevices": (Ignored, DevicesReply),
    "showModels": (ModelRequest, ModelsReply),
    "showLoadedModels": (DevicesRequest, LoadedReply),
    "loadModel": (PlacementRequest, Status),
    "unloadModel": (PlacementRequest, Status),
    "registerModel": (RegisterRequest, RegisterReply),
    "deleteModel": (ModelRequest, Status),
    "createTuningTask": (Ignored, Status),
    "stopAINode": (Ignored, Status),
}
"""Each call's argument and reply."""
INFERENCE_CALLS = ("forecast", "inference")


def failure(method: str, status: Status) -> Struct:
    """The call's reply, with the fields that IoTDB requires even of a failure."""
    reply = CALLS[method][1]
    if reply is Status:
        return status
    if reply is HeartbeatReply:
        return HeartbeatReply()
    return reply(status, {}) if reply in (LoadedReply, DevicesReply) else reply(status)
