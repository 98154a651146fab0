"""One data loader feeds three training processes, over several epochs.

python examples/loader.py          each gets every batch, as in a search for a learning rate
python examples/loader.py queue    they share out the batches
"""

import multiprocessing
import sys
from collections.abc import Iterator
from typing import Literal

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import bufsrv

RATES = (0.02, 0.05, 0.1)
EPOCHS, SAMPLES, BATCH, FEATURES = 4, 2048, 32, 8

Batch = dict[str, torch.Tensor]


class Batches(IterableDataset[Batch]):  # type: ignore[misc]
    """Each pass is one epoch. The tensors are the channel's own memory, on its device."""

    def __init__(self, reader: bufsrv.Reader) -> None:
        self.reader = reader

    def __iter__(self) -> Iterator[Batch]:
        return (frame.torch() for frame in self.reader)


def load(client: bufsrv.Client, mode: Literal["broadcast", "queue"]) -> None:
    inputs = torch.randn(SAMPLES, FEATURES, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    for _ in range(EPOCHS):
        # Closing the writer ends the epoch.
        with client.writer("batches", 4 * BATCH * (FEATURES + 1), mode=mode) as writer:
            writer.wait_readers(len(RATES))
            for x, y in DataLoader(dataset, BATCH, shuffle=True):
                writer.send({"x": x, "y": y})


def train(address: str, rate: float) -> None:
    model = torch.nn.Linear(FEATURES, 1, device="cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.SGD(model.parameters(), rate)
    # The batches are made already, so this loader has no batch size and no workers.
    loader = DataLoader(Batches(bufsrv.connect(address).reader("batches")), batch_size=None)
    for epoch in range(EPOCHS):
        samples = 0
        for batch in loader:
            optimizer.zero_grad()
            torch.autograd.backward(torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]))
            optimizer.step()
            samples += len(batch["x"])
        error = (model.weight.detach() - 1).abs().max()
        sys.stdout.write(f"rate {rate}, epoch {epoch}: {samples} samples, error {error:.4f}\n")


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with bufsrv.Server() as server:
        trainers = [context.Process(target=train, args=(server.address, rate)) for rate in RATES]
        for trainer in trainers:
            trainer.start()
        load(bufsrv.connect(server.address), "queue" if "queue" in sys.argv else "broadcast")
        for trainer in trainers:
            trainer.join()
        if any(trainer.exitcode for trainer in trainers):
            sys.exit("a trainer failed")


if __name__ == "__main__":
    main()
