"""Memory comes back after kills and abandoned messages, and many twins take little of it."""

import math
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import EFFORT, eventually

import bufsrv

STORM = Path(__file__).parents[1] / "support/tensor_storm.py"


def is_all_free(client):
    stats = client.stats()
    return (stats.buffers, stats.reserved_bytes) == (0, 0)


@pytest.mark.timeout(500)
def test_senders_and_receivers_are_killed_at_random(serve, device):
    """On a GPU each victim takes a second to start, so $BUFSRV_TENSOR_KILLS may ask for more."""
    server, client = serve(ticket_ttl=2, pool_ttl=0.1)
    kills = int(os.environ.get("BUFSRV_TENSOR_KILLS", (1000 if device == "cpu" else 24) * EFFORT))
    count = max(4, len(os.sched_getaffinity(0)) // 2)
    words = [sys.executable, STORM, server.address, device, str(2 * math.ceil(kills / count / 2))]
    storms = [
        subprocess.Popen([*words, str(seed)], stdout=subprocess.PIPE) for seed in range(count)
    ]
    checked = [storm.communicate(timeout=480)[0] for storm in storms]
    assert [storm.returncode for storm in storms] == [0] * count
    assert sum(map(int, checked)) > kills
    eventually(lambda: is_all_free(client))


def test_an_abandoned_message_lasts_until_its_sender_has_gone_and_the_ttl_has_passed(
    serve, spawn, device
):
    server, client = serve(ticket_ttl=0.3, pool_ttl=0.1)
    code = f"""
        import torch
        from multiprocessing.reduction import ForkingPickler
        tensor = torch.ones(3, device={device!r})
        send([bytes(ForkingPickler.dumps(client.share(tensor))), client.dumps(tensor, opens=2)])
        receive()
    """
    child = spawn(server.address, code)
    message, data = child.receive()
    time.sleep(1)
    assert pickle.loads(data).sum() == 3
    assert client.stats().buffers == 2
    child.kill()
    eventually(lambda: is_all_free(client))
    with pytest.raises(bufsrv.NotFound, match="--ticket-ttl"):
        pickle.loads(message).sum()


@pytest.mark.parametrize(("count", "nbytes"), [(100_000, 2_000), (2_000, 1_100_000)])
def test_a_replay_buffer_takes_few_descriptors_and_little_more_than_its_size(
    spawn, device, count, nbytes
):
    code = f"""
        import random, resource, torch
        from multiprocessing.reduction import ForkingPickler
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        with bufsrv.Server(memory_limit="4GiB") as server, bufsrv.connect(server.address) as client:
            sizes = {nbytes} - 48, 32, 16
            rollout = [torch.zeros(size, dtype=torch.uint8, device={device!r}) for size in sizes]
            def receive_rollout(number):
                return pickle.loads(ForkingPickler.dumps(client.share((number, rollout))))
            kept = [receive_rollout(number) for number in range({count})]
            send(client.stats().reserved_bytes)
            rng = random.Random(0)
            for number in range(2000):
                kept[rng.randrange({count})] = receive_rollout(number)
            send(client.stats().reserved_bytes)
            send(len({{each.data_ptr() for _, tensors in kept for each in tensors}}))
    """
    child = spawn("", code)
    assert child.receive() <= 1.25 * count * nbytes
    assert child.receive() <= 1.25 * count * nbytes
    assert child.result() == 3 * count
