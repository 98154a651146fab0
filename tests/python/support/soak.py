"""64 clients do everything at once, and are killed and paused at seeded random moments.

    soak.py ADDRESS DEVICE SECONDS SEED

Every array says what it should hold, so whoever gets one checks it. Clients are forked, so this
process itself never connects.
"""

import contextlib
import faulthandler
import mmap
import multiprocessing
import os
import pickle
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import bufsrv

ADDRESS, DEVICE = sys.argv[1:3]
SECONDS, SEED = float(sys.argv[3]), int(sys.argv[4])
CLIENTS, LONGEST, PATIENCE = 64, 400_000, 60
MODES = ("broadcast", "queue", "latest")
ORDINARY = (
    bufsrv.NotFound,
    bufsrv.Timeout,
    bufsrv.OutOfMemory,
    bufsrv.EndOfStream,
    bufsrv.WriterLost,
)

steps, checks = np.frombuffer(mmap.mmap(-1, 16 * CLIENTS), np.int64).reshape(2, CLIENTS)


def pattern(first, size):
    return first + np.arange(size, dtype=np.int32) * 7919


class Worker:
    def __init__(self, seat, seed, folder):
        self.seat, self.rng, self.folder = seat, random.Random(seed), folder
        self.client = bufsrv.connect(ADDRESS)
        self.held, self.writers, self.readers = [], {}, {}

    def array(self, longest=LONGEST):
        return pattern(self.rng.randrange(1 << 30), int(longest ** self.rng.random()) + 1)

    def source(self, longest=LONGEST):
        if self.rng.random() < 0.7:
            return self.array(longest)
        return {str(key): self.array(longest // 3) for key in range(3)}

    def name(self):
        return f"name {self.rng.randrange(40)}"

    def check(self, item):
        for each in item.values() if isinstance(item, bufsrv.Bundle) else [item]:
            values = each.numpy()
            assert np.array_equal(values, pattern(values[0], len(values))), "a wrong byte"
            assert "first" not in item.metadata or item.metadata["first"] == str(values[0])
        checks[self.seat] += 1

    def keep(self, item):
        """Checks it now, and again before it is let go."""
        self.check(item)
        self.held.append(item)
        if len(self.held) > 3:
            self.check(self.held.pop(self.rng.randrange(4)))

    def some_buffer(self):
        item = self.client.get(self.name())
        return item["1"] if isinstance(item, bufsrv.Bundle) else item

    def put(self):
        source = self.source()
        options = {
            "metadata": {} if isinstance(source, dict) else {"first": str(source[0])},
            "durable": self.rng.random() < 0.1,
            "timeout": self.rng.choice([0, 0.1]),
        }
        self.keep(self.client.put(source, self.name(), device=DEVICE, **options))

    def get(self):
        self.keep(self.client.get(self.name(), timeout=self.rng.choice([0, 0.02])))

    def delete(self):
        self.client.delete(self.rng.choice([self.name()] * 50 + list(MODES)))

    def convert(self):
        wide = self.client.convert(self.some_buffer()[::-1], "int64", device=DEVICE)
        self.keep(self.client.stack([wide[::-1]] * 2, "int32", device=DEVICE)[1])

    def pass_a_reference(self):
        box, draft = self.folder / f"box {self.rng.randrange(8)}", self.folder / str(self.seat)
        if self.rng.random() < 0.5:
            draft.write_bytes(pickle.dumps(self.client.put(self.source(), device=DEVICE)))
            draft.replace(box)
        elif box.exists():
            self.keep(pickle.loads(box.read_bytes()))

    def load(self):
        index = self.rng.randrange(2)
        self.keep(self.client.load(self.folder / f"{index}.npy", self.name(), device=DEVICE))

    def send(self):
        mode = self.rng.choice(MODES)
        # A call that fails, or now and then one that does not, ends the endpoint.
        writer = self.writers.pop(mode, None) or self.client.writer(
            mode, 1 << 16, slots=3, mode=mode, device=DEVICE, reset=self.rng.random() < 0.2
        )
        writer.send(self.source(10_000), timeout=0.01)
        if self.rng.random() < 0.9:
            self.writers[mode] = writer

    def receive(self):
        mode = self.rng.choice(MODES)
        reader = self.readers.pop(mode, None)
        if reader is None:
            try:
                reader = self.client.reader(mode, timeout=0.01)
            except bufsrv.InvalidArgument as error:
                assert "64 readers" in str(error)  # noqa: PT017
                return
        self.keep(reader.recv(timeout=0.01))
        if self.rng.random() < 0.9:
            self.readers[mode] = reader

    def look(self):
        assert self.client.stats().clients > 0
        assert len(self.client.list()) <= 40

    def reconnect(self):
        self.client.close()
        self.client, self.writers, self.readers = bufsrv.connect(ADDRESS), {}, {}

    def run(self):
        often = [self.put, self.get, self.send, self.receive, self.receive]
        seldom = [self.delete, self.convert, self.pass_a_reference, self.load]
        actions = often * 20 + seldom * 8 + [self.look, self.reconnect]
        while True:
            with contextlib.suppress(*ORDINARY):
                self.rng.choice(actions)()
            steps[self.seat] += 1
            time.sleep(self.rng.uniform(0, 0.02))


def start(seat, seed, folder):
    process = multiprocessing.get_context("fork").Process(
        target=lambda: Worker(seat, seed, folder).run(), daemon=True
    )
    process.start()
    return process


def soak(clients, folder):
    rng = random.Random(SEED)
    for index in range(2):
        np.save(folder / f"{index}.npy", pattern(index, LONGEST))
    clients += [start(seat, rng.random(), folder) for seat in range(CLIENTS)]
    moved, seen = [time.monotonic()] * CLIENTS, steps.copy()
    paused, kills, end = {}, 0, time.monotonic() + SECONDS
    last = None
    # At the end nobody is disturbed, and everyone has to move once more.
    while last is None or paused or (steps == last).any():
        time.sleep(rng.uniform(0, 0.2))
        now, seat = time.monotonic(), rng.randrange(CLIENTS)
        ended = [client.exitcode for client in clients if not client.is_alive()]
        assert not ended, f"clients have ended with {ended}"
        for each in np.flatnonzero(steps != seen):
            moved[each], seen[each] = now, steps[each]
        assert now - min(moved) < PATIENCE, "a client hangs"
        for each in [each for each, until in paused.items() if until < now]:
            os.kill(clients[each].pid, signal.SIGCONT)
            del paused[each]
        if now > end:
            last = steps.copy() if last is None else last
        elif rng.random() < 0.5:
            os.kill(clients[seat].pid, signal.SIGSTOP)
            paused[seat] = now + rng.uniform(0, 1)
        else:
            clients[seat].kill()
            clients[seat].join()
            assert clients[seat].exitcode == -signal.SIGKILL, "a client has failed"
            clients[seat], kills = start(seat, rng.random(), folder), kills + 1
    assert checks.sum() > 0
    print(f"{steps.sum()} steps, {checks.sum()} checks and {kills} kills")


if __name__ == "__main__":
    faulthandler.enable()
    living = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            soak(living, Path(scratch))
        finally:
            for process in living:
                process.kill()
                process.join()
