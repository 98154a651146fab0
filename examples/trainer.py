"""A trainer pushes new weights to two workers, which take the newest whenever they are ready."""

import multiprocessing
import sys

import torch

import bufsrv

STEPS, WIDTH = 40, 1000


def work(address: str, number: int) -> None:
    client = bufsrv.connect(address)
    model = torch.nn.Linear(WIDTH, WIDTH, device="meta")
    version, step = 0, 0
    while step < STEPS:
        with client.get("policy", timeout=None, newer_than=version) as weights:
            # The old version goes when the model has let go of its tensors.
            model.load_state_dict(weights.torch(), assign=True)
            version, step = weights.version, int(weights.metadata["step"])
            with torch.no_grad():
                output = model(torch.ones(WIDTH, device=weights.device))
            if not (output == step * (WIDTH + 1)).all():
                sys.exit("the weights are a mixture of two steps")
    sys.stdout.write(f"worker {number} has reached step {step}\n")


def train(client: bufsrv.Client) -> None:
    model = torch.nn.Linear(WIDTH, WIDTH, device="cuda" if torch.cuda.is_available() else "cpu")
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, maximize=True)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        model(torch.ones_like(model.bias)).sum().backward()  # Each step adds 1 to every weight.
        optimizer.step()
        # With room for two versions, this waits until no worker has the one before the last.
        client.put(model.state_dict(), "policy", metadata={"step": str(step)}, timeout=None)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with bufsrv.Server(memory_limit="8MiB") as server:
        workers = [context.Process(target=work, args=(server.address, i)) for i in range(2)]
        for worker in workers:
            worker.start()
        train(bufsrv.connect(server.address))
        for worker in workers:
            worker.join()
        if any(worker.exitcode for worker in workers):
            sys.exit("a worker failed")


if __name__ == "__main__":
    main()
