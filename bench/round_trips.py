"""What each small call costs, back to back and after the daemon has gone to sleep.

    python bench/round_trips.py [FOLDER ...]

Each FOLDER has another version of bufsrv, as `pip install --target` leaves it. The versions take
turns at each call, in processes of their own and with new daemons for each round.
"""

import json
import operator
import os
import pickle
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from subprocess import PIPE, Popen

import torch

import bufsrv
from common import hardware, micros, table, verdict

PAUSES = (0.0, 0.001)
ROUNDS = 12
HALVED = ("`connect`", "pickling a Buffer")

Call = Callable[[], object]
Times = dict[tuple[str, float], list[float]]


def median_of(call: Call, prepare: Call, pause: float) -> float:
    """Only `call` is timed, and not the dropping of its result."""
    times = []
    for _ in range(180):
        prepare()
        end = time.perf_counter() + pause  # Only the daemon goes to sleep.
        while (start := time.perf_counter()) < end:
            pass
        result = call()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times[30:])


def cases(client: bufsrv.Client) -> Iterator[tuple[str, Call, Call]]:
    """Each has a name, a call, and what prepares for that."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source = torch.ones(1024, device=device)
    buffer, other = client.put(source, "x"), client.put(source)
    bundle = {"a": source, "b": source + 1}
    reference = pickle.dumps(buffer)
    calls: dict[str, Call] = {
        "`connect`": lambda: bufsrv.connect(client.address),
        "`get`": lambda: client.get("x"),
        "`put`": lambda: client.put(source, "y"),
        "`put` of a dict": lambda: client.put(bundle, "z"),
        "`zeros`": lambda: client.zeros(1024, "float32", device),
        "`client.copy`": lambda: client.copy(buffer, other),
        "pickling a Buffer": lambda: pickle.dumps(buffer),
        "opening that pickle": lambda: pickle.loads(reference),
    }
    yield from ((name, call, lambda: None) for name, call in calls.items())
    yield "`delete`", lambda: client.delete("w"), lambda: other.publish("w")
    with client.writer("c", 4096, device=device) as writer, client.reader("c") as reader:
        yield "`recv`", reader.recv, lambda: writer.send(source)
        writer.send(source)
        yield "`send`", lambda: writer.send(source), reader.recv


def measure_in_turns() -> None:
    """Prints a line and waits for one, before each measurement and again with its result."""
    for _ in range(ROUNDS):
        with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
            for name, call, prepare in cases(client):
                for pause in PAUSES:
                    input("\n")
                    input(json.dumps([name, pause, median_of(call, prepare, pause)]) + "\n")


class Version:
    """A process that runs measure_in_turns() with the bufsrv in `folder`."""

    def __init__(self, folder: str | None) -> None:
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        words, env = [sys.executable, __file__, "--turns"], os.environ | {"PYTHONPATH": path}
        self.process = Popen(words, bufsize=0, env=env, stdin=PIPE, stdout=PIPE)
        assert self.process.stdin
        assert self.process.stdout
        self.read, self.write = self.process.stdout.readline, self.process.stdin.write
        self.times: Times = defaultdict(list)  # a median for each round


def measure(folders: list[str | None]) -> list[Times]:
    """While one version measures, the others are idle."""
    versions = [Version(folder) for folder in folders]
    while all(version.read() for version in versions):
        for version in random.sample(versions, len(versions)):
            version.write(b"\n")
            name, pause, median = json.loads(version.read())
            version.times[name, pause].append(median)
        for version in versions:
            version.write(b"\n")
    if any(version.process.wait(60) for version in versions):
        sys.exit("a measuring process has failed")
    return [version.times for version in versions]


def main() -> None:
    print(hardware(), "\n")
    found = measure([None, *sys.argv[1:]])
    names = list(dict.fromkeys(name for name, _ in found[0]))
    header = ["4 KiB"]
    for when in ("back to back", "after 1 ms idle"):
        header += [when, *sys.argv[1:]]
    rows = [
        [
            name,
            *(micros(statistics.median(each[name, pause])) for pause in PAUSES for each in found),
        ]
        for name in names
    ]
    print(table(header, rows))
    for name, pause in found[0] if len(found) > 1 else []:
        ratios = map(operator.truediv, found[0][name, pause], found[-1][name, pause])
        low, ratio, high = statistics.quantiles(ratios)
        target = 0.5 if name in HALVED else 1
        verdict(
            f"{name}{' after idle' * (pause > 0)} takes at most {target}x the last version's time"
            f" ({ratio:.2f}x; quartiles {low:.2f} and {high:.2f})",
            ratio <= target,
        )


if __name__ == "__main__":
    measure_in_turns() if sys.argv[1:] == ["--turns"] else main()
