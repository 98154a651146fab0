"""bufsrv.ray beside ray.put and ray.get, on Ray nodes that a bridge on this machine joins.

    scripts/loopback-only python bench/cluster.py [--movers ray nixl] [--parts ...] [--link MBITS]

A transfer is timed from the sender's array until the workers on the other nodes have read a byte
of each page. With a GPU it is also timed from GPU to GPU. The broadcast is of host memory, over
links of a limited speed; two cores are nearly busy at 400 Mb/s, so use a slower link there.
`--movers ray --parts transfer` also runs on the release, which has no read-only buffers.
"""

import argparse
import contextlib
import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import ray
import torch
from testbed import Node, Testbed

import bufsrv.ray
from common import hardware, micros, millis, samples, table, verdict

GIB, MIB = 1 << 30, 1 << 20
ROUNDS = 5
DEVICES = ["cuda:0"] * torch.cuda.is_available() + ["cpu"]
HAS_READONLY = "readonly" in inspect.signature(bufsrv.Client.put).parameters


class Reader:
    def plain(self, boxed: list[Any], device: str) -> int:
        array = ray.get(boxed[0])
        return touch(array if device == "cpu" else torch.tensor(array, device=device))

    def shared(self, ref: bufsrv.ray.Ref, device: str) -> int:
        return touch(
            bufsrv.ray.fetch(ref).numpy() if device == "cpu" else bufsrv.ray.fetch(ref).torch()
        )

    def fetch_seconds(self, ref: bufsrv.ray.Ref, count: int) -> list[float]:
        time.sleep(0.01)  # The ref's own message to its home node is not part of a fetch.
        start = time.perf_counter()
        bufsrv.ray.fetch(ref)
        return [time.perf_counter() - start, *samples(lambda: bufsrv.ray.fetch(ref), count)]

    def start_fetches(self, refs: list[bufsrv.ray.Ref]) -> None:
        for ref in refs:
            with contextlib.suppress(bufsrv.Timeout):
                bufsrv.ray.fetch(ref, timeout=0.02)

    def used_bytes(self) -> int:
        return bufsrv.ray.connect().stats().used_bytes


def touch(array: Any) -> int:
    return int(array[::4096].sum())


def readers_on(nodes: list[Node]) -> list[Any]:
    readers = [ray.remote(Reader).options(num_cpus=0, **node.placed).remote() for node in nodes]
    ray.get([each.used_bytes.remote() for each in readers])
    return readers


def settle(readers: list[Any]) -> None:
    """Lets every node free the last round's memory."""
    client = bufsrv.ray.connect()
    while client.stats().used_bytes or any(ray.get([each.used_bytes.remote() for each in readers])):
        time.sleep(0.01)
    time.sleep(1.5)


class Delivery:
    """Times the ways of bringing one array to some readers."""

    def __init__(self, nbytes: int, device: str) -> None:
        array = np.random.default_rng(0).integers(0, 256, nbytes, dtype=np.uint8)
        self._source: Any = array if device == "cpu" else torch.from_numpy(array).to(device)
        self._client, self._device, self._expected = bufsrv.ray.connect(), device, touch(array)
        self.most_copies = 0.0  # on a reader's node

    def plain(self, readers: list[Any]) -> tuple[Any, list[Any]]:
        ref = ray.put(self._source if self._device == "cpu" else self._source.cpu().numpy())
        return ref, [each.plain.remote([ref], self._device) for each in readers]

    def writable(self, readers: list[Any], **options: Any) -> tuple[Any, list[Any]]:
        ref = bufsrv.ray.share(self._client.put(self._source, device=self._device, **options))
        return ref, [each.shared.remote(ref, self._device) for each in readers]

    def readonly(self, readers: list[Any]) -> tuple[Any, list[Any]]:
        return self.writable(readers, readonly=True)

    def seconds(self, way: Callable[..., Any], readers: list[Any], rounds: int) -> list[float]:
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            ref, results = way(readers)
            assert ray.get(results) == [self._expected] * len(readers)
            times.append(time.perf_counter() - start)
            copies = ray.get(readers[0].used_bytes.remote()) / len(self._source)
            self.most_copies = max(self.most_copies, copies)
            del ref, results
            settle(readers)
        return times


def compare_transfer(readers: list[Any], device: str) -> None:
    delivery = Delivery(GIB, device)
    # Each way's rounds run together, since both keep freed pages for a few seconds.
    theirs = delivery.seconds(delivery.plain, readers, 1 + ROUNDS)
    ours = delivery.seconds(delivery.writable, readers, 1 + ROUNDS)
    bar, later = statistics.median(theirs[1:]), statistics.median(ours[1:])
    cases = [("first", ours[0], theirs[0]), ("later", later, bar)]
    if HAS_READONLY:
        fresh = delivery.seconds(delivery.readonly, readers, 3)
        cases.append(("read-only", statistics.median(fresh), bar))
    rows = [[label, f"{a:.2f} s", f"{b:.2f} s", f"{a / b:.2f}x"] for label, a, b in cases]
    print(table([f"1 GiB on {device}", "bufsrv", "`ray.put`", "time taken"], rows))
    target = 1.0 if device == "cpu" else 0.41
    verdict(f"it takes at most {target}x as long, by this mover", later <= target * bar)
    verdict(f"it leaves one copy there ({delivery.most_copies:.2f})", delivery.most_copies == 1)


