"""Trainers, followers and the daemon are killed at seeded moments."""

import os
import random
import signal
import time

import numpy as np
import pytest
from helpers import EFFORT, MIB, eventually

import bufsrv

NAMES = "abc"
SIZE = 16 * MIB

# Each reports once it has made progress, and then goes on until it is killed. A version's bytes are
# all the same, and its metadata has their value.
COMMON = """
import contextlib, numpy as np, random
name, device, size = receive()
rng = random.Random(name)
def go_on(step):
    for count in range(1 << 60):
        with contextlib.suppress(bufsrv.Unavailable, bufsrv.Timeout):
            step(count)
            if os.path.exists(path := f"{client.address}/report-{os.getpid()}"):
                os.remove(path), send(count)
"""
TRAINER = """
def step(count):
    value = count % 256
    half = np.full(size // 2, value, "uint8")
    client.put({"x": half, "y": half.copy()}, rng.choice("abc"), device=device, timeout=0.2,
               metadata={"value": str(value)}, durable=True, readonly=True, evictable=True)
    time.sleep(0.02)
go_on(step)
"""
EVICTOR = """
def step(count):
    with contextlib.suppress(bufsrv.InvalidArgument):
        client.evict(rng.choice("abc"))
    time.sleep(0.01)
go_on(step)
"""
FOLLOWER = """
live = None
def step(count):
    global live
    if live is None:
        live = client.follow(name, timeout=1)
    try:
        live.wake(1)
        for _ in range(2):
            value = int(live.metadata["value"])
            assert all((entry[::4099].numpy() == value).all() for entry in live.values())
            before = live.version
            with contextlib.suppress(bufsrv.OutOfMemory):
                assert live.refresh() == (live.version > before)
    finally:
        live.sleep()
go_on(step)
"""


@pytest.mark.parametrize("seed", range(max(1, int(EFFORT))))
def test_no_mix_is_seen_nothing_is_lost_and_memory_comes_back(serve, spawn, device, seed):
    rng = random.Random(seed)
    server, client = serve(memory_limit=f"cuda={2 * SIZE}")
    for name in NAMES:
        halves = {key: np.zeros(SIZE // 2, "uint8") for key in "xy"}
        how = {"durable": True, "readonly": True, "evictable": True}
        client.put(halves, name, device=device, metadata={"value": "0"}, **how)

    def start(code, name):
        child = spawn(server.address, COMMON + code)
        child.send((name, device, SIZE))
        return child

    def await_progress(child):
        open(f"{server.address}/report-{child.pid}", "w").close()
        child.receive()

    roles = [(TRAINER, "t"), (EVICTOR, "e"), *((FOLLOWER, name) for name in NAMES)]
    children = [start(*role) for role in roles]
    for victim in rng.sample([*range(len(roles)), "daemon", "daemon", "daemon"] * 2, 16):
        for child in children:
            await_progress(child)
        versions = [item.version for item in client.list()]
        time.sleep(rng.random() / 20)
        if victim == "daemon":
            pid = server.pid
            os.kill(pid, signal.SIGKILL)
            eventually(lambda pid=pid: server.pid != pid)
        else:
            children[victim].kill()
            children[victim] = start(*roles[victim])
        now = [item.version for item in client.list()]
        assert all(old <= new for old, new in zip(versions, now, strict=True))

    for child in children:
        await_progress(child)
        child.kill()
    for name in NAMES:
        with client.get(name, timeout=20) as bundle:
            value = int(bundle.metadata["value"])
            assert all((array == value).all() for array in bundle.numpy().values())
        client.delete(name)
    eventually(lambda: bufsrv.connect(server.address).stats().reserved_bytes == 0)
