"""A frame from a process with no CUDA context, until the reader's kernel on it ends.

Its peer is the fastest way there is: the reader uploads pinned memory of its own. The other rows
show what each step away from that costs. A second table has writers that copy their own memory into
a slot on the GPU. An argument chooses one table: `uploads` or `loans`.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import bufsrv
from common import PROCESSES, hardware, micros, table, verdict

FRAME, ROUNDS = 6 << 20, 300

Upload = Callable[[Any], torch.Tensor]
# When the frame was full, the reader had it, the upload's call returned, and the kernel ended.
Moments = tuple[float, ...]


def camera(address: str, name: str, pipe: Any) -> None:
    """Fills and sends a frame when asked, and says when it was full once it is asked again."""
    with bufsrv.connect(address).writer(name, FRAME, slots=4, device="cpu") as writer:
        while pipe.recv():
            with writer.loan(FRAME, "uint8") as frame:
                frame.numpy().fill(1)
                filled = time.perf_counter()
            pipe.send(pipe.recv() and filled)


def uploading_camera(address: str, name: str, pipe: Any) -> None:
    pinned = torch.empty(FRAME, dtype=torch.uint8, pin_memory=True)
    with bufsrv.connect(address).writer(name, FRAME, slots=4, device="cuda") as writer:
        while pipe.recv():
            with writer.loan(FRAME, "uint8") as frame:
                slot = frame.torch()
                pinned.numpy().fill(1)
                filled = time.perf_counter()
                slot.copy_(pinned, non_blocking=True)
            del slot
            pipe.send(pipe.recv() and filled)


def sending_camera(address: str, name: str, pipe: Any) -> None:
    """Sends from the kind of memory that it is asked for, and says when it began and ended."""
    sources = {
        "pinned": torch.empty(FRAME, dtype=torch.uint8, pin_memory=True).numpy(),
        "pageable": np.empty(FRAME, np.uint8),
    }
    with bufsrv.connect(address).writer(name, FRAME, slots=4, device="cuda") as writer:
        while kind := pipe.recv():
            sources[kind].fill(1)
            filled = time.perf_counter()
            writer.send(sources[kind])
            sent = time.perf_counter()
            pipe.send(pipe.recv() and (filled, sent))


def use(source: Any, upload: Upload) -> Moments:
    had = time.perf_counter()
    tensor = upload(source)
    returned = time.perf_counter()
    tensor.max()
    torch.cuda.synchronize()
    return had, returned, time.perf_counter()


def from_memory(source: Any, upload: Upload) -> Moments:
    np.asarray(source).fill(1)
    return time.perf_counter(), *use(source, upload)


def from_channel(pipe: Any, reader: bufsrv.Reader, upload: Upload) -> Moments:
    pipe.send(True)
    with reader.recv() as frame:
        moments = use(frame, upload)
    pipe.send(True)
    return pipe.recv(), *moments


def report(results: dict[str, list[Moments]]) -> None:
    steps = {name: np.diff(rounds) for name, rounds in results.items()}
    totals = {name: float(np.median(each.sum(axis=1))) for name, each in steps.items()}
    peer = next(iter(totals.values()))
    rows = [
        [name, micros(total), f"{total / peer:.2f}x", *map(micros, np.median(steps[name], axis=0))]
        for name, total in totals.items()
    ]
    header = [
        "6 MiB from",
        "in all",
        "of the first",
        "handing over",
        "the upload's call",
        "the rest",
    ]
    print(table(header, rows))
    for name, total in totals.items():
        if name.startswith("a host buffer"):
            verdict(f"{name} takes at most 1.3x a pinned upload", total <= 1.3 * peer)


def loans() -> None:
    results: dict[str, list[Moments]] = {"pinned": [], "pageable": []}
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        pipe, theirs = PROCESSES.Pipe()
        writer = PROCESSES.Process(target=sending_camera, args=(server.address, "loans", theirs))
        writer.start()
        with client.reader("loans") as reader:
            for kind in [*results] * (ROUNDS // 20):
                for _ in range(20):
                    pipe.send(kind)
                    with reader.recv() as frame:
                        had, _, used = use(frame, bufsrv.Buffer.torch)
                    pipe.send(True)
                    results[kind].append((*pipe.recv(), had, used))
        pipe.send(None)
        writer.join()
    steps = {kind: np.diff(rounds) for kind, rounds in results.items()}
    totals = {kind: float(np.median(each.sum(axis=1))) for kind, each in steps.items()}
    rows = [
        [f"{kind} memory", micros(totals[kind]), *map(micros, np.median(each, axis=0))]
        for kind, each in steps.items()
    ]
    header = ["6 MiB into a loan from", "in all", "`send`", "handing over", "the reader's kernel"]
    print(table(header, rows))
    ratio = totals["pageable"] / totals["pinned"]
    verdict(f"pageable memory takes at most 2x the time of pinned ({ratio:.2f}x)", ratio <= 2)


def uploads() -> None:
    out = torch.empty(FRAME, dtype=torch.uint8, device="cuda")
    pinned = torch.empty(FRAME, dtype=torch.uint8, pin_memory=True)
    pageable = torch.empty(FRAME, dtype=torch.uint8)

    def by_torch(source: Any) -> torch.Tensor:
        return out.copy_(source if torch.is_tensor(source) else source.torch(), non_blocking=True)

    def by_bufsrv(source: Any) -> torch.Tensor:
        bufsrv.copy(source, out)
        return out

    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        pipes = []

        def start(writer: Callable[..., None], name: str) -> Callable[[Upload], Moments]:
            ours, theirs = PROCESSES.Pipe()
            PROCESSES.Process(target=writer, args=(server.address, name, theirs)).start()
            pipes.append(ours)
            return partial(from_channel, ours, client.reader(name))

        from_host = start(camera, "host")
        from_gpu = start(uploading_camera, "cuda")
        buffer = client.empty(FRAME, "uint8", "cpu")
        cases: dict[str, Callable[[], Moments]] = {
            "the reader's own pinned memory": lambda: from_memory(pinned, by_torch),
            "the same, by a blocking `Tensor.copy_`": lambda: from_memory(pinned, out.copy_),
            "a host frame, by `Tensor.copy_`": lambda: from_host(by_torch),
            "a host frame, by `bufsrv.copy`": lambda: from_host(by_bufsrv),
            "a host buffer, by `Tensor.copy_`": lambda: from_memory(buffer, by_torch),
            "a host buffer, by `bufsrv.copy`": lambda: from_memory(buffer, by_bufsrv),
            "a writer that uploads pinned memory": lambda: from_gpu(bufsrv.Buffer.torch),
            "the reader's own pageable memory": lambda: from_memory(pageable, by_torch),
        }
        results: dict[str, list[Moments]] = {name: [] for name in cases}
        # In turns of 20, since each case would otherwise start with another's data in the caches.
        for _ in range(ROUNDS // 20):
            for name, case in cases.items():
                results[name] += [case() for _ in range(20)]
        for pipe in pipes:
            pipe.send(False)
    report(results)


def main() -> None:
    sections = {"uploads": uploads, "loans": loans}
    if not sections.keys() >= set(sys.argv[1:]):
        sys.exit(f"the sections are {', '.join(sections)}")
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    print(hardware(), "\n")
    for name in sys.argv[1:] or sections:
        sections[name]()


if __name__ == "__main__":
    main()
