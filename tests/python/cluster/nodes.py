import functools
import gc
import os
import time
from pathlib import Path

import ray
from helpers import ROOT
from testbed import Testbed

import bufsrv
from bufsrv._ray import refs
from bufsrv._ray.cluster import find_agent

# So that a dead node is noticed in a second or two.
IMPATIENT = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_failure_threshold": 5,
}


@ray.remote(num_cpus=0)
class Worker:
    def run(self, function, *arguments):
        return function(*arguments)


class Node:
    def __init__(self, host):
        self.host, self.id, self.placed = host, host.id, host.placed
        self.workers = []

    @functools.cached_property
    def address(self):
        return self.run(lambda: refs.connect().address)

    def new_worker(self):
        return Worker.options(**self.placed).remote()

    def worker(self, index=0):
        while len(self.workers) <= index:
            self.workers.append(self.new_worker())
        return self.workers[index]

    def run(self, function, *arguments):
        return run(self.worker(), function, *arguments)

    def client(self):
        """The nodes share a machine, so a test can look into any node's daemon."""
        return bufsrv.connect(self.address)

    def used_bytes(self):
        return self.client().stats().used_bytes

    def daemon_pid(self):
        return int(Path(self.address, "daemon.pid").read_text())

    def in_agent(self, function):
        assert self.address  # which has started it
        return in_agent(self, function)

    def agent_pid(self):
        return self.in_agent(lambda _: os.getpid())


def in_agent(node, function):
    call = find_agent(node.id).__ray_call__
    return ray.get(call.remote(function), timeout=60)


def run(worker, function, *arguments):
    try:
        return ray.get(worker.run.remote(function, *arguments), timeout=100)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


def python_path():
    """A worker that gets a test's function must be able to import its module."""
    tests = [Path(__file__).parent, ROOT / "tests/python/support", ROOT / "bench"]
    return ":".join(map(str, filter(None, [*tests, os.environ.get("PYTHONPATH")])))


class Nodes:
    def __init__(self):
        environment = {
            "BUFSRV_ADDRESS": "",
            "BUFSRV_RAY_IDLE_SECONDS": "inf",
            "PYTHONPATH": python_path(),
        }
        self.testbed = Testbed(200 << 20, IMPATIENT, environment)
        self.all = [Node(self.testbed.head)]
        self.here, self.there = self.all[0], self.add()

    def add(self, **environment):
        self.all.append(Node(self.testbed.add(**environment)))
        return self.all[-1]

    def kill(self, node):
        self.all.remove(node)
        node.host.kill()

    def assert_all_freed(self):
        def remains(node):
            gc.collect()
            for each in self.all:
                each.run(gc.collect)
            items = node.in_agent(lambda agent: [repr(item) for item in agent._items.values()])
            return items or node.client().stats().buffers

        deadline = time.monotonic() + 40
        for node in self.all:
            while left := remains(node):
                assert time.monotonic() < deadline, f"node {self.all.index(node)} has {left}"
