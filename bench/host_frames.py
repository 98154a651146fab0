"""A frame from a process with no CUDA context, until the reader's kernel on it ends.

Its peer is the fastest way there is: the reader uploads pinned memory of its own. Beside them is a
frame that a writer with a context uploads from pinned memory, into a GPU's channel.
"""

import statistics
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


def camera(address: str, pipe: Any) -> None:
    """Fills and sends a frame when asked, and says when it was full once it is asked again."""
    with bufsrv.connect(address).writer("cpu", FRAME, slots=4, device="cpu") as writer:
        while pipe.recv():
            with writer.loan(FRAME, "uint8") as frame:
                frame.numpy().fill(1)
                filled = time.perf_counter()
            pipe.send(pipe.recv() and filled)


def uploading_camera(address: str, pipe: Any) -> None:
    pinned = torch.empty(FRAME, dtype=torch.uint8, pin_memory=True)
    with bufsrv.connect(address).writer("cuda", FRAME, slots=4, device="cuda") as writer:
        while pipe.recv():
            with writer.loan(FRAME, "uint8") as frame:
                slot = frame.torch()
                pinned.numpy().fill(1)
                filled = time.perf_counter()
                slot.copy_(pinned, non_blocking=True)
            del slot
            pipe.send(pipe.recv() and filled)


def finish_kernel(tensor: torch.Tensor) -> float:
    tensor.max()
    torch.cuda.synchronize()
    return time.perf_counter()


def from_memory(source: Any, upload: Callable[[Any], torch.Tensor]) -> float:
    np.asarray(source).fill(1)
    start = time.perf_counter()
    return finish_kernel(upload(source)) - start


def from_channel(pipe: Any, reader: bufsrv.Reader, upload: Callable[[Any], torch.Tensor]) -> float:
    pipe.send(True)
    with reader.recv() as frame:
        end = finish_kernel(upload(frame))
    pipe.send(True)
    return end - float(pipe.recv())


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
        cases: dict[str, Callable[[], float]] = {
            "the reader's own pinned memory": lambda: from_memory(pinned, by_torch),
            "a host frame, by `Tensor.copy_`": lambda: from_host(by_torch),
            "a host frame, by `bufsrv.copy`": lambda: from_host(by_bufsrv),
            "a host buffer, by `bufsrv.copy`": lambda: from_memory(buffer, by_bufsrv),
            "a writer that uploads pinned memory": lambda: from_gpu(bufsrv.Buffer.torch),
            "the reader's own pageable memory": lambda: from_memory(pageable, by_torch),
        }
        # In turns of 20, since each case would otherwise start with another's data in the caches.
        turns = [
            [[case() for _ in range(20)] for case in cases.values()] for _ in range(ROUNDS // 20)
        ]
        for pipe in pipes:
            pipe.send(False)
    times = [statistics.median(np.ravel(each)) for each in zip(*turns, strict=True)]
    rows = [[name, micros(t), f"{t / times[0]:.2f}x"] for name, t in zip(cases, times, strict=True)]
    print(table(["6 MiB from", "until the kernel ends", "of the first"], rows))
    for name, seconds in list(zip(cases, times, strict=True))[1:4]:
        verdict(f"{name} takes at most 1.3x a pinned upload", seconds <= 1.3 * times[0])


if __name__ == "__main__":
    main()
