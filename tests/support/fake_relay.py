"""The real engine and remote devices on a fake clock, behind a relay that is only bookkeeping."""

import pickle
from dataclasses import replace

from iotdb.ainode.core.inference.remote import messages
from iotdb.ainode.core.inference.remote.devices import RemoteDevices
from iotdb.ainode.core.inference.tuning.probe import DeviceInfo, RemoteLocation

from .rig import FakePool, Rig
from .settings import GIB


class FakeMachine:
    def __init__(self, rig, name, gpus, cores, is_node_machine):
        self._rig = rig
        self.name = name
        self.id = f"{name}-{len(rig.machines)}"
        self.pools = []
        self.held_back = None
        self.devices = tuple(
            DeviceInfo(
                slot,
                "card",
                16 * GIB,
                16 * GIB,
                remote_location=RemoteLocation(name, slot, cores, is_node_machine),
            )
            for slot in [str(n) for n in range(gpus)] or ["cpu"]
        )
        self._beat()

    def cut_off(self):
        self.held_back = []

    def reconnect(self):
        late, self.held_back = self.held_back, None
        for message in late:
            self.say(message)

    def say(self, message):
        if self.held_back is not None:
            self.held_back.append(message)
        elif self._rig.relay:
            self._rig.relay.on_message(message)

    def _beat(self):
        self.say(messages.Heartbeat(self.id, self.name, self.devices))
        self._rig.clock.call_at(self._rig.clock.now + messages.HEARTBEAT_S, self._beat)


class FakeRelay:
    def __init__(self, rig, on_message, on_exit):
        self._rig = rig
        self.on_message = on_message
        self._on_exit = on_exit
        self._pools = {}

    def send(self, message):
        match message:
            case messages.OpenPool(link=link):
                machine = self._rig.machines[message.machine]
                self._pools[link] = pool = FakePool(
                    self._rig,
                    lambda report: machine.say(messages.PoolMessage(link, pickle.dumps(report))),
                    lambda how: machine.say(messages.PoolExited(link, how)),
                )
                machine.pools.append(pool)
            case messages.PoolMessage():
                self._pools[message.link].send(pickle.loads(message.body))
            case messages.ClosePool():
                self._pools[message.link].kill()

    def kill(self):
        self._rig.relay = None
        self._rig.clock.call_soon(self._on_exit, "signal 9")


class RemoteRig(Rig):
    def __init__(self, home, **keys):
        super().__init__(ray_address="127.0.0.1:6379", **keys)
        self.machines = {}
        self.joined = []
        self.relay = None
        self.relay_starts = []
        settings = replace(self.settings, home=home)
        RemoteDevices(
            settings, self.clock, self._start, self.engine, self.events.append, self.joined.append
        )
        self.run()

    def add_machine(self, name, gpus=0, cores=8, is_node_machine=False):
        machine = FakeMachine(self, name, gpus, cores, is_node_machine)
        self.machines[machine.id] = machine
        return machine

    def _start(self, on_message, on_exit):
        self.relay_starts.append(self.clock.now)
        self.relay = FakeRelay(self, on_message, on_exit)
        return self.relay