def broadcast(readers: list[Any], megabits: float) -> None:
    """Checks the model in docs/ray.md. Its hop comes from a buffer of a quarter of the size."""

    def cells(delivery: Delivery, way: str, rounds: dict[int, int]) -> dict[int, float]:
        """`rounds` and the result are by the number of nodes."""
        return {
            count: statistics.median(delivery.seconds(getattr(delivery, way), readers[:count], n))
            for count, n in rounds.items()
        }

    nbytes = min(int(4 * megabits * 1e6 / 8) // MIB * MIB, GIB)  # four seconds of the link
    small, large = Delivery(nbytes // 4, "cpu"), Delivery(nbytes, "cpu")
    cells(small, "readonly", {4: 1})  # to warm up
    quarter = cells(small, "readonly", {1: 3, 4: 3})
    hop = (quarter[4] - quarter[1]) / 3
    ours = cells(large, "readonly", dict.fromkeys((1, 2, 3, 4), 3))
    theirs = cells(large, "plain", {1: 1, 4: 1})
    rows = {
        "read-only": ours,
        f"the model, with a hop of {millis(hop)}": {n: ours[1] + (n - 1) * hop for n in (2, 3, 4)},
        "read-only, a quarter of the size": quarter,
        "writable": cells(large, "writable", {4: 1}),
        "`ray.put` and `ray.get`": theirs,
    }
    header = [f"{nbytes // MIB} MiB at {megabits:g} Mb/s", "to 1 node", "to 2", "to 3", "to 4"]
    lines = [
        [label, *(f"{row[n]:.2f} s" if n in row else "" for n in ours)]
        for label, row in rows.items()
    ]
    print(table(header, lines))
    ratio = ours[4] / ours[1]
    verdict(f"4 nodes take at most 1.3x as long as one ({ratio:.2f}x)", ratio <= 1.3)
    verdict("and no longer than with Ray's object store", ours[4] <= theirs[4])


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


def host_memory(nodes: list[Node], device: str) -> None:
    """How far the agent and the raylet grow on three nodes, the object store included.

    The buffers are left out, and so is the CUDA context that an agent's first transfer makes.
    """

    def size(processes: list[Any]) -> int:
        maps = [each for process in processes for each in process.memory_maps()]
        return sum(each.rss for each in maps if "memfd:bufsrv" not in each.path)

    def share(nbytes: int) -> bufsrv.ray.Ref:
        return bufsrv.ray.share(bufsrv.ray.connect().zeros(nbytes, "uint8", device, readonly=True))

    readers, small = readers_on(nodes[1:]), share(1)
    ray.get([each.fetch_seconds.remote(small, 1) for each in readers])
    watched = [
        [each for each in node.processes() if each.name().startswith(("ray::Agent", "raylet"))]
        for node in nodes
    ]
    refs = [share(GIB) for _ in range(4)]
    before = peaks = [size(each) for each in watched]
    for reader in readers:  # in this order, so that the first relays to the second
        ray.get(reader.start_fetches.remote(refs))
    pending = [each.fetch_seconds.remote(ref, 1) for each in readers for ref in refs]
    while ray.wait(pending, num_returns=len(pending), timeout=0.05)[1]:
        peaks = [max(peak, size(each)) for peak, each in zip(peaks, watched, strict=True)]
    ray.get(pending)
    growth = [peak - start for peak, start in zip(peaks, before, strict=True)]
    row = [f"4 x 1 GiB at once, on {device}", *(f"{each / MIB:.0f} MiB" for each in growth)]
    print(table(["host memory to move", "at the source", "at a relay", "at the last"], [row]))
    verdict("each is under 512 MiB", max(growth) < 512 * MIB)
    del refs, small, pending
    settle(readers)


def measure(testbed: Testbed, parts: list[str], links: list[float]) -> None:
    others = [testbed.add() for _ in range(4 if "broadcast" in parts else 2)]
    if "memory" in parts:  # First, since the object store never gives its pages back.
        host_memory([testbed.head, *others[:2]], DEVICES[0])
    if "transfer" in parts:
        readers = readers_on(others[:1] * 4)
        for device in DEVICES:
            compare_transfer(readers, device)
    if "fetch" in parts:
        repeat_fetch(readers_on(others[:1] * 4), DEVICES[0])
    if "broadcast" in parts:
        readers = readers_on(others)
        for megabits in links:
            for node in testbed.nodes:
                node.limit(megabits * 1e6)
            broadcast(readers, megabits)


def main() -> None:
    parts = ["memory", "transfer", "fetch", "broadcast"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--movers", nargs="+", choices=["ray", "nixl"], default=["ray", "nixl"])
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--link", nargs="+", type=float, default=[1000], help="in Mb/s")
    options = parser.parse_args()
    print(hardware(), f"; Ray {ray.__version__}")
    for mover in options.movers:
        print(f"\nBUFSRV_RAY_MOVER={mover}\n")
        testbed = Testbed(
            3 * GIB // 2, {}, {"BUFSRV_RAY_MOVER": mover, "BUFSRV_RAY_IDLE_SECONDS": "inf"}
        )
        try:
            measure(testbed, options.parts, options.link)
        finally:
            testbed.close()


if __name__ == "__main__":
    main()
