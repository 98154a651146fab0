"""A model's weights: attach, put and load beside their peers, many entries, and a restart.

On a GPU the model has 16 GiB, and needs that much room in $TMPDIR. On host memory it has 2 GiB, and
only the targets that do not depend on a GPU are judged. The peers of `load` are fastsafetensors and
InstantTensor, where they are installed.
"""

import importlib
import importlib.util
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from safetensors.torch import save_file

import bufsrv
from common import (
    PROCESSES,
    hardware,
    in_new_process,
    median_seconds,
    millis,
    pinned_upload_seconds,
    table,
    verdict,
)

GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if GPU else "cpu"
PEERS = "fastsafetensors", "instanttensor"
State = dict[str, torch.Tensor]


def finish(_: object = None) -> None:
    if GPU:
        torch.cuda.synchronize()


def make_state() -> State:
    """291 tensors, as a Llama of 32 layers has: 65 small norms, and 226 matrices."""
    width = 4096
    rows = ((16 if GPU else 2) << 30) // (226 * width * 2)
    shapes = [(width,)] * 65 + [(rows, width)] * 226
    return {
        f"model.layers.{index}.self_attn.weight": torch.randn(shape, device=DEVICE).bfloat16()
        for index, shape in enumerate(shapes)
    }


def attach(address: str, queue: Any, pipe: Any) -> None:
    """Reports when it has made all the tensors and dropped them, for its first time."""
    warm = torch.zeros(1, device=DEVICE)
    client = bufsrv.connect(address)
    client.put(warm).torch()
    pipe.send(None)
    start = pipe.recv()  # The clock is the same in every process.
    assert len(queue.get() if queue else client.get("model").torch()) == 291
    pipe.send(time.perf_counter() - start)


def attach_seconds(address: str, state: State | None) -> float:
    times: list[float] = []
    for _ in range(5):
        queue, (ours, theirs) = PROCESSES.Queue() if state else None, PROCESSES.Pipe()
        process = PROCESSES.Process(target=attach, args=(address, queue, theirs))
        process.start()
        ours.recv()
        ours.send(time.perf_counter())
        if queue:
            queue.put(state)
        times.append(ours.recv())
        process.join()
    return statistics.median(times)


def show_kernels(put: Callable[[], object], plain: float) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        put()
    kernels = [each for each in profile.key_averages() if "bufsrv::" in each.key]
    seconds = sum(each.device_time_total for each in kernels) / 1e6
    row = [sum(each.count for each in kernels), millis(seconds), f"{plain / seconds:.0%}"]
    print(table(["launches of `put`", "on the GPU", "of a plain copy's bandwidth"], [row]))


def compare(client: bufsrv.Client, path: str) -> None:
    state = make_state()
    save_file(state, path)
    flat = torch.ones(sum(each.nbytes for each in state.values()), dtype=torch.uint8, device=DEVICE)
    copy = torch.empty_like(flat)
    plain = median_seconds(lambda: finish(copy.copy_(flat)), 5)
    flat = copy = torch.empty(0)
    if GPU:
        torch.cuda.empty_cache()
    put = median_seconds(lambda: client.put(state, "model"), 9)
    ours, queue = attach_seconds(client.address, None), attach_seconds(client.address, state)
    client.delete("model")
    rows = [
        ("attach", ours, "`Queue`", queue, 15),
        ("`put`", put, "one plain copy", plain, 0.85),
    ]
    shown = [[work, millis(a), peer, millis(b), f"{b / a:.2f}x"] for work, a, peer, b, _ in rows]
    print(table(["work", "bufsrv", "peer", "its time", "faster by"], shown))
    for work, a, peer, b, target in rows if GPU else []:
        verdict(f"{work} is {target}x as fast as {peer}", b >= target * a)
    if GPU:
        show_kernels(lambda: client.put(state), plain)


def load_seconds(loader: str, address: str, path: str) -> list[float]:
    """The times of a process's first four loads. It has a context, and has imported the loader."""
    module = importlib.import_module(loader)
    finish(torch.zeros(1, device=DEVICE))

    def load() -> State:
        if loader == "fastsafetensors":
            with module.fastsafe_open([path], device=DEVICE, nogds=True) as file:
                return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if loader == "instanttensor":
            with module.safe_open(path, framework="pt", device=0) as file:
                return dict(file.tensors())
        client = bufsrv.connect(address)
        bundle = client.load(path, "model")
        client.delete("model")
        return bundle.torch()

    times = []
    for _ in range(4):
        start = time.perf_counter()
        state = load()
        finish()
        times.append(time.perf_counter() - start)
        assert len(state) == 291
        del state
        time.sleep(0.1)  # for its memory to be freed
    return times


