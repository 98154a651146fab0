"""What a conversion costs besides its kernel: host time, the daemon, and the bus.

Arguments choose among the sections, such as `calls.py daemon_call transfers`.
"""

import contextlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from cases import OFFSET, SCALE

import bufsrv
from common import hardware, median_seconds, micros, percentile, samples, table, verdict

HOW: dict[str, Any] = {"scale": SCALE[:3], "offset": OFFSET[:3]}


def keep_gpu_busy(address: str, ready: Any, stop: Any) -> None:
    matrix = torch.rand(4096, 4096, device="cuda")
    while not stop.is_set():
        (matrix @ matrix @ matrix @ matrix)[0, 0].item()
        ready.set()


def keep_daemon_busy(address: str, ready: Any, stop: Any) -> None:
    client = bufsrv.connect(address)
    matrix = client.zeros((32768, 32768), "float32").permute(1, 0)
    while not stop.is_set():
        client.convert(matrix, "float16")
        ready.set()


@contextlib.contextmanager
def beside(work: Callable[[str, Any, Any], None], address: str) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    ready, stop = context.Event(), context.Event()
    process = context.Process(target=work, args=(address, ready, stop))
    process.start()
    try:
        if not ready.wait(120):
            raise TimeoutError(f"{work.__name__} did not start")
        yield
    finally:
        stop.set()
        process.join()


def host_time() -> None:
    src, dst = torch.rand(32, 32, device="cuda"), torch.empty(32, 32, device="cuda").half()
    stream = torch.cuda.current_stream()

    def per_call(action: Callable[[], object]) -> float:
        times = []
        for _ in range(50):  # in bursts, so that the stream's queue is never full
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                action()
            times.append((time.perf_counter() - start) / 200)
        return statistics.median(times)

    ours, theirs = (
        per_call(lambda: bufsrv.copy(src, dst, stream=stream)),
        per_call(lambda: dst.copy_(src)),
    )
    header = ["host time of `bufsrv.copy(stream=)`", "of `Tensor.copy_`", "ratio"]
    print(table(header, [[micros(ours), micros(theirs), f"{ours / theirs:.2f}x"]]))
    verdict("a small copy costs at most 2x Tensor.copy_", ours <= 2 * theirs)


def stacking(client: bufsrv.Client) -> None:
    frames = [client.zeros((224, 224, 3), "uint8").permute(2, 0, 1) for _ in range(64)]
    once = median_seconds(lambda: client.stack(frames, "float16", axis=1, **HOW), 200)
    apart = median_seconds(
        lambda: [client.convert(f, "float16", axis=0, **HOW) for f in frames], 20
    )
    header = ["`stack` of 64 frames", "64 `convert` calls", "faster by"]
    print(table(header, [[micros(once), micros(apart), f"{apart / once:.0f}x"]]))
    verdict("stack is at least 10x faster", apart >= 10 * once)


