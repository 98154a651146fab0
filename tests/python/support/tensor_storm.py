"""Kills senders and receivers at seeded moments: tensor_storm.py ADDRESS DEVICE KILLS SEED.

Each victim is forked from this process, which uses no CUDA, and has a new pipe. So a message
that is in a pipe when its reader dies is abandoned. It prints how many messages were checked.
"""

import collections
import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
from multiprocessing.reduction import ForkingPickler

import torch
from shared_arrays import shared

import bufsrv

CHECKED, FAILED = range(2)
counts = shared(2)


def make(rng, device):
    mark = rng.randrange(1, 1 << 30)
    sizes = rng.choices([1, 50, 3000, 100_000, 400_000], k=rng.randrange(1, 4))
    return mark, [torch.full((size,), mark, dtype=torch.int32, device=device) for size in sizes]


def check(mark, tensors):
    assert all((each == mark).all() for each in tensors)
    counts[CHECKED] += 1


def send(client, device, rng, pipe, ready):
    client.share(make(rng, device))
    ready()
    kept = collections.deque(maxlen=2)
    while True:
        kept.append(client.share(make(rng, device), timeout=60))
        pipe.send(kept[-1])
        if rng.random() < 0.05:
            ForkingPickler.dumps(kept[0])  # which nobody reads
        check(*kept[0])


def receive(client, device, rng, pipe, ready):
    client.share(make(rng, device))
    ready()
    kept = []
    try:
        while True:
            kept.append(pipe.recv())
            check(*kept[-1])
            if len(kept) > 4:
                check(*kept.pop(rng.randrange(len(kept))))
    except (EOFError, OSError) as error:
        if isinstance(error, bufsrv.Error):
            raise
    while True:  # Its sender has died, and the next one takes what memory it can get.
        for message in kept:
            check(*message)
        time.sleep(0.001)


def start(role, address, device, seed, pipe, other_end):
    """Returns the pid, and a descriptor that is readable once the process is at work."""
    started, starting = os.pipe()
    if pid := os.fork():
        os.close(starting)
        pipe.close()
        return pid, started
    try:
        signal.alarm(120)
        other_end.close()
        role(bufsrv.connect(address), device, random.Random(seed), pipe, lambda: os.close(starting))
    except BrokenPipeError:
        signal.pause()
    except BaseException:
        traceback.print_exc()
        counts[FAILED] = 1
    os._exit(1)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def main(address, device, kills, seed):
    torch.set_num_threads(1)
    rng, survivor = random.Random(seed), None
    for _ in range(int(kills) // 2):
        reader, writer = multiprocessing.Pipe(duplex=False)
        pair = [
            start(receive, address, device, rng.random(), reader, writer),
            start(send, address, device, rng.random(), writer, reader),
        ]
        for _, started in pair:
            os.read(started, 1)
            os.close(started)
        rng.shuffle(pair)
        for victim in filter(None, [survivor, pair[0][0]]):
            time.sleep(rng.random() * 0.01)
            kill(victim)
        survivor = pair[1][0]  # It lives on beside the next pair.
    kill(survivor)
    assert not counts[FAILED]
    print(counts[CHECKED])


if __name__ == "__main__":
    main(*sys.argv[1:])
