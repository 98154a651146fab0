"""A frame from a process with no CUDA context, until the reader's kernel on it ends.

Its peer is the fastest way there is: the reader uploads pinned memory of its own. The other rows
show what each step away from that costs.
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

FRAME, ROUNDS, SLOW_FILL = 6 << 20, 300, 0.002

Upload = Callable[[Any], torch.Tensor]
# When the frame was full, the reader had it, the upload's call returned, and the kernel ended.
Moments = tuple[float, ...]


def camera(address: str, pipe: Any) -> None:
    """Sends a frame when it is given a delay, and says when it was full once it is asked again."""
    with bufsrv.connect(address).writer("cpu", FRAME, slots=4, device="cpu") as writer:
        while (delay := pipe.recv()) is not None:
            with writer.loan(FRAME, "uint8") as frame:
                if delay:
                    time.sleep(delay)
                frame.numpy().fill(1)
                filled = time.perf_counter()
            pipe.send(pipe.recv() and filled)


def uploading_camera(address: str, pipe: Any) -> None:
    pinned = torch.empty(FRAME, dtype=torch.uint8, pin_memory=True)
    with bufsrv.connect(address).writer("cuda", FRAME, slots=4, device="cuda") as writer:
        while pipe.recv() is not None:
            with writer.loan(FRAME, "uint8") as frame:
                slot = frame.torch()
                pinned.numpy().fill(1)
                filled = time.perf_counter()
                slot.copy_(pinned, non_blocking=True)
            del slot
            pipe.send(pipe.recv() and filled)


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


def from_channel(pipe: Any, reader: bufsrv.Reader, upload: Upload, delay: float = 0) -> Moments:
    pipe.send(delay)
    with reader.recv() as frame:
        moments = use(frame, upload)
    pipe.send(True)
    return pipe.recv(), *moments


def report(results: dict[str, list[Moments]]) -> None:
    rows, totals = [], {}
    for name, rounds in results.items():
        moments = np.array(rounds)
        totals[name] = float(np.median(moments[:, -1] - moments[:, 0]))
        share = totals[name] / next(iter(totals.values()))
        steps = np.median(np.diff(moments), axis=0)
        rows.append([name, micros(totals[name]), f"{share:.2f}x", *map(micros, steps)])
    header = [
        "6 MiB from",
        "in all",
        "of the first",
        "handing over",
        "the upload's call",
        "the rest",
    ]
    print(table(header, rows))
    peer = next(iter(totals.values()))
    for name, total in totals.items():
        if name.startswith("a host"):
            verdict(f"{name} takes at most 1.3x a pinned upload", total <= 1.3 * peer)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    print(hardware(), "\n")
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
        for target in (camera, uploading_camera):
            ours, theirs = PROCESSES.Pipe()
            PROCESSES.Process(target=target, args=(server.address, theirs)).start()
            pipes.append(ours)
        from_host = partial(from_channel, pipes[0], client.reader("cpu"))
        from_gpu = partial(from_channel, pipes[1], client.reader("cuda"))
        buffer = client.empty(FRAME, "uint8", "cpu")
        cases: dict[str, Callable[[], Moments]] = {
            "the reader's own pinned memory": lambda: from_memory(pinned, by_torch),
            "the same, by a blocking `Tensor.copy_`": lambda: from_memory(pinned, out.copy_),
            "a host frame, by `Tensor.copy_`": lambda: from_host(by_torch),
            "a host frame, by `bufsrv.copy`": lambda: from_host(by_bufsrv),
            "a host frame that took over 2 ms to fill": lambda: from_host(by_torch, SLOW_FILL),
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
            pipe.send(None)
    report(results)


if __name__ == "__main__":
    main()
