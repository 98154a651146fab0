"""Ray nodes on this machine, each in a network namespace of its own, joined by a bridge.

The benchmark and the tests use it, under scripts/loopback-only, so nothing has a way out. It needs
`ip` and `tc` from iproute2.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_PORT = 6379
_START_SECONDS = 90


def is_isolated() -> bool:
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


class _Namespace:
    """A new network namespace, which lasts until close(); or with `is_ours`, this process's."""

    def __init__(self, is_ours: bool = False) -> None:
        self._keeper, self.pid = None, os.getpid()
        if not is_ours:
            command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            self._keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self._keeper.stdout is not None
            self._keeper.stdout.readline()
            self.pid = self._keeper.pid
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def run(self, *commands: str) -> None:
        for command in commands:
            subprocess.run([*self.enter, *command.split()], check=True)

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.communicate()


class Node:
    """A host with one link to the bridge, and a `ray start` on it."""

    id: str

    def __init__(self, number: int, switch: _Namespace) -> None:
        self.ip, self._switch, self._port = f"10.77.0.{number}", switch, f"port{number}"
        self._host = _Namespace(is_ours=number == 1)
        self._ray: subprocess.Popen[bytes] | None = None
        switch.run(
            f"ip link add name {self._port} type veth peer name eth0 netns {self._host.pid}",
            f"ip link set {self._port} master bridge0 up",
        )
        self._host.run(
            f"ip address add {self.ip}/24 dev eth0", "ip link set eth0 up", "ip link set lo up"
        )

    @property
    def placed(self) -> dict[str, Any]:
        """The options that put a task or an actor here."""
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False)}

    def limit(self, bits_per_second: float | None) -> None:
        """Limits the link in each direction, or with None lifts the limit."""
        shape = "pfifo"
        if bits_per_second is not None:
            shape = f"tbf rate {bits_per_second:.0f}bit burst 256kb latency 20ms"
        self._host.run(f"tc qdisc replace dev eth0 root {shape}")
        self._switch.run(f"tc qdisc replace dev {self._port} root {shape}")

    @contextlib.contextmanager
    def unplugged(self) -> Iterator[None]:
        """Its packets vanish, and nobody is told."""
        self._switch.run(f"ip link set {self._port} nomaster")
        try:
            yield
        finally:
            self._switch.run(f"ip link set {self._port} master bridge0")

    @contextlib.contextmanager
    def cut_off_from(self, other: "Node") -> Iterator[None]:
        """The same, for its packets to that node alone."""
        self._host.run(f"ip neighbour replace {other.ip} lladdr 02:00:00:00:00:01 dev eth0")
        try:
            yield
        finally:
            self._host.run(f"ip neighbour delete {other.ip} dev eth0")

    def traffic(self) -> tuple[int, int]:
        """The bytes that it has sent and received."""
        lines = Path(f"/proc/{self._host.pid}/net/dev").read_text().splitlines()
        counts = next(line.split(":")[1].split() for line in lines if "eth0:" in line)
        return int(counts[8]), int(counts[0])

    def processes(self) -> list[psutil.Process]:
        """`ray start`, and all that it has started."""
        if self._ray is None or self._ray.poll() is not None:
            return []
        starter = psutil.Process(self._ray.pid)
        return [starter, *starter.children(recursive=True)]

    def start(self, flags: list[str], environment: Mapping[str, str]) -> None:
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags]
        # UCX would find that the nodes share a machine, and leave the network out.
        through_the_link = {"UCX_TLS": "tcp,cuda_copy", "UCX_NET_DEVICES": "eth0"}
        self._ray = subprocess.Popen(
            [*self._host.enter, "setpriv", "--pdeathsig=TERM", *command],
            env={**os.environ, **through_the_link, **environment},
            stdout=subprocess.DEVNULL,
        )

    def wait_for(self, has_started: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not has_started():
            if time.monotonic() > deadline or self._ray is None or self._ray.poll() is not None:
                raise RuntimeError(f"Ray did not start on {self.ip}")
            time.sleep(0.05)

    def kill(self) -> None:
        """Kills all of its processes. The host stays, and refuses connections."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if self._ray is not None:
            self._ray.wait()

    def close(self) -> None:
        self.kill()
        self._host.close()


class Testbed:
    """This process is on the first node, `head`, as Ray's driver."""

    __test__ = False

    def __init__(
        self, store_bytes: int, config: Mapping[str, Any], environment: Mapping[str, str]
    ) -> None:
        """`config` is Ray's system config, and `environment` is for every node."""
        if not is_isolated():
            raise RuntimeError("Ray listens on every interface; run under scripts/loopback-only")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # `ray start` makes none.
        self._flags = ["--num-cpus=1", f"--object-store-memory={store_bytes}"]
        self._environment = environment
        self._folder = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        self._switch = _Namespace()
        self._switch.run("ip link add name bridge0 type bridge", "ip link set bridge0 up")
        self.nodes: list[Node] = []
        flags = ["--head", f"--port={_PORT}", "--include-dashboard=false"]
        flags += [f"--temp-dir={self._folder.name}", f"--system-config={json.dumps(config)}"]
        self.head = self._start(flags, {})
        self.head.wait_for(Path(self._folder.name, "ray_current_cluster").exists)
        ray.init(f"{self.head.ip}:{_PORT}", _node_ip_address=self.head.ip)
        self.head.id = ray.get_runtime_context().get_node_id()

    def add(self, **environment: str) -> Node:
        """One at a time, since nodes that start together choose the same names for sockets."""

        def ids() -> dict[str, str]:
            return {each["NodeManagerAddress"]: each["NodeID"] for each in ray.nodes()}

        node = self._start([f"--address={self.head.ip}:{_PORT}"], environment)
        node.wait_for(lambda: node.ip in ids())
        node.id = ids()[node.ip]
        return node

    def close(self) -> None:
        ray.shutdown()
        for node in reversed(self.nodes):
            node.close()
        self._switch.run("ip link delete port1")
        self._switch.close()
        self._folder.cleanup()

    def _start(self, flags: list[str], environment: Mapping[str, str]) -> Node:
        self.nodes.append(node := Node(len(self.nodes) + 1, self._switch))
        flags = [*flags, *self._flags, f"--node-ip-address={node.ip}"]
        node.start(flags, {**self._environment, **environment})
        return node
