"""Kills callers, replicas and the daemon at seeded moments.

    call_storm.py ADDRESS DEVICE KILLS SEED

Every call gets its own reply or an error, and none outlasts its timeout. A call with no timeout
always ends. Afterwards the daemon has no buffer left. This process only forks.
"""

import asyncio
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
from shared_arrays import shared

import bufsrv

ADDRESS, DEVICE = sys.argv[1:3]
KILLS, SEED = map(int, sys.argv[3:])
CALLERS = 4
LEEWAY = 5  # seconds, for a machine that is busy with other tests
SIZES = [1, 1, 1, 900, 900, 70_000]

REPLIES, TIMEOUTS, REFUSALS, FATAL = range(4)
outcomes, stopping = shared(CALLERS, 4), shared(1)
fork = multiprocessing.get_context("fork")


def model(x):
    if (x[:, 0] % 50 == 0).any():
        raise ValueError(f"refused {x[:, 0].tolist()}")
    return {"next": x + 1, "tiled": np.tile(x, 3) if isinstance(x, np.ndarray) else x.tile(3)}


def serve(_, seed):
    options = {"framework": "numpy"} if DEVICE == "cpu" else {"device": DEVICE}
    max_wait = random.Random(seed).choice([0, 0.002])
    bufsrv.connect(ADDRESS).serve("f", model, max_batch=8, max_wait=max_wait, **options)


@contextlib.contextmanager
def one_call(index, rng):
    """Gives the request, the timeout, and a function that checks the reply."""
    number, timeout = rng.randrange(1 << 40), rng.choice([None, None, 0.002, 0.05])
    request = np.full(rng.choice(SIZES), number)
    if DEVICE != "cpu" and index % 2:
        request = sys.modules["torch"].from_numpy(request).to(DEVICE)

    def check(reply):
        assert (len(reply["next"]), len(reply["tiled"])) == (len(request), 3 * len(request))
        assert (reply["next"] == number + 1).all()
        assert (reply["tiled"] == number).all()

    start, outcome = time.monotonic(), REPLIES
    try:
        yield request, timeout, check
    except bufsrv.Timeout:
        assert timeout is not None
        outcome = TIMEOUTS
    except bufsrv.RemoteError as error:
        outcome = REFUSALS if str(error).endswith(f"refused [{number}]") else FATAL
        if outcome == FATAL and "3 replicas have died" not in str(error):
            raise
    assert timeout is None or time.monotonic() - start < timeout + LEEWAY
    outcomes[index, outcome] += 1


def call(index, seed):
    stub, rng = bufsrv.connect(ADDRESS).stub("f"), random.Random(seed)

    async def task():
        while not stopping[0]:
            with one_call(index, rng) as (request, timeout, check):
                check(await stub.acall(request, timeout))

    async def main():
        await asyncio.gather(*(task() for _ in range(6)))

    if index >= CALLERS // 2:
        asyncio.run(main())
    while not stopping[0]:
        with one_call(index, rng) as (request, timeout, check):
            check(stub(request, timeout))


def until_connected(role, index, seed):
    while True:
        with contextlib.suppress(bufsrv.Unavailable):
            bufsrv.connect(ADDRESS)
            break
    try:
        role(index, seed)
    except bufsrv.Unavailable as error:  # The daemon may die once more in between.
        if not str(error).startswith("connect"):
            raise
        until_connected(role, index, seed)


def wait_until(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, what
        time.sleep(0.002)


def storm(processes):
    rng = random.Random(SEED)
    roles = [call] * CALLERS + [serve] * 2

    def start(index):
        arguments = roles[index], index, rng.random()
        processes[index] = fork.Process(target=until_connected, args=arguments)
        processes[index].start()

    for index in range(len(roles)):
        start(index)
    for _ in range(KILLS):
        answered = outcomes[:, REPLIES].sum()
        wait_until(lambda n=answered: outcomes[:, REPLIES].sum() > n + 5, "no call is answered")
        time.sleep(rng.uniform(0, 0.02))
        assert all(each.is_alive() for each in processes.values()), "a process has failed"
        victim = rng.choice([*processes, *list(processes)[CALLERS:], None])
        if victim is None:
            with contextlib.suppress(ProcessLookupError, ValueError, FileNotFoundError):
                os.kill(int(Path(ADDRESS, "daemon.pid").read_text()), signal.SIGKILL)
        else:
            processes[victim].kill()
            processes[victim].join()
            start(victim)
    stopping[0] = True
    for index in range(CALLERS):
        processes[index].join(60)
        assert processes[index].exitcode == 0
    client = bufsrv.connect(ADDRESS)
    wait_until(lambda: client.stats().buffers == 0, "buffers are left")
    assert all(processes[index].is_alive() for index in range(CALLERS, len(roles)))


if DEVICE != "cpu":
    import torch  # noqa: F401
started = {}
try:
    storm(started)
finally:
    for process in started.values():
        process.kill()
totals = outcomes.sum(0)
print(dict(zip(["replies", "timeouts", "refusals", "fatal"], totals.tolist(), strict=True)))
assert totals[REPLIES] > 10 * totals[FATAL]
