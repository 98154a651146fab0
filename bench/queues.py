"""Tensors through a multiprocessing queue: share() beside PyTorch's own way and cuda.core's.

Each time is from the sender's fresh tensors until the receiver has had them, and has answered.
"""

import importlib.util
import pickle
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

import bufsrv
from common import PROCESSES, hardware, in_new_process, micros, table, verdict

KIB, MIB = 1 << 10, 1 << 20
HAS_GPU = torch.cuda.is_available()
HAS_CUDA_CORE = HAS_GPU and importlib.util.find_spec("cuda.core") is not None


class Case(NamedTuple):
    tensors: int
    nbytes: int
    gpu_target: float  # times as quick as PyTorch


CASES = {
    "1 of 4 KiB": Case(1, 4 * KIB, 1.5),
    "1 of 6 MiB": Case(1, 6 * MIB, 1.5),
    "1 of 256 MiB": Case(1, 256 * MIB, 0),
    "12 of 256 KiB": Case(12, 256 * KIB, 2.5),
    "300 of 1 MiB": Case(300, MIB, 8),
}
HOST_TARGET = 1.5

_in_flight: list[Any] = []  # cuda.core's sender must keep a buffer until the answer.


def make(case: Case, device: str) -> Any:
    tensors = {f"k{i}": torch.ones(case.nbytes // 4, device=device) for i in range(case.tensors)}
    if device != "cpu":
        torch.cuda.synchronize()
    return tensors if case.tensors > 1 else tensors["k0"]


def leaves(batch: Any) -> list[Any]:
    return list(batch.values()) if isinstance(batch, dict) else [batch]


class InIpcBuffer(NamedTuple):
    """A batch in one of cuda.core's buffers."""

    buffer: Any
    sizes: list[int]

    @staticmethod
    def of(batch: Any, pool: Any, stream: Any) -> "InIpcBuffer":
        tensors = leaves(batch)
        buffer = pool.allocate(sum(each.nbytes for each in tensors), stream=stream)
        torch.cat(tensors, out=torch.from_dlpack(buffer).view(torch.float32))
        torch.cuda.synchronize()
        _in_flight.append(buffer)
        return InIpcBuffer(buffer, [len(each) for each in tensors])

    def tensors(self) -> dict[int, Any]:
        return dict(enumerate(torch.from_dlpack(self.buffer).view(torch.float32).split(self.sizes)))


def echo(inbox: Any, answers: Any) -> None:
    if HAS_CUDA_CORE:
        importlib.import_module("cuda.core").Device().set_current()
    while (batch := inbox.get()) is not None:
        if isinstance(batch, bytes):
            batch = pickle.loads(batch)
        elif isinstance(batch, InIpcBuffer):
            batch = batch.tensors()
        count = len(leaves(batch))
        del batch
        answers.put(count)


@contextmanager
def receiver() -> Iterator[tuple[Any, Any]]:
    """Gives the queue to a new process, and the one back."""
    inbox, answers = PROCESSES.SimpleQueue(), PROCESSES.SimpleQueue()
    process = PROCESSES.Process(target=echo, args=(inbox, answers), daemon=True)
    process.start()
    yield inbox, answers
    inbox.put(None)
    process.join()


def time_trips(queues: Any, prepare: Callable[[Any], Any], case: Case, device: str) -> list[float]:
    inbox, answers = queues
    times = []
    for _ in range(4 if case.tensors * case.nbytes > 100 * MIB else 40):
        batch = make(case, device)
        start = time.perf_counter()
        inbox.put(prepare(batch))
        count = answers.get()
        times.append(time.perf_counter() - start)
        assert count == case.tensors
        del batch
        _in_flight.clear()
    return times[1:]


def compare(client: bufsrv.Client, device: str) -> None:
    ways: dict[str, Callable[[Any], Any]] = {
        "`share`": client.share,
        "`dumps`": client.dumps,
        "PyTorch": lambda x: x,
    }
    if device != "cpu" and HAS_CUDA_CORE:
        core = importlib.import_module("cuda.core")
        gpu = core.Device()
        gpu.set_current()
        options = core.DeviceMemoryResourceOptions(ipc_enabled=True, max_size=2048 * MIB)
        pool = core.DeviceMemoryResource(gpu, options)
        ways["`cuda.core`"] = lambda x: InIpcBuffer.of(x, pool, gpu.default_stream)
    rows, met = [], {}
    with receiver() as queues:
        alone = statistics.median(time_trips(queues, lambda _: 0, Case(1, 4, 0), device))
        for label, case in CASES.items():
            times: dict[str, list[float]] = {way: [] for way in ways}
            for way in [*ways] * 5:  # in turns
                times[way] += time_trips(queues, ways[way], case, device)
            medians = [statistics.median(each) for each in times.values()]
            ratio = medians[2] / medians[0]
            rows.append([label, *map(micros, medians), f"{ratio:.1f}x"])
            if target := HOST_TARGET if device == "cpu" else case.gpu_target:
                met[f"{label} on {device} is {target}x as quick as PyTorch"] = ratio >= target
    print(table([f"tensors on {device}", *ways, "PyTorch over `share`"], rows))
    print(f"The queues alone take {micros(alone)}.")
    for target_text, is_met in met.items():
        verdict(target_text, is_met)
    print()


def act(address: str, rollouts: Any, count: int, steps: int, device: str) -> None:
    client = bufsrv.connect(address)
    rollout = {
        "observations": torch.ones(steps, 270, device=device),
        "actions": torch.ones(steps, dtype=torch.int64, device=device),
        "rewards": torch.ones(steps, device=device),
        "done": torch.ones(steps, dtype=torch.bool, device=device),
    }
    for _ in range(count):
        rollouts.put(client.share(rollout))


def fill_replay_buffer(count: int, steps: int, device: str) -> tuple[int, float, float]:
    """Returns a rollout's bytes, the memory taken over theirs, and the seconds for each."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        rollouts = PROCESSES.get_context("spawn").Queue(64)
        arguments = server.address, rollouts, count, steps, device
        PROCESSES.get_context("spawn").Process(target=act, args=arguments).start()
        kept = [rollouts.get(timeout=60)]
        start = time.perf_counter()
        kept += [rollouts.get(timeout=60) for _ in range(count - 1)]
        seconds = (time.perf_counter() - start) / count
        nbytes = sum(each.nbytes for each in kept[0].values())
        return nbytes, client.stats().reserved_bytes / (count * nbytes), seconds


def replay_buffers(device: str) -> None:
    rows, worst = [], 0.0
    for count, steps in (100_000, 16), (5_000, 1_000):
        nbytes, taken, seconds = in_new_process(fill_replay_buffer, count, steps, device)
        rows.append([f"{count:,} of {nbytes:,} bytes", f"{taken:.2f}x", micros(seconds)])
        worst = max(worst, taken)
    print(table([f"rollouts on {device}", "memory taken", "each comes in"], rows))
    verdict("they take at most 1.25x their size, with 1,024 descriptors", worst <= 1.25)
    print()


def main() -> None:
    print(hardware(), "\n")
    torch.multiprocessing.set_start_method("forkserver")  # or cuda.core warns
    devices = ["cuda:0"] * HAS_GPU + ["cpu"]
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        for device in devices:
            compare(client, device)
    for device in devices:
        replay_buffers(device)


if __name__ == "__main__":
    main()
