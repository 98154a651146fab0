"""Ends and pauses a channel's writers and readers at seeded random moments.

    crash_storm.py ADDRESS DEVICE MODE KILLS SEED

A peer is killed, or is made to raise or exit wherever it is. One writer and one reader are spared.
Peers keep their records in memory that outlives them.
They are forked, which is quick, so this process itself never connects and never uses the GPU.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import deque

import numpy as np
import torch
from shared_arrays import shared

import bufsrv

ADDRESS, DEVICE, MODE = sys.argv[1:4]
KILLS, SEED = map(int, sys.argv[4:])
SLOTS, LONGEST = 4, 1 << 14
PEERS = KILLS + 6
LASTING_WRITER, LASTING_READER = 0, 1


steps = shared(PEERS)  # how many frames each peer has handled
finished = shared(PEERS)  # how many of each writer's frames are known to be finished
acknowledged = shared(PEERS, 1 << 22, dtype=np.uint8)  # by writer and sequence
losses, redeliveries, failures = shared(3, PEERS)
stop = shared(1)


def pattern(ramp, writer, sequence):
    return ramp[: 1 + (writer * 7919 + sequence * 104729) % LONGEST] + (
        writer << 40 | sequence << 16
    )


def keep_gpu_busy():
    if DEVICE != "cpu":
        torch.cuda._sleep(200_000)


def write(me):
    ramp = torch.arange(LONGEST, device=DEVICE)
    client = bufsrv.connect(ADDRESS)
    with client.writer("c", 8 * LONGEST, slots=SLOTS, mode=MODE, device=DEVICE) as writer:
        for sequence in itertools.count():
            values = pattern(ramp, me, sequence)
            with writer.loan(values.shape, "int64", metadata={"by": str(me)}) as frame:
                for target, half in zip(frame.torch().chunk(2), values.chunk(2), strict=True):
                    keep_gpu_busy()
                    target.copy_(half)
                del target
            if DEVICE == "cpu" or (sequence % 8 == 0 and not torch.cuda.synchronize()):
                finished[me] = sequence + 1
            steps[me] += 1
            if stop[0]:
                break
            if MODE == "latest":
                time.sleep(0)  # Nothing else would ever make it give up its core.
        # The ring has not shrunk.
        assert len([writer.loan((), "int8", timeout=20) for _ in range(SLOTS)]) == SLOTS


def read(me):
    ramp = torch.arange(LONGEST, device=DEVICE)
    torn = torch.zeros((), dtype=torch.int64, device=DEVICE)
    held, last = deque(), {}

    def release():
        frame = held.popleft()
        writer = int(frame.metadata["by"])
        keep_gpu_busy()
        torn.add_((frame.torch() != pattern(ramp, writer, frame.sequence)).sum())
        assert (DEVICE != "cpu" and steps[me] % 8) or torn == 0, "a frame changed while it was held"
        if MODE == "queue" or me == LASTING_READER:
            assert frame.redelivered or not acknowledged[writer, frame.sequence], "a duplicate"
            acknowledged[writer, frame.sequence] = 1

    reader = bufsrv.connect(ADDRESS).reader("c")
    while True:
        try:
            held.append(reader.recv(timeout=0.002 if held else None))
        except bufsrv.Timeout:
            release()
            continue
        except bufsrv.WriterLost:
            losses[me] += 1
            continue
        except bufsrv.EndOfStream:
            break
        writer, sequence = int(held[-1].metadata["by"]), held[-1].sequence
        torn.add_((held[-1].torch() != pattern(ramp, writer, sequence)).sum())
        if held[-1].redelivered:
            redeliveries[me] += 1
        else:
            gap = sequence - last.get(writer, sequence - 1)
            assert gap == 1 if MODE == "broadcast" else gap > 0, "a gap, or out of order"
            last[writer] = sequence
        if len(held) > me % 2:
            release()
        steps[me] += 1
    while held:
        release()
    assert torn == 0, "a torn frame"


class Injected(Exception):
    pass


# What each signal's handler raises, and the exit status that follows.
ENDINGS = {
    signal.SIGINT: (KeyboardInterrupt, 1),
    signal.SIGUSR1: (Injected, 1),
    signal.SIGTERM: (lambda: SystemExit(143), 143),
    signal.SIGUSR2: (lambda: sys.exit(0), 0),  # for readers, since a writer's stream would end well
}


def end(number, frame):
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    raise ENDINGS[number][0]()


def run(role, me):
    for number in ENDINGS:
        signal.signal(number, end)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDINGS)
        role(me)
    except (AssertionError, bufsrv.Error):
        failures[me] = 1
        raise


def start(role, me):
    process = multiprocessing.get_context("fork").Process(target=run, args=(role, me), daemon=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDINGS)
    process.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDINGS)
    return process


def await_steps(peers, *awaited):
    before = steps.copy()
    deadline = time.monotonic() + 60
    while any(steps[me] == before[me] for me in awaited):
        assert all(process.is_alive() for _, process in peers.values()), "a peer has failed"
        assert time.monotonic() < deadline, "the channel hangs"
        time.sleep(0.001)


def kill(process, number=signal.SIGKILL):
    os.kill(process.pid, number)
    process.join(60)
    status = ENDINGS[number][1] if number in ENDINGS else -number
    assert process.exitcode == status, f"{number!r} gave the status {process.exitcode}"
    assert not failures.any(), "a peer has failed"


def storm(peers):
    rng = random.Random(SEED)
    peers[LASTING_READER] = read, start(read, LASTING_READER)
    peers[LASTING_WRITER] = write, start(write, LASTING_WRITER)
    await_steps(peers, LASTING_READER)
    peers |= {me: (role, start(role, me)) for me, role in enumerate([write, read] * 2, 2)}
    for me in range(len(peers), PEERS):
        victim = rng.choice(list(peers)[2:])
        # The others may be killed while they attach.
        is_attached = rng.random() < 0.8
        if is_attached:
            await_steps(peers, victim)
        time.sleep(rng.uniform(0, 0.01))
        if rng.random() < 0.3:
            paused = rng.choice(list(peers.values()))[1].pid
            os.kill(paused, signal.SIGSTOP)
            time.sleep(rng.uniform(0, 0.02))
            os.kill(paused, signal.SIGCONT)
        role, process = peers.pop(victim)
        # While it starts, PyTorch may turn an exception into another, or swallow it.
        endings = list(ENDINGS)[: None if role is read else -1] if is_attached else []
        kill(process, rng.choice([signal.SIGKILL] * 2 + endings))
        await_steps(peers, LASTING_WRITER, LASTING_READER)
        peers[me] = role, start(role, me)

    for me in list(peers)[2:]:
        kill(peers.pop(me)[1])
    await_steps(peers, LASTING_WRITER, LASTING_READER)
    time.sleep(0.2)  # for the daemon to hear of the deaths, so that the lasting writer is the last
    stop[0] = 1
    for _, process in peers.values():
        process.join(60)
        assert process.exitcode == 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    living = {}
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [process.kill() for _, process in living.values()])
        storm(living)
    if MODE != "latest":
        for each, count in enumerate(finished):
            assert acknowledged[each, :count].all(), f"writer {each} has lost finished frames"
    assert losses[LASTING_READER] >= np.count_nonzero(finished) - 1, (
        "a writer's loss went unreported"
    )
    print(f"{KILLS} endings, {finished.sum()} frames, {redeliveries.sum()} redelivered")
