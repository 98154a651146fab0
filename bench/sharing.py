"""The cost of sharing: get, many names, and idleness.

It uses the GPU if there is one, and otherwise host memory.
"""

import contextlib
import random
import statistics
import subprocess
import sys
import time
from functools import partial

import psutil
import torch

import bufsrv
from common import (
    cpu_seconds,
    hardware,
    median_seconds,
    micros,
    percentile,
    samples,
    table,
    verdict,
)

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
SIZES = {"4 KiB": 4 << 10, "6 MiB": 6 << 20, "1 GiB": 1 << 30}
ROUNDS = 1000


def get_latencies(client: bufsrv.Client) -> dict[str, list[float]]:
    """Includes dropping the tensor, and so the release. The sizes take turns."""
    times: dict[str, list[float]] = {label: [] for label in SIZES}
    for label, size in SIZES.items():
        client.empty(size, "uint8", DEVICE).publish(label)
    for label in [*SIZES] * 30:
        times[label] += samples(partial(lambda name: client.get(name).torch(), label), ROUNDS // 10)
    return times


def time_get(client: bufsrv.Client) -> None:
    gets = get_latencies(client)
    medians = [statistics.median(times) for times in gets.values()]
    rows = [
        [label, *(micros(percentile(times, share)) for share in (0.5, 0.99))]
        for label, times in gets.items()
    ]
    print(table(["size", "`get().torch()`", "p99"], rows))
    verdict("get is flat in size, within 25%", max(medians) <= 1.25 * min(medians))


def many_names(server: bufsrv.Server, client: bufsrv.Client) -> None:
    daemon = psutil.Process(server.pid)
    rng = random.Random(0)

    def grow(first: int, count: int) -> tuple[float, int]:
        for index in range(first, count):
            client.empty(1024, "uint8", DEVICE).publish(f"buffer/{index}")
        get = median_seconds(lambda: client.get(f"buffer/{rng.randrange(count)}"), 5 * ROUNDS)
        return get, int(daemon.memory_info().rss)

    count = 100_000
    (few, ram_before), (many, ram_after) = grow(0, 100), grow(100, count)
    overhead = client.stats().reserved_bytes / (count * 1024)
    ram = (ram_after - ram_before) / count
    header = ["`get` among 100", "among 100,000", "memory taken", "daemon RAM a name"]
    print(table(header, [[micros(few), micros(many), f"{overhead:.2f}x", f"{ram:.0f} B"]]))
    verdict("get among 100,000 names is within 1.5x", many <= 1.5 * few)
    verdict(
        "they take at most 1.5x their size, and 2 KiB of RAM each", overhead <= 1.5 and ram < 2048
    )


def idleness(server: bufsrv.Server) -> None:
    """Beside a process with no bufsrv in it, since a CUDA context has a thread that wakes."""
    seconds = 10
    programs = {
        "client": f"import bufsrv; kept = bufsrv.connect({server.address!r}).get('buffer/0')",
        "PyTorch alone": f"import torch; kept = torch.zeros(1, device={DEVICE!r})",
    }
    with contextlib.ExitStack() as stack:
        pids = {"daemon": server.pid}
        for name, code in programs.items():
            command = [sys.executable, "-c", f"{code}; print(flush=True); open(0).read()"]
            process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert process.stdout is not None
            process.stdout.readline()
            pids[name] = process.pid
        time.sleep(2)
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(seconds)
        shares = {name: (cpu_seconds(pid) - before[name]) / seconds for name, pid in pids.items()}
    print(
        table(
            ["idle", *shares], [["share of a core", *(f"{share:.3%}" for share in shares.values())]]
        )
    )
    verdict(
        "each is within 0.1% of a core of PyTorch alone",
        max(shares.values()) < shares["PyTorch alone"] + 0.001,
    )


def main() -> None:
    print(hardware(), "\n")
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        time_get(client)
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        many_names(server, client)
        idleness(server)


if __name__ == "__main__":
    main()
