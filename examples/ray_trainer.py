"""A trainer on one Ray node updates live models on three others. Here they share this machine.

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
        # A snapshot, so that the next step can start while workers still fetch this one. Since it
        # is read-only, the nodes pass it on to each other.
        return bufsrv.ray.share(self.client.put(bufsrv.pack(self.model), readonly=True, timeout=60))


class Worker:
    def __init__(self, weights: bufsrv.ray.Ref) -> None:
        bufsrv.ray.fetch(weights, name="policy")
        self.live = bufsrv.ray.connect().follow("policy")
        self.model = self.live.unpack().eval()  # Its tensors keep their addresses from now on.

    def update(self, weights: bufsrv.ray.Ref) -> None:
        # The workers of a node share one transfer, one copy and one version of the name.
        bufsrv.ray.fetch(weights, name="policy")
        self.live.refresh()

    def infer(self) -> int:
        """Returns the step that the weights are from, as their output shows."""
        with torch.no_grad():
            output = self.model(torch.ones_like(self.model.bias))
        return int(output.mean().item()) // (WIDTH + 1)


def on(node: str, kind: type, *arguments: Any) -> Any:
    return ray.remote(kind).options(num_cpus=0, resources={node: 1}).remote(*arguments)


def main() -> None:
    cluster = Cluster()
    try:
        for node in "abcd":
            cluster.add_node(
                resources={node: 2}, node_ip_address="127.0.0.1", include_dashboard=False
            )
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        trainer = on("a", Trainer)
        weights = trainer.step.remote()
        workers = [on(node, Worker, weights) for node in "bbcd"]
        for _ in range(STEPS):
            steps = ray.get([worker.infer.remote() for worker in workers])
            print("the workers are at steps", steps)
            weights = trainer.step.remote()
            ray.get([worker.update.remote(weights) for worker in workers])
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