def read_seconds(path: str) -> float:
    """What reading the file takes, on every core, when the bytes go nowhere."""
    piece, threads = 4 << 20, len(os.sched_getaffinity(0))

    def read(first: int) -> None:
        memory = [bytearray(piece // 4)] * 4
        with open(path, "rb") as file:
            for position in range(first * piece, os.path.getsize(path), threads * piece):
                os.preadv(file.fileno(), memory, position)

    with ThreadPoolExecutor(threads) as pool:
        return median_seconds(lambda: list(pool.map(read, range(threads))), 3)


def compare_loads(address: str, path: str) -> None:
    peers = [name for name in PEERS if GPU and importlib.util.find_spec(name)]
    times = {}
    for loader in "bufsrv", *peers:
        runs = [in_new_process(load_seconds, loader, address, path) for _ in range(3)]
        later = statistics.median(each for run in runs for each in run[1:])
        times[loader] = statistics.median(run[0] for run in runs), later
    with bufsrv.Server() as fresh:
        cold = in_new_process(load_seconds, "bufsrv", fresh.address, path)[0]
    rows = [[name, *map(millis, pair)] for name, pair in times.items()]
    rows.append(["bufsrv, with a daemon that has no context yet", millis(cold), ""])
    rows.append(["reading the file, and no more", "", millis(read_seconds(path))])
    print(table(["loader", "a process's first load", "later ones"], rows))
    for name in peers:
        is_ahead = all(a < b for a, b in zip(times["bufsrv"], times[name], strict=True))
        verdict(f"load is ahead of {name} each time", is_ahead)
    if GPU:
        bus = pinned_upload_seconds(os.path.getsize(path))
        for which, ours in zip(("the first", "a later"), times["bufsrv"], strict=True):
            share = f"{bus / ours:.0%} of {millis(bus)}"
            verdict(f"{which} load has 80% of a pinned upload's speed ({share})", bus >= 0.8 * ours)


def many_entries(client: bufsrv.Client, path: str) -> None:
    def measure(count: int) -> list[float]:
        state = {f"layers.{i}.weight": row.clone() for i, row in enumerate(torch.ones(count, 64))}
        save_file(state, path)
        state = {key: each.to(DEVICE) for key, each in state.items()}

        def load() -> None:
            client.load(path, "file")
            client.delete("file")

        actions = (lambda: client.put(state, "many"), lambda: client.get("many").torch(), load)
        return [median_seconds(action, 7) for action in actions]

    few, many = measure(10_000), measure(100_000)
    rows = zip(("`put`", "attach", "`load`"), few, many, strict=True)
    shown = [[work, millis(a), millis(b), f"{b / a:.1f}x"] for work, a, b in rows]
    print(table(["work", "10,000 entries", "100,000", "ratio"], shown))
    verdict(
        "ten times the entries take at most 12x",
        all(b <= 12 * a for a, b in zip(few, many, strict=True)),
    )


def restart(server: bufsrv.Server, client: bufsrv.Client) -> None:
    for index in range(100):
        client.zeros(1 << 20, "uint8", DEVICE, durable=True).publish(f"durable/{index}")
    times = []
    for _ in range(20):
        pid, start = server.pid, time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        while server.pid == pid:
            time.sleep(0.0005)
        client.convert("durable/0")  # which needs the new process to have a context
        times.append(time.perf_counter() - start)
    row = [millis(statistics.median(times)), millis(max(times))]
    print(table(["back after SIGKILL, with 100 durable names", "at worst"], [row]))
    verdict("the daemon is back within 2 s", max(times) < 2)


def main() -> None:
    print(hardware(), "\n")
    with (
        tempfile.TemporaryDirectory() as folder,
        bufsrv.Server() as server,
        bufsrv.connect(server.address) as client,
    ):
        compare(client, f"{folder}/model.safetensors")
        compare_loads(server.address, f"{folder}/model.safetensors")
        many_entries(client, f"{folder}/many.safetensors")
        restart(server, client)


if __name__ == "__main__":
    main()