def daemon_call(client: bufsrv.Client) -> None:
    """Where the time of a call in the daemon goes. Each row adds one cost to the row before."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    byte, other = (client.zeros(1, "uint8", "cpu") for _ in range(2))
    src = client.zeros((1080, 1920, 3), "uint8", device).permute(2, 0, 1)
    dst = client.empty(src.shape, "float16", device)
    tensor = dst.torch()

    def kernel() -> None:
        tensor[0, 0, 0].add(1).item()

    def steps(call: Callable[[], None], after: Callable[[], None], pause: float) -> list[float]:
        moments = []
        for _ in range(330):
            end = time.perf_counter() + pause  # Only the daemon goes to sleep.
            while (start := time.perf_counter()) < end:
                pass
            call()
            returned = time.perf_counter()
            after()
            moments.append((start, returned, time.perf_counter()))
        times = np.diff(moments[30:])
        return [*np.median(times, axis=0), float(np.median(times.sum(axis=1)))]

    frame = partial(client.copy, src, dst, axis=0, **HOW)
    target = "a frame, then the caller's kernel"
    cases: dict[str, tuple[Callable[[], None], Callable[[], None]]] = {
        "one byte on the host": (partial(client.copy, byte, other), lambda: None),
        "a frame, with no switch of the GPU": (frame, lambda: None),
        target: (frame, kernel),
        "the same by `bufsrv.copy`": (partial(bufsrv.copy, src, dst, axis=0, **HOW), kernel),
    }
    results = {name: [*steps(*case, 0), steps(*case, 0.002)[-1]] for name, case in cases.items()}
    header = ["`client.copy` of", "the call", "the kernel", "in all", "in all, after 2 ms idle"]
    print(table(header, [[name, *map(micros, times)] for name, times in results.items()]))
    if device == "cuda":
        verdict("a frame and the caller's kernel take at most 500 µs", results[target][2] <= 500e-6)


def daemon_or_caller(client: bufsrv.Client) -> None:
    src = client.zeros((1080, 1920, 3), "uint8").permute(2, 0, 1)
    dst = client.empty(src.shape, "float16")
    tensor = dst.torch()

    def row(label: str) -> list[str]:
        def frame(copy: Callable[..., None]) -> None:
            copy(src, dst, axis=0, **HOW)
            tensor[0, 0, 0].add(1).item()  # The caller's own kernel follows, as in a pipeline.

        def timed(copy: Callable[..., None]) -> str:
            return micros(median_seconds(lambda: frame(copy), 200))

        return [label, timed(bufsrv.copy), timed(client.copy)]

    rows = [row("idle")]
    with beside(keep_gpu_busy, client.address):
        rows.append(row("busy with another process"))
    print(table(["one 1080p frame; the GPU is", "`bufsrv.copy`", "`client.copy`"], rows))


def get_beside_conversion(client: bufsrv.Client) -> None:
    client.zeros(1024, "uint8").publish("x")
    quiet = samples(lambda: client.get("x").torch(), 5000)
    with beside(keep_daemon_busy, client.address):
        busy = samples(lambda: client.get("x").torch(), 5000)
    rows = [
        [label, micros(percentile(times, 0.5)), micros(percentile(times, 0.99))]
        for label, times in (("idle", quiet), ("converting 4 GiB after 4 GiB", busy))
    ]
    print(table(["the daemon is", "`get().torch()`", "p99"], rows))
    verdict(
        "a conversion does not stall get: p99 within 2x",
        percentile(busy, 0.99) <= 2 * percentile(quiet, 0.99),
    )


def transfers() -> None:
    host = torch.from_numpy(np.random.default_rng(0).integers(0, 256, 1 << 30, dtype=np.uint8))
    gpu = host.cuda()
    wide = torch.empty(1 << 30, dtype=torch.float16, device="cuda")

    def speeds(src: Any, dst: Any) -> tuple[float, float]:
        ours = median_seconds(lambda: bufsrv.copy(src, dst), 7)
        theirs = median_seconds(lambda: (dst.copy_(src), torch.cuda.synchronize()), 3)
        return (1 << 30) / ours / 1e9, (1 << 30) / theirs / 1e9

    pinned = host.pin_memory()
    results = {
        "pageable to GPU": speeds(host, gpu),
        "GPU to pageable": speeds(gpu, host),
        "pageable uint8 to GPU float16": speeds(host, wide),
        "pinned to GPU": speeds(pinned, gpu),
        "GPU to pinned": speeds(gpu, pinned),
    }
    rows = [
        [label, f"{ours:.1f} GB/s", f"{theirs:.1f} GB/s", f"{ours / theirs:.1f}x"]
        for label, (ours, theirs) in results.items()
    ]
    print(table(["1 GiB", "`bufsrv.copy`", "`Tensor.copy_`", "faster by"], rows))
    verdict(
        "pageable memory crosses at least 3x faster",
        all(ours >= 3 * theirs for label, (ours, theirs) in results.items() if "pageable" in label),
    )


def main() -> None:
    print(hardware(), "\n")
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        sections: dict[str, Callable[[], None]] = {"host_time": host_time, "transfers": transfers}
        for each in (stacking, daemon_call, daemon_or_caller, get_beside_conversion):
            sections[each.__name__] = partial(each, client)
        if not sections.keys() >= set(sys.argv[1:]):
            sys.exit(f"the sections are {', '.join(sections)}")
        for name in sys.argv[1:] or sections:
            sections[name]()


if __name__ == "__main__":
    main()
