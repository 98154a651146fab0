"""Gives a queue to workers that fail always, sometimes and fatally, in every form of loop.

    worker_storm.py ADDRESS DEVICE ROUNDS SEED

In each round, every job that was sent is done or is still queued, and the stream ends well only if
its writer has sent every job. As in crash_storm.py, this process only forks.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import random
import select
import signal
import sys
import time

import numpy as np
import torch
from shared_arrays import shared

import bufsrv

ADDRESS, DEVICE = sys.argv[1:3]
ROUNDS, SEED = map(int, sys.argv[3:])
JOBS, WORKERS = 40, 4

sent, done, queued = shared(3, ROUNDS, JOBS)
ended_well, lost = shared(2, ROUNDS)


class Injected(Exception):
    pass


def inject():
    raise Injected


def terminate():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.raise_signal(signal.SIGTERM)


def crash():
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    raise MemoryError


DEATHS = [lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: os._exit(0), terminate, crash]


# Each loop returns at the end of the stream, and lets a failure out.


def plain_for(reader, work):
    for frame in reader:
        work(frame)


def for_and_with(reader, work):
    for frame in reader:
        with frame:
            work(frame)


def plain_recv(reader, work):
    while True:
        work(reader.recv())


def recv_and_with(reader, work):
    while True:
        with contextlib.suppress(Injected), reader.recv() as frame:
            work(frame)


def recv_and_finally(reader, work):
    while True:
        frame = reader.recv()
        try:
            work(frame)
        finally:
            frame.close()


def generator(reader, work):
    def frames():
        for frame in reader:
            with frame:
                yield frame

    for frame in frames():
        work(frame)


def batches(reader, work):
    while True:
        with contextlib.ExitStack() as stack:
            batch = [stack.enter_context(reader.recv())]
            try:
                batch.append(stack.enter_context(reader.recv(timeout=0.002)))
            except bufsrv.Timeout:
                pass
            except bufsrv.EndOfStream:
                return list(map(work, batch))
            list(map(work, batch))


def polling(ready):
    def loop(reader, work):
        while ready(reader):
            with contextlib.suppress(bufsrv.Timeout), reader.recv(timeout=0) as frame:
                work(frame)

    return loop


def async_for(reader, work):
    async def loop():
        async for frame in reader:
            work(frame)

    asyncio.run(loop())


LOOPS = [plain_for, for_and_with, plain_recv, recv_and_with, recv_and_finally, generator, batches]
LOOPS += [polling(lambda reader: select.select([reader], [], [])), polling(bufsrv.Reader.wait)]
LOOPS += [async_for]


def worker(number, loop, chance, fail, seed):
    rng = random.Random(seed)

    def work(frame):
        job = int(frame.torch().item())
        time.sleep(rng.uniform(0, 0.001))
        if rng.random() < chance:
            fail()
        done[number, job] = 1

    client = bufsrv.connect(ADDRESS)
    for _ in range(5):
        with contextlib.suppress(Injected), client.reader(f"jobs {number}") as reader:
            for tries in itertools.count():
                try:
                    with contextlib.suppress(bufsrv.EndOfStream):
                        loop(reader, work)
                    ended_well[number] = 1
                    return
                except bufsrv.WriterLost:
                    lost[number] = 1
                    return
                except Injected:
                    # With neither `with` nor `for`, only the reader's own block can tell of it.
                    if loop is plain_recv or tries == 100:
                        raise
                except bufsrv.Error as error:
                    assert "failed 20 times" in str(error)  # noqa: PT017
                    raise Injected from None


def in_with(open_writer, send_all):
    with open_writer() as writer:
        send_all(writer)


def in_finally(open_writer, send_all):
    writer = open_writer()
    try:
        send_all(writer)
    finally:
        writer.close()


def closed_last(open_writer, send_all):
    writer = open_writer()
    send_all(writer)
    writer.close()


def producer(number, form, cut_at, fail):
    def open_writer():
        return bufsrv.connect(ADDRESS).writer(f"jobs {number}", 8, mode="queue", device=DEVICE)

    def send_all(writer):
        writer.wait_readers(WORKERS)
        for job in range(JOBS):
            if job == cut_at:
                fail()
            try:
                writer.send(job, timeout=1 if DEVICE == "cpu" else 10)
            except bufsrv.Timeout:  # Every worker has failed.
                raise Injected from None
            sent[number, job] = 1

    with contextlib.suppress(Injected):
        form(open_writer, send_all)


def count_queued(number):
    client = bufsrv.connect(ADDRESS)
    while client.stats().clients > 1:  # until the daemon has heard of every death
        time.sleep(0.001)
    with contextlib.suppress(bufsrv.Timeout, bufsrv.EndOfStream, bufsrv.WriterLost):
        reader = client.reader(f"jobs {number}", timeout=0)
        while True:
            with reader.recv(timeout=0) as frame:
                queued[number, int(frame.numpy())] = 1


def start(*arguments):
    process = multiprocessing.get_context("fork").Process(
        target=arguments[0], args=arguments[1:], daemon=True
    )
    process.start()
    return process


def play(number, rng):
    # The first worker is healthy in most rounds, and the loops take turns.
    troubles = [(1, inject), (0.3, inject), (0.2, rng.choice(DEATHS)), (0.05, rng.choice(DEATHS))]
    is_healthy = rng.random() < 0.8
    workers = [
        start(
            worker,
            number,
            LOOPS[(number + 3 * index) % len(LOOPS)],
            *((0, inject) if index == 0 and is_healthy else rng.choice(troubles)),
            rng.random(),
        )
        for index in range(WORKERS)
    ]
    cut_at = rng.randrange(JOBS) if rng.random() < 0.4 else None
    cut = rng.choice([inject, crash, *DEATHS[:2], lambda: sys.exit(1)])
    writer = start(producer, number, rng.choice([in_with, in_finally, closed_last]), cut_at, cut)
    writer.join(60)
    workers[0].join(60 if is_healthy else 0.1)
    assert writer.exitcode is not None, "the writer hangs"
    assert workers[0].exitcode == 0 or not is_healthy, "the healthy worker hangs, or has failed"
    for each in workers:
        each.kill()
        each.join()
    start(count_queued, number).join(60)

    missing = np.flatnonzero(sent[number] & ~(done[number] | queued[number]))
    assert not missing.size, f"round {number} has lost the jobs {missing}"
    assert sent[number].all() or not ended_well[number], f"round {number} was cut, and ended well"
    if is_healthy:
        assert ended_well[number] if cut_at is None else lost[number], f"round {number} has no end"


if __name__ == "__main__":
    torch.set_num_threads(1)
    seeded = random.Random(SEED)
    for each in range(ROUNDS):
        play(each, seeded)
    print(
        f"{sent.sum()} jobs: {done.sum()} done and {queued.sum()} queued; {lost.sum()} streams cut"
    )
