"""Actors step vectors of environments, and call one policy that a learner refreshes meanwhile.

The actors have NumPy arrays alone, so they never start CUDA. In each environment a point must walk
to its goal.
"""

import multiprocessing

import numpy as np
import torch

import bufsrv

ACTORS, ENVIRONMENTS, STEPS, UPDATES = 4, 32, 8, 200
MOVES = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], np.float32) / 20


def act(policy: bufsrv.Stub, address: str, seed: int) -> None:
    rng = np.random.default_rng(seed)
    client = bufsrv.connect(address)
    rollouts = client.writer("rollouts", 1 << 16, slots=1, mode="queue", device="cpu")
    while True:
        points, goals = rng.uniform(-1, 1, (2, ENVIRONMENTS, 2)).astype(np.float32)
        steps = []
        for _ in range(STEPS):
            states = np.hstack([points, goals])
            reply = policy(states)
            before = np.linalg.norm(goals - points, axis=1)
            points = points + MOVES[reply["actions"]]
            gains = (before - np.linalg.norm(goals - points, axis=1)) * 20
            steps.append({"states": states, "actions": reply["actions"], "rewards": gains})
        rollout = {key: np.stack([step[key] for step in steps]) for key in steps[0]}
        rollouts.send(rollout, metadata={"update": reply["update"]})


def serve(address: str) -> None:
    client = bufsrv.connect(address)
    weights = client.follow("weights", timeout=None)
    model = weights.unpack().requires_grad_(False)

    def choose(states: torch.Tensor) -> dict[str, object]:
        weights.refresh()  # between two batches, so no call sees a mix of versions
        actions = torch.distributions.Categorical(logits=model(states)).sample()
        return {"actions": actions, "update": weights.metadata["update"]}

    client.serve("policy", choose, max_batch=ACTORS, device=weights.device)


def learn(client: bufsrv.Client) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Linear(4, len(MOVES), device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    client.put(bufsrv.pack(model), "weights", metadata={"update": "0"}, readonly=True)
    with client.reader("rollouts", timeout=120) as rollouts:
        for update in range(1, UPDATES + 1):
            with rollouts.recv(timeout=120) as frame:
                batch = {key: value.to(device, copy=True) for key, value in frame.torch().items()}
                seen = frame.metadata["update"]
            chances = torch.distributions.Categorical(logits=model(batch["states"]))
            optimizer.zero_grad()
            (-chances.log_prob(batch["actions"]) * batch["rewards"]).mean().backward()
            optimizer.step()
            label = {"update": str(update)}
            client.put(bufsrv.pack(model), "weights", metadata=label, readonly=True)
    print(f"with the weights of update {seen}, a step earns {batch['rewards'].mean():.2f} of 1")


def main() -> None:
    fork = multiprocessing.get_context("fork")
    torch.set_num_threads(1)
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        fork.Process(target=serve, args=(server.address,), daemon=True).start()
        for seed in range(ACTORS):
            arguments = client.stub("policy"), server.address, seed
            fork.Process(target=act, args=arguments, daemon=True).start()
        learn(client)
        for child in multiprocessing.active_children():
            child.kill()


if __name__ == "__main__":
    main()
