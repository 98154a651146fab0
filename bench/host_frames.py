"""A frame from a process with no CUDA context, until the reader's kernel on it ends."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import bufsrv
from common import PROCESSES, hardware, micros, table, verdict

FRAME, ROUNDS = 6 << 20, 300


def camera(address: str, pipe: Any) -> None:
    """Fills and sends a frame when asked, and then says when it was full."""
    with bufsrv.connect(address).writer("frames", FRAME, slots=4, device="cpu") as writer:
        while pipe.recv():
            with writer.loan(FRAME, "uint8") as frame:
                frame.numpy().fill(1)
                filled = time.perf_counter()
            pipe.send(filled)


def finish_kernel(tensor: torch.Tensor) -> float:
    tensor.max()
    torch.cuda.synchronize()
    return time.perf_counter()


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

    def from_memory(source: Any, upload: Callable[[Any], torch.Tensor]) -> float:
        np.asarray(source).fill(1)
        start = time.perf_counter()
        return finish_kernel(upload(source)) - start

    def from_channel(upload: Callable[[Any], torch.Tensor]) -> float:
        ours.send(True)
        with reader.recv() as frame:
            end = finish_kernel(upload(frame))
        return end - float(ours.recv())

    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        ours, theirs = PROCESSES.Pipe()
        PROCESSES.Process(target=camera, args=(server.address, theirs)).start()
        reader, buffer = client.reader("frames"), client.empty(FRAME, "uint8", "cpu")
        cases = {
            "pinned memory in the same process": lambda: from_memory(pinned, by_torch),
            "pageable memory in the same process": lambda: from_memory(pageable, by_torch),
            "a frame, by `Tensor.copy_`": lambda: from_channel(by_torch),
            "a frame, by `bufsrv.copy`": lambda: from_channel(by_bufsrv),
            "a host buffer, by `bufsrv.copy`": lambda: from_memory(buffer, by_bufsrv),
        }
        rounds = [[case() for case in cases.values()] for _ in range(ROUNDS)]
        ours.send(False)
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    rows = [[name, micros(t), f"{t / times[0]:.2f}x"] for name, t in zip(cases, times, strict=True)]
    print(table(["6 MiB from", "until the kernel ends", "of pinned"], rows))
    for name, seconds in list(zip(cases, times, strict=True))[2:]:
        verdict(f"{name} takes at most 1.3x a pinned upload", seconds <= 1.3 * times[0])


if __name__ == "__main__":
    main()
