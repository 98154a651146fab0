"""What the benchmarks share."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch
import torch.multiprocessing

_T = TypeVar("_T")

# Like "spawn", without importing PyTorch again for each process.
PROCESSES = torch.multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch.multiprocessing", "bufsrv"])


def hardware() -> str:
    """One line that says what the figures were measured on."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    with open("/proc/cpuinfo") as info:
        names = [line.split(":")[1].strip() for line in info if line.startswith("model name")]
    cpu = names[0] if names else platform.machine()
    return f"{gpu}; {len(os.sched_getaffinity(0))} cores of {cpu}; PyTorch {torch.__version__}"


def samples(action: Callable[[], object], count: int) -> list[float]:
    """The seconds that each of `count` calls takes, after a tenth as many to warm up."""
    times = []
    for _ in range(count + count // 10 + 1):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return times[-count:]


def median_seconds(action: Callable[[], object], count: int) -> float:
    return statistics.median(samples(action, count))


def in_new_process(function: Callable[..., _T], *arguments: object) -> _T:
    with ProcessPoolExecutor(1, mp_context=PROCESSES) as pool:
        return pool.submit(function, *arguments).result(timeout=300)


def pinned_upload_seconds(nbytes: int) -> float:
    """What the bus needs for that many bytes, from the time for 2 GiB."""
    source = torch.ones(2 << 30, dtype=torch.uint8).pin_memory()
    target = torch.empty_like(source, device="cuda")
    return median_seconds(lambda: target.copy_(source), 9) * nbytes / len(source)


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # what clock_getcpuclockid() returns on Linux


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]


def micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 2e-5 else 0}f} µs"


def millis(seconds: float) -> str:
    return f"{seconds * 1e3:,.{2 if seconds < 0.002 else 1 if seconds < 0.1 else 0}f} ms"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


def verdict(target: str, met: bool) -> None:
    print(f"{'met' if met else 'MISSED'}: {target}", flush=True)
