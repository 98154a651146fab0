"""A model's weights: attach, put and load beside their peers, many entries, and a restart.

On a GPU the model has 16 GiB, and needs that much room in $TMPDIR. On host memory it has 2 GiB, and
only the targets that do not depend on a GPU are judged.
"""

import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import bufsrv
from common import PROCESSES, hardware, median_seconds, table, verdict

GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if GPU else "cpu"
State = dict[str, torch.Tensor]


def millis(seconds: float) -> str:
    return f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f} ms"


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

    def load() -> None:
        client.load(path, "model").torch()
        client.delete("model")

    def peer_load() -> None:
        # On the host the library only maps the file, so the tensors are copied out of it.
        finish([each if GPU else each.clone() for each in load_file(path, DEVICE).values()])

    loaded, peer_loaded = median_seconds(load, 3), median_seconds(peer_load, 3)
    rows = [
        ("attach", ours, "`Queue`", queue, 15),
        ("attach", ours, "`load_file`", peer_loaded, 200),
        ("`put`", put, "one plain copy", plain, 0.85),
        ("`load`", loaded, "`load_file`", peer_loaded, 2),
    ]
    shown = [[work, millis(a), peer, millis(b), f"{b / a:.2f}x"] for work, a, peer, b, _ in rows]
    print(table(["work", "bufsrv", "peer", "its time", "faster by"], shown))
    for work, a, peer, b, target in rows if GPU else []:
        verdict(f"{work} is {target}x as fast as {peer}", b >= target * a)
    if GPU:
        show_kernels(lambda: client.put(state), plain)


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
        many_entries(client, f"{folder}/many.safetensors")
        restart(server, client)


if __name__ == "__main__":
    main()
