"""What each small call costs, back to back and after the daemon has gone to sleep.

    python bench/round_trips.py [FOLDER]

FOLDER has another version of bufsrv, as `pip install --target` leaves it. The two versions then
take turns, each in new processes and with its own daemon.
"""

import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

import bufsrv
from common import hardware, micros, table, verdict

PAUSES = (0.0, 0.001)
ROUNDS = 5
HALVED = ("`connect`", "pickling a Buffer")

Times = dict[tuple[str, float], float]


def median_of(
    call: Callable[[], object], pause: float, prepare: Callable[[], object] = lambda: None
) -> float:
    """Only `call` is timed, and not the dropping of its result."""
    times = []
    for _ in range(330):
        prepare()
        end = time.perf_counter() + pause  # Only the daemon goes to sleep.
        while (start := time.perf_counter()) < end:
            pass
        result = call()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times[30:])


def measure(client: bufsrv.Client, pause: float) -> dict[str, float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source = torch.ones(1024, device=device)
    buffer, other = client.put(source, "x"), client.put(source)
    bundle = {"a": source, "b": source + 1}
    reference = pickle.dumps(buffer)
    timed = partial(median_of, pause=pause)
    times = {
        "`connect`": timed(lambda: bufsrv.connect(client.address)),
        "`get`": timed(lambda: client.get("x")),
        "`put`": timed(lambda: client.put(source, "y")),
        "`put` of a dict": timed(lambda: client.put(bundle, "z")),
        "`zeros`": timed(lambda: client.zeros(1024, "float32", device)),
        "`client.copy`": timed(lambda: client.copy(buffer, other)),
        "pickling a Buffer": timed(lambda: pickle.dumps(buffer)),
        "opening that pickle": timed(lambda: pickle.loads(reference)),
        "`delete`": timed(lambda: client.delete("w"), prepare=lambda: other.publish("w")),
    }
    with client.writer("c", 4096, device=device) as writer, client.reader("c") as reader:
        times["`recv`"] = timed(reader.recv, prepare=lambda: writer.send(source))
        writer.send(source)
        times["`send`"] = timed(lambda: writer.send(source), prepare=reader.recv)
    return times


def measure_here() -> None:
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        found = {(name, pause): t for pause in PAUSES for name, t in measure(client, pause).items()}
    sys.stdout.buffer.write(pickle.dumps(found))


def measure_with(folder: str | None) -> Times:
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    words = [sys.executable, __file__, "--here"]
    output = subprocess.check_output(words, env=os.environ | {"PYTHONPATH": path}, timeout=300)
    times: Times = pickle.loads(output)
    return times


def main() -> None:
    print(hardware(), "\n")
    folders = [None, *sys.argv[1:2]]
    rounds = [[measure_with(folder) for folder in folders] for _ in range(ROUNDS)]
    medians = [
        {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for runs in zip(*rounds, strict=True)
    ]
    names = list(dict.fromkeys(name for name, _ in medians[0]))
    header = ["4 KiB"]
    for when in ("back to back", "after 1 ms idle"):
        header += [when, "the other version"][: len(folders)]
    rows = [
        [name, *(micros(times[name, pause]) for pause in PAUSES for times in medians)]
        for name in names
    ]
    print(table(header, rows))
    for name in names if len(medians) > 1 else []:
        worst = max(medians[0][name, pause] / medians[1][name, pause] for pause in PAUSES)
        target = 0.5 if name in HALVED else 1
        verdict(f"{name} takes at most {target}x the other's time ({worst:.2f}x)", worst <= target)


if __name__ == "__main__":
    measure_here() if sys.argv[1:] == ["--here"] else main()
