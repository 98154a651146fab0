"""bufsrv.ray beside ray.put and ray.get, on two Ray nodes on this machine.

    scripts/loopback-only python bench/cluster.py

A transfer is timed from the sender's array until four workers on the other node have read a byte
of each page. With a GPU it is also timed from GPU to GPU.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import ray
import torch
from ray.cluster_utils import Cluster

import bufsrv.ray
from common import hardware, micros, samples, table, verdict

GIB, MIB = 1 << 30, 1 << 20
ROUNDS = 5


class Reader:
    def plain(self, boxed: list[Any], device: str) -> int:
        array = ray.get(boxed[0])
        return touch(array if device == "cpu" else torch.tensor(array, device=device))

    def shared(self, ref: bufsrv.ray.Ref, device: str) -> int:
        return touch(
            bufsrv.ray.fetch(ref).numpy() if device == "cpu" else bufsrv.ray.fetch(ref).torch()
        )

    def fetch_seconds(self, ref: bufsrv.ray.Ref, count: int) -> list[float]:
        time.sleep(0.01)  # The ref's own message to its origin is not part of a fetch.
        start = time.perf_counter()
        bufsrv.ray.fetch(ref)
        return [time.perf_counter() - start, *samples(lambda: bufsrv.ray.fetch(ref), count)]

    def used_bytes(self) -> int:
        return bufsrv.ray.connect().stats().used_bytes


def touch(array: Any) -> int:
    return int(array[::4096].sum())


def settle(readers: list[Any]) -> None:
    """Lets both sides free the last round's memory."""
    while bufsrv.ray.connect().stats().used_bytes or ray.get(readers[0].used_bytes.remote()):
        time.sleep(0.01)
    time.sleep(1.5)


def compare_transfer(readers: list[Any], device: str) -> None:
    array = np.random.default_rng(0).integers(0, 256, GIB, dtype=np.uint8)
    source = array if device == "cpu" else torch.from_numpy(array).to(device)
    client, expected, copies = bufsrv.ray.connect(), [touch(array)] * 4, []

    def plain() -> Any:
        ref = ray.put(source if isinstance(source, np.ndarray) else source.cpu().numpy())
        assert ray.get([each.plain.remote([ref], device) for each in readers]) == expected
        return ref

    def shared() -> Any:
        ref = bufsrv.ray.share(client.put(source, device=device))
        assert ray.get([each.shared.remote(ref, device) for each in readers]) == expected
        return ref

    times: dict[Callable[[], Any], list[float]] = {plain: [], shared: []}
    # Each route's rounds run together, since both keep freed pages for a few seconds.
    for route in [plain] * (1 + ROUNDS) + [shared] * (1 + ROUNDS):
        start = time.perf_counter()
        ref = route()
        times[route].append(time.perf_counter() - start)
        copies.append(ray.get(readers[0].used_bytes.remote()) / GIB)
        del ref
        settle(readers)
    theirs, ours = (statistics.median(each[1:]) for each in times.values())
    rows = [
        [label, f"{a:.2f} s", f"{b:.2f} s", f"{a / b:.2f}x"]
        for label, a, b in (("first", times[shared][0], times[plain][0]), ("later", ours, theirs))
    ]
    print(table([f"1 GiB on {device}", "bufsrv", "`ray.put`", "time taken"], rows))
    verdict("it takes at most 1.3x as long", ours <= 1.3 * theirs)
    verdict(f"it leaves one copy there ({max(copies):.2f})", max(copies) == 1)


def repeat_fetch(readers: list[Any], device: str) -> None:
    rows, medians = [], []
    for label, size in (("4 KiB", 4096), ("1 GiB", GIB)):
        firsts = []
        for _ in range(3):
            ref = bufsrv.ray.share(bufsrv.ray.connect().zeros(size, "uint8", device))
            _, *again = ray.get(readers[0].fetch_seconds.remote(ref, 1000))
            firsts += [ray.get(each.fetch_seconds.remote(ref, 1))[0] for each in readers[1:]]
            del ref
            settle(readers)
        medians += [statistics.median(again), statistics.median(firsts)]
        rows.append([label, *map(micros, medians[-2:])])
    print(table([f"`fetch` again, on {device}", "in the same worker", "in another"], rows))
    verdict("a repeated fetch takes under 1 ms", max(medians) < 1e-3)


def host_memory(cluster: Cluster, readers: list[Any], device: str) -> None:
    """How far each node's agent and raylet grow, the object store included.

    The buffers are left out, and so is the CUDA context that an agent's first transfer makes.
    """

    def size(raylet: psutil.Process) -> int:
        agents = [each for each in raylet.children() if each.cmdline()[0].startswith("ray::Agent")]
        grown = raylet.memory_info().rss
        for agent in agents:
            maps = agent.memory_maps()
            grown += sum(each.rss for each in maps if "memfd:bufsrv" not in each.path)
        return int(grown)

    nodes = [cluster.head_node, *cluster.worker_nodes]
    raylets = [psutil.Process(node.all_processes["raylet"][0].process.pid) for node in nodes]
    small = bufsrv.ray.share(bufsrv.ray.connect().zeros(1, "uint8", device))
    ray.get(readers[0].fetch_seconds.remote(small, 1))
    refs = [bufsrv.ray.share(bufsrv.ray.connect().zeros(GIB, "uint8", device)) for _ in readers]
    before = peaks = [size(each) for each in raylets]
    pending = [each.fetch_seconds.remote(refs[index], 1) for index, each in enumerate(readers)]
    while ray.wait(pending, num_returns=len(pending), timeout=0.05)[1]:
        peaks = [max(peak, size(each)) for peak, each in zip(peaks, raylets, strict=True)]
    ray.get(pending)
    growth = [peak - start for peak, start in zip(peaks, before, strict=True)]
    row = [f"4 x 1 GiB at once, on {device}", *(f"{each / MIB:.0f} MiB" for each in growth)]
    print(table(["host memory to move", "at the source", "at the destination"], [row]))
    verdict("each is under 512 MiB", max(growth) < 512 * MIB)
    del refs, small
    settle(readers)


def main() -> None:
    print(hardware(), f"; Ray {ray.__version__}\n")
    options = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 3 * GIB // 2}
    cluster = Cluster(initialize_head=True, head_node_args=options | {"include_dashboard": False})
    try:
        cluster.add_node(resources={"far": 4}, **options)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        reader = ray.remote(Reader).options(num_cpus=0, resources={"far": 1})
        readers = [reader.remote() for _ in range(4)]
        ray.get([each.used_bytes.remote() for each in readers])
        devices = ["cuda:0"] * torch.cuda.is_available() + ["cpu"]
        # First, since the object store never gives its pages back.
        host_memory(cluster, readers, devices[0])
        for device in devices:
            compare_transfer(readers, device)
            repeat_fetch(readers, device)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
