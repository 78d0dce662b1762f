"""A node, a Ray head beside it, and Ray workers that share neither its network nor its disk."""

import contextlib
import signal

import psutil
import pytest

from ainode_batching._errors import CommandError

from .model_folders import call
from .network import Namespaces
from .nodes import eventually
from .ray_cluster import LocalRay


class Machines:
    def __init__(self, home, network, ray):
        self.home = home
        self.network = network
        self.ray = ray
        self.properties = {"ain_inference_ray_address": ray.address}

    def add_worker(self, name, env=None):
        network = self.network
        self.ray.add_worker(name, 1, network.ips[name], network.on(name, self.home), env)

    def pools(self, name):
        tree = self.ray.processes[name].process_tree()
        return [process for process in tree if _title(process).startswith("ray::PoolActor")]

    @contextlib.contextmanager
    def frozen(self, processes):
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def machines(home, *names):
    """Yield the machines, with this thread on the node's. Ray is not started yet."""
    with contextlib.ExitStack() as stack:
        try:
            network = stack.enter_context(Namespaces(*names))
        except CommandError as error:
            pytest.skip(str(error))
        stack.enter_context(network.entered())
        yield Machines(home, network, stack.enter_context(LocalRay(network.ips["node"])))


def devices(node):
    return call(node, "showAIDevices").types


def id_of(node, name):
    """Wait until that worker has joined, and return its device id."""

    def matching_ids():
        return [device for device, kind in devices(node).items() if kind == f"cpu on {name}"]

    return eventually(matching_ids, 180)[0]


def _title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""
