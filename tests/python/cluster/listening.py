"""Prints where NIXL listens, in a cluster of its own. Each node has eth0 and loopback.

Each argument is a node's UCX_NET_DEVICES. Run it in a new network namespace.
"""

import json
import subprocess
import sys

from nodes import Node, python_path
from probes import check_pattern, count_transfers, make
from testbed import Testbed


def listeners(node):
    """The address of each port on which that node's agent listens."""
    command = ["ss", "--no-header", "--listening", "--numeric", "--tcp", "--udp", "--processes"]
    owner = f"pid={node.agent_pid()},"
    lines = node.run(subprocess.check_output, command).decode().splitlines()
    return {line.split()[4] for line in lines if owner in line}


def observe(testbed, source, devices):
    node = Node(testbed.add(UCX_NET_DEVICES=devices))
    rays, by_ray = listeners(node), count_transfers(source)
    assert node.run(check_pattern, make(size=8 << 20)) == "cpu"
    hosts = {address.rsplit(":", 1)[0] for address in listeners(node) - rays}
    return {"listens at": sorted(hosts), "mover": "ray" if by_ray() else "nixl"}


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    environment = {"BUFSRV_ADDRESS": "", "BUFSRV_RAY_MOVER": "nixl", "PYTHONPATH": python_path()}
    testbed = Testbed(200 << 20, {}, environment)
    try:
        seen = [observe(testbed, Node(testbed.head), devices) for devices in sys.argv[1:]]
    finally:
        testbed.close()
    print("seen:", json.dumps(seen))
