import contextlib
import functools
import gc
import os
import signal
import time
from pathlib import Path
from unittest import mock

import psutil
import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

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
    def __init__(self, process):
        self.process, self.id = process, process.node_id
        self.placed = {"scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False)}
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
        return ray.get(find_agent(self.id).__ray_call__.remote(function), timeout=60)

    def agent_pid(self):
        return self.in_agent(lambda _: os.getpid())


def run(worker, function, *arguments):
    try:
        return ray.get(worker.run.remote(function, *arguments), timeout=100)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


class Nodes:
    def __init__(self):
        self.cluster, self.all = Cluster(shutdown_at_exit=True), []
        self.here = self.add(_system_config=IMPATIENT, include_dashboard=False)
        ray.init(address=self.cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        self.there = self.add()

    def add(self, address="", **options):
        # A worker that gets a test's function must be able to import its module.
        folder = Path(__file__).parent
        path = [
            str(folder),
            str(folder.parent / "support"),
            *filter(None, [os.environ.get("PYTHONPATH")]),
        ]
        with mock.patch.dict(os.environ, BUFSRV_ADDRESS=address, PYTHONPATH=":".join(path)):
            node = self.cluster.add_node(
                num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=200 << 20, **options
            )
        self.all.append(Node(node))
        return self.all[-1]

    def kill(self, node):
        """As a power cut would: the raylet and all that it has started."""
        raylet = psutil.Process(node.process.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        self.remove(node)

    def remove(self, node):
        self.all.remove(node)
        self.cluster.remove_node(node.process, allow_graceful=False)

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
