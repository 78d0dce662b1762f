"""Which devices run a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..api import InferenceError
from ..api.errors import LoadRefused
from .device import Device
from .model_queue import ModelQueue


def load(queue: ModelQueue, model_id: str, devices: Mapping[str, Device]) -> None:
    """On all of them or none, each under the name that it was asked for by. Raises LoadRefused."""
    for device in devices.values():
        device.require_room(queue)
    for name, device in devices.items():
        queue.unusable.pop(device.id, None)
        device.loaded[model_id, name] = queue
        device.add(queue)


def unload(queue: ModelQueue, leaving: Sequence[Device], devices: Sequence[Device]) -> None:
    others = (device for device in devices if device not in leaving)
    relieved = any(pool.staying for device in others for pool in device.pools_of(queue))
    for device in leaving:
        if queue not in device.loaded.values():
            device.retire(queue, relieved)


def start_on_demand(queue: ModelQueue, devices: Sequence[Device]) -> None:
    """On the GPU with the most room, else the next, else the CPU. Raises InferenceError."""
    reasons = [reason for _, reason in queue.unusable.values()]
    usable = [device for device in devices if device.id not in queue.unusable]
    if len(usable) > 1:
        usable.sort(key=lambda device: (device.id == "cpu", -device.room_bytes()))
    for device in usable:
        try:
            device.require_room(queue)
        except LoadRefused as refusal:
            reasons.append(str(refusal))
        else:
            device.add(queue)
            return
    raise InferenceError(" ".join(reasons))
