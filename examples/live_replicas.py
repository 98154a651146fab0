"""A trainer updates two replicas that replay CUDA graphs. Without a GPU, they run eagerly."""

import multiprocessing
import sys
from collections.abc import Callable
from multiprocessing.synchronize import Barrier

import torch

import bufsrv

STEPS, WIDTH = 40, 1000


def capture(model: torch.nn.Module, data: torch.Tensor) -> Callable[[], torch.Tensor]:
    if not data.is_cuda:
        return lambda: model(data)
    model(data)  # A capture needs a first run.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(data)

    def replay() -> torch.Tensor:
        graph.replay()
        return output

    return replay


def serve(address: str, number: int, started: Barrier) -> None:
    torch.set_grad_enabled(False)
    live = bufsrv.connect(address).follow("policy", timeout=None)
    # A graph has only their addresses, so both must outlive it.
    model, data = live.unpack().eval(), torch.ones(WIDTH, device=live.device)
    infer = capture(model, data)
    started.wait(timeout=120)
    while True:
        step = int(live.metadata["step"])
        if not (infer() == step * (WIDTH + 1)).all():
            sys.exit("the weights are not those of this step")
        if step == STEPS:
            break
        live.refresh(timeout=None)  # The model and its graph now have the newest weights.
    sys.stdout.write(f"replica {number} has reached step {step}\n")


def train(client: bufsrv.Client, started: Barrier) -> None:
    model = torch.nn.Linear(WIDTH, WIDTH, device="cuda" if torch.cuda.is_available() else "cpu")
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, maximize=True)
    for step in range(STEPS + 1):
        client.put(bufsrv.pack(model), "policy", metadata={"step": str(step)}, readonly=True)
        if step == 0:
            started.wait(timeout=120)
        optimizer.zero_grad()
        model(torch.ones_like(model.bias)).sum().backward()  # Each step adds 1 to every weight.
        optimizer.step()


def main() -> None:
    context = multiprocessing.get_context("spawn")
    started = context.Barrier(3)
    with bufsrv.Server() as server:
        replicas = [
            context.Process(target=serve, args=(server.address, i, started)) for i in range(2)
        ]
        for replica in replicas:
            replica.start()
        train(bufsrv.connect(server.address), started)
        for replica in replicas:
            replica.join()
        if any(replica.exitcode for replica in replicas):
            sys.exit("a replica failed")


if __name__ == "__main__":
    main()
