"""A worker that crashes again and again reads its checkpoint once. Even the daemon may crash.

Give it a .safetensors file of the model below, or it makes one.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time

import torch
from safetensors.torch import save_file

import bufsrv


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))


def work(address: str, checkpoint: str) -> None:
    with torch.device("meta"):  # which takes no memory, and no time
        model = make_model()
    client = bufsrv.connect(address)
    start = time.perf_counter()
    weights = client.load(checkpoint, "model", durable=True)
    model.load_state_dict(weights.torch(), assign=True)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        answer = model(torch.ones(1024, device=weights.device)).sum()
    print(f"version {weights.version} in {seconds * 1e3:.1f} ms, answer {answer:.4f}", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, bufsrv.Server() as server:
        checkpoint = sys.argv[1] if sys.argv[1:] else f"{folder}/model.safetensors"
        if not sys.argv[1:]:
            save_file(make_model().state_dict(), checkpoint)
        for attempt in range(3):
            if attempt == 2:
                print("Now the daemon is killed too.", flush=True)
                os.kill(server.pid, signal.SIGKILL)
            context = multiprocessing.get_context("spawn")
            worker = context.Process(target=work, args=(server.address, checkpoint))
            worker.start()
            worker.join()
            if worker.exitcode != -signal.SIGKILL:
                sys.exit("the worker failed before it had an answer")


if __name__ == "__main__":
    main()
