"""The real engine and remote devices on a fake clock, behind a relay that is only bookkeeping."""

import pickle
from dataclasses import replace

from iotdb.ainode.core.inference.remote import messages
from iotdb.ainode.core.inference.remote.devices import RemoteDevices
from iotdb.ainode.core.inference.tuning.probe import DeviceInfo, Home

from .rig import FakePool, Rig
from .settings import GIB


class FakeMachine:
    def __init__(self, rig, name, gpus, cores, is_the_nodes):
        self._rig, self.name, self.id = rig, name, f"{name}-{len(rig.machines)}"
        self.pools, self.held_back = [], None
        self.devices = tuple(
            DeviceInfo(slot, "card", 16 * GIB, 16 * GIB, home=Home(name, slot, cores, is_the_nodes))
            for slot in [str(n) for n in range(gpus)] or ["cpu"]
        )
        self._beat()

    def cut_off(self):
        self.held_back = []

    def reconnect(self):
        late, self.held_back = self.held_back, None
        for news in late:
            self.say(news)

    def say(self, news):
        if self.held_back is not None:
            self.held_back.append(news)
        elif self._rig.relay:
            self._rig.relay.on_news(news)

    def _beat(self):
        self.say(messages.Beat(self.id, self.name, self.devices))
        self._rig.clock.call_at(self._rig.clock.now + messages.BEAT_S, self._beat)


class FakeRelay:
    def __init__(self, rig, on_news, on_exit):
        self._rig, self.on_news, self._on_exit, self._pools = rig, on_news, on_exit, {}

    def send(self, order):
        match order:
            case messages.Open(link=link):
                machine = self._rig.machines[order.machine]
                self._pools[link] = pool = FakePool(
                    self._rig,
                    lambda report: machine.say(messages.Pass(link, pickle.dumps(report))),
                    lambda how: machine.say(messages.Ended(link, how)),
                )
                machine.pools.append(pool)
            case messages.Pass():
                self._pools[order.link].send(pickle.loads(order.body))
            case messages.Close():
                self._pools[order.link].kill()

    def kill(self):
        self._rig.relay = None
        self._rig.clock.call_soon(self._on_exit, "signal 9")


class RemoteRig(Rig):
    def __init__(self, home, **keys):
        super().__init__(ray_address="127.0.0.1:6379", **keys)
        self.machines, self.joined, self.relay, self.relay_starts = {}, [], None, []
        settings = replace(self.settings, home=home)
        RemoteDevices(
            settings, self.clock, self._start, self.engine, self.events.append, self.joined.append
        )
        self.run()

    def add_machine(self, name, gpus=0, cores=8, is_the_nodes=False):
        machine = FakeMachine(self, name, gpus, cores, is_the_nodes)
        self.machines[machine.id] = machine
        return machine

    def _start(self, on_news, on_exit):
        self.relay_starts.append(self.clock.now)
        self.relay = FakeRelay(self, on_news, on_exit)
        return self.relay
