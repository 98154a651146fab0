"""A trainer on one Ray node updates workers on two. Here the three nodes share this machine.

scripts/loopback-only python examples/ray_trainer.py
"""

from typing import Any

import ray
import torch
from ray.cluster_utils import Cluster

import bufsrv.ray

STEPS, WIDTH = 5, 1000


class Trainer:
    def __init__(self) -> None:
        self.client = bufsrv.ray.connect()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = torch.nn.Linear(WIDTH, WIDTH, device=device)
        for parameter in self.model.parameters():
            torch.nn.init.zeros_(parameter)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1, maximize=True)

    def step(self) -> bufsrv.ray.Ref:
        self.optimizer.zero_grad()
        self.model(torch.ones_like(self.model.bias)).sum().backward()  # adds 1 to every weight
        self.optimizer.step()
        # A snapshot, so that the next step can start while workers still fetch this one.
        return bufsrv.ray.share(self.client.put(self.model.state_dict(), timeout=60))


class Worker:
    def __init__(self) -> None:
        self.model = torch.nn.Linear(WIDTH, WIDTH, device="meta")

    def update(self, weights: bufsrv.ray.Ref) -> int:
        """Returns the step that the weights are from, as their output shows."""
        # The workers of a node share one transfer, and one copy.
        self.model.load_state_dict(bufsrv.ray.fetch(weights).torch(), assign=True)
        with torch.no_grad():
            output = self.model(torch.ones_like(self.model.bias))
        return int(output.mean().item()) // (WIDTH + 1)


def on(node: str, kind: type) -> Any:
    return ray.remote(kind).options(num_cpus=0, resources={node: 1}).remote()


def main() -> None:
    cluster = Cluster()
    try:
        for node in ("a", "b", "c"):
            cluster.add_node(
                resources={node: 2}, node_ip_address="127.0.0.1", include_dashboard=False
            )
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        trainer, workers = on("a", Trainer), [on(node, Worker) for node in "bbcc"]
        for _ in range(STEPS):
            weights = trainer.step.remote()
            steps = ray.get([worker.update.remote(weights) for worker in workers])
            print("the workers are at steps", steps)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
