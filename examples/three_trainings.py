"""A search for a learning rate: three trainings share a loader, which makes each batch once."""

import multiprocessing
import sys
from collections.abc import Iterable

import torch
from training import DEVICE, Spots, train

import bufsrv.torch

RATES, EPOCHS = (0.01, 0.02, 0.04), 3


def try_rate(rate: float) -> None:
    torch.manual_seed(0)
    with bufsrv.torch.SharedLoader("spots") as loader:
        train(loader, EPOCHS, rate)


def main() -> None:
    # They could as well be programs that are started apart.
    context = multiprocessing.get_context("spawn")
    trainings = [context.Process(target=try_rate, args=(rate,), daemon=True) for rate in RATES]
    for training in trainings:
        training.start()
    loader: Iterable[object] = bufsrv.torch.DataLoader(
        Spots(), 32, shuffle=True, num_workers=2, device=DEVICE
    )
    bufsrv.torch.serve_loader(loader, "spots", readers=len(RATES), epochs=EPOCHS)
    for training in trainings:
        training.join()
    if any(training.exitcode for training in trainings):
        sys.exit("a training failed")


if __name__ == "__main__":
    main()
