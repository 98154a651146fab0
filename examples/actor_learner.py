"""Actors send rollouts to a learner's replay buffer through a queue, and follow its LSTM policy.

An episode shows one of four cues in its first step, and rewards naming that cue in its last.
"""

import collections
import multiprocessing
import random
from multiprocessing.queues import Queue

import torch

import bufsrv

ACTORS, ROLLOUTS, EPISODES, STEPS, CUES = 3, 100, 32, 5, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Rollout = dict[str, torch.Tensor]


class Policy(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.memory = torch.nn.LSTM(CUES, 32, batch_first=True)
        self.values = torch.nn.Linear(32, CUES)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.values(self.memory(observations)[0][:, -1])


def play(policy: Policy) -> Rollout:
    cues = torch.randint(CUES, (EPISODES,), device=DEVICE)
    observations = torch.zeros(EPISODES, STEPS, CUES, device=DEVICE)
    observations[:, 0] = torch.nn.functional.one_hot(cues, CUES)
    actions = torch.distributions.Categorical(logits=6 * policy(observations)).sample()
    return {"observations": observations, "actions": actions, "rewards": (actions == cues).float()}


def act(address: str, rollouts: "Queue[Rollout | None]") -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    client = bufsrv.connect(address)
    live = client.follow("policy")
    policy = live.unpack()
    policy.memory.flatten_parameters()  # On a GPU, cuDNN wants them in memory of its own.
    for _ in range(ROLLOUTS):
        live.refresh()  # The policy now has the newest weights.
        rollouts.put(client.share(play(policy)))
    rollouts.put(None)  # The actor may exit before the learner has read all that.


def learn(policy: Policy, optimizer: torch.optim.Optimizer, sample: list[Rollout]) -> None:
    batch = {key: torch.cat([rollout[key] for rollout in sample]) for key in sample[0]}
    values = policy(batch["observations"]).gather(1, batch["actions"][:, None])[:, 0]
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(values, batch["rewards"]).backward()
    optimizer.step()


def main() -> None:
    torch.set_num_threads(1)
    context = multiprocessing.get_context("spawn")
    policy = Policy().to(DEVICE)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    replay = collections.deque[Rollout](maxlen=200)  # Dropping a rollout frees its memory.
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        client.put(bufsrv.pack(policy), "policy", device=DEVICE, readonly=True)
        rollouts = context.Queue(8)
        for _ in range(ACTORS):
            context.Process(target=act, args=(server.address, rollouts), daemon=True).start()
        count = 0
        for _ in range(ACTORS):  # Each actor ends with a None.
            while (rollout := rollouts.get(timeout=120)) is not None:
                replay.append(rollout)
                learn(policy, optimizer, random.choices(replay, k=8))
                client.put(bufsrv.pack(policy), "policy", device=DEVICE, readonly=True)
                count += 1
        reward = torch.cat([rollout["rewards"] for rollout in list(replay)[-20:]]).mean()
        print(f"learned from {count} rollouts; the actors now earn {reward:.2f} of 1")


if __name__ == "__main__":
    main()
