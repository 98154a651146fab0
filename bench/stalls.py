"""What one party can cost the others: a waiter, a paused daemon, and an unmap. And a list's put."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

import numpy as np
import torch

import bufsrv
from common import hardware, median_seconds, micros, table, verdict

MIB = 1 << 20


def put_of_a_list() -> None:
    images = [np.full((1080, 1920, 3), index, "uint8") for index in range(8)]
    tensors = [torch.from_numpy(image) for image in images]
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        arrays = median_seconds(lambda: client.put(images, device="cpu"), 20)
        others = median_seconds(lambda: client.put(tensors, device="cpu"), 20)
    peer = median_seconds(lambda: np.stack(images), 20)
    header = ["`put` of 8 images of 1080p", "as tensors", "`numpy.stack`"]
    print(table(header, [[micros(arrays), micros(others), micros(peer)]]))
    verdict("a list's put takes at most 1.5x numpy.stack", max(arrays, others) <= 1.5 * peer)


def put_beside_waiters() -> None:
    with bufsrv.Server(memory_limit="256MiB") as server, bufsrv.connect(server.address) as client:
        held, frame = client.empty(150 * MIB, "uint8", "cpu"), np.ones(8 * MIB, "uint8")
        alone = median_seconds(lambda: client.put(frame, device="cpu"), 300)
        with bufsrv.connect(server.address) as other:

            def wait() -> None:
                with contextlib.suppress(bufsrv.InvalidArgument):  # once its client is closed
                    other.empty(held.shape, "uint8", "cpu", timeout=None)

            for _ in range(100):
                threading.Thread(target=wait).start()
            time.sleep(0.5)
            beside = median_seconds(lambda: client.put(frame, device="cpu"), 300)
    print(table(["`put` of 8 MiB", "beside 100 waiters"], [[micros(alone), micros(beside)]]))
    verdict("waiters for memory slow a put by at most half", beside <= 1.5 * alone)


def timeouts() -> None:
    def overrun(call: Callable[..., object], timeout: float) -> float:
        start = time.perf_counter()
        with contextlib.suppress(bufsrv.Timeout):
            call(timeout=timeout)
        return time.perf_counter() - start - timeout

    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        with client.writer("c", 8, device="cpu"):
            reader = client.reader("c")
        os.kill(server.pid, signal.SIGSTOP)
        time.sleep(0.1)
        late = [overrun(reader.recv, 0), overrun(lambda **how: client.get("x", **how), 0.2)]
        os.kill(server.pid, signal.SIGCONT)
    header = ["past the timeout of `recv(timeout=0)`", "of `get(timeout=0.2)`"]
    print(table(header, [list(map(micros, late))]))
    verdict("a stopped daemon holds no call for 10 ms past its timeout", max(late) <= 0.01)


def slowest_launch(memory: str, case: str, cycles: int) -> float:
    """Beside a kernel of this many cycles, while idle memory expires or another client needs it."""
    long, side = torch.cuda.Stream(), torch.cuda.Stream()
    ttl = "300ms" if case == "expiry" else "1h"
    with (
        bufsrv.Server(gpu_memory=memory, memory_limit="256MiB", pool_ttl=ttl) as server,
        bufsrv.connect(server.address) as client,
    ):
        client.put(np.ones(100 * MIB, "uint8"), device="cuda", stream=side).close(side)
        with torch.cuda.stream(long):
            torch.cuda._sleep(cycles)
        presser = threading.Timer(0.3, client.empty, (200 * MIB, "uint8", "cuda"), {"timeout": 20})
        if case == "pressure":
            presser.start()
        slowest = 0.0
        while not long.query():
            start = time.perf_counter()
            with torch.cuda.stream(side):
                torch.cuda._sleep(1)
            side.synchronize()
            slowest = max(slowest, time.perf_counter() - start)
            time.sleep(0.001)
        if case == "pressure":
            presser.join()
    return slowest


def launches() -> None:
    torch.cuda._sleep(1)
    cases = ("expiry", "pressure")
    times = {
        memory: [slowest_launch(memory, case, 3_000_000_000) for case in cases]
        for memory in ("ipc", "vmm")
    }
    rows = [[f"`{memory}`", *map(micros, row)] for memory, row in times.items()]
    print(table(["the slowest launch, with `--gpu-memory`", *cases], rows))
    verdict(
        "only IPC memory under pressure holds a launch for 20 ms",
        max(times["ipc"][0], *times["vmm"]) <= 0.02,
    )


def main() -> None:
    print(hardware(), "\n")
    put_of_a_list()
    put_beside_waiters()
    timeouts()
    if torch.cuda.is_available():
        launches()


if __name__ == "__main__":
    main()
