"""Which devices run a model."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence

from ..api import InferenceError
from ..api.errors import LoadRefused
from .device import Device
from .model_queue import ModelQueue

_log = logging.getLogger(__name__)

SPREAD_AFTER_S = 5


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
    """On the GPU with the most room, else the next, else the CPU, else on another machine.

    Raises InferenceError.
    """
    reasons = [reason for _, reason in queue.unusable.values()]
    usable = [device for device in devices if device.id not in queue.unusable]
    if len(usable) > 1:
        usable.sort(key=lambda device: (device.remote, device.id == "cpu", -device.room_bytes()))
    for device in usable:
        try:
            device.require_room(queue)
        except LoadRefused as refusal:
            reasons.append(str(refusal))
        else:
            device.add(queue)
            return
    raise InferenceError(" ".join(reasons))


def spread(queue: ModelQueue, devices: Sequence[Device], now_s: float) -> bool:
    """A model that LOAD MODEL has not placed takes other machines' spare room behind a backlog.

    Returns whether it took any.
    """
    serving = any(pool.serving for device in devices for pool in device.pools_of(queue))
    if queue.best_priority is None or not serving:
        queue.backed_up_s = math.inf
        return False
    queue.backed_up_s = min(queue.backed_up_s, now_s)
    if now_s < queue.backed_up_s + SPREAD_AFTER_S:
        return False
    queue.backed_up_s = now_s
    if any(queue in device.loaded.values() for device in devices):
        return False
    idle = (d for d in devices if d.takes_overflow and not d.pools_of(queue))
    taken = [d for d in idle if d.id not in queue.unusable and d.has_spare_room(queue)]
    for device in taken:
        device.add(queue)
    if taken:
        ids = ", ".join(device.id for device in taken)
        _log.info("%s has a backlog, so it also starts on %s", queue.name, ids)
    return bool(taken)
