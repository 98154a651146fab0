"""Three models, each in a process of its own, share a GPU that has room for one.

Without a GPU, all three stay in host memory.
"""

import multiprocessing
import sys

import torch

import bufsrv

ROUNDS, WIDTH = 10, 2000


def build(value: int) -> torch.nn.Module:
    model = torch.nn.Linear(WIDTH, WIDTH, bias=False)
    torch.nn.init.constant_(model.weight, value)
    return model


def serve(address: str, number: int) -> None:
    live = bufsrv.connect(address).follow(f"model/{number}", timeout=None)
    model, data = live.unpack(), torch.ones(WIDTH, device=live.device)
    for _ in range(ROUNDS):
        live.wake()  # This waits for its turn, and evicts the model that ran last.
        with torch.no_grad():
            output = model(data)
        live.sleep()
        if not (output == number * WIDTH).all():
            sys.exit("these are another model's weights")
    sys.stdout.write(f"model {number} has answered {ROUNDS} times\n")


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with bufsrv.Server(memory_limit="cuda=16MiB") as server:
        client = bufsrv.connect(server.address)
        for number in 1, 2, 3:
            client.put(bufsrv.pack(build(number)), f"model/{number}", readonly=True, evictable=True)
        workers = [context.Process(target=serve, args=(server.address, i)) for i in (1, 2, 3)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        if any(worker.exitcode for worker in workers):
            sys.exit("a worker failed")
        print("resident:", sum(item.resident for item in client.list()))


if __name__ == "__main__":
    main()
