"""examples/inference_server.py beside the same model under LitServe, on loopback.

    python bench/http_serving.py [MODEL]

It needs `pip install litserve`. Each server has two web workers and two replicas, and batches of up
to 64. The texts have 3 to 120 words.
"""

import asyncio
import contextlib
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import torch

from common import PROCESSES, hardware, in_new_process, millis, percentile, table

EXAMPLE = Path(__file__).parent.parent / "examples/inference_server.py"
WORDS = "the quick brown fox jumps over a lazy dog while nine tired judges watch".split()  # noqa: SIM905
SECONDS = 3.0


class Embedder:
    """With litserve.LitAPI as its other base, it does what the example's replica does."""

    folder: str

    def setup(self, device: str) -> None:
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.model = AutoModel.from_pretrained(self.folder).to(device)

    def predict(self, texts: list[str]) -> Any:
        with torch.inference_mode():
            tokens = self.tokenizer(texts, padding=True, return_tensors="pt").to(self.model.device)
            states = self.model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
            return torch.nn.functional.normalize(states.sum(1)).tolist()


def define_api() -> Any:
    import litserve

    return type("Api", (Embedder, litserve.LitAPI), {"__module__": __name__})


def run_litserve(folder: str, batch_timeout: float) -> None:
    import litserve

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    print(f"http://127.0.0.1:{port}/predict", flush=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    api = Api(max_batch_size=64, batch_timeout=batch_timeout)
    api.folder = folder
    server = litserve.LitServer(api, devices=1, workers_per_device=2)
    server.run("127.0.0.1", port, num_api_servers=2, log_level="error", generate_client_file=False)


@contextlib.contextmanager
def running(*command: Any) -> Iterator[str]:
    """Gives the URL that the server prints."""
    words = [sys.executable, *map(str, command)]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as child:
        try:
            assert child.stdout is not None
            yield child.stdout.readline().strip()
        finally:
            os.killpg(child.pid, signal.SIGKILL)


async def post_for(url: str, connections: int, seconds: float, seed: int) -> list[float]:
    rng, times, end = random.Random(seed), [], time.perf_counter() + seconds

    async def user(session: aiohttp.ClientSession) -> None:
        while (start := time.perf_counter()) < end:
            text = " ".join(rng.choices(WORDS, k=int(3 * 40 ** rng.random())))
            async with session.post(url, json=text, raise_for_status=True) as response:
                assert (await response.read()).count(b",") == 383
            times.append(time.perf_counter() - start)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(user(session) for _ in range(connections)))
    return times


def load(url: str, connections: int, seconds: float, seed: int) -> list[float]:
    return asyncio.run(post_for(url, connections, seconds, seed))


def measure(name: str, url: str) -> Iterator[list[str]]:
    deadline = time.monotonic() + 90
    while True:
        try:
            load(url, 1, 0.01, 0)
            break
        except aiohttp.ClientError:
            assert time.monotonic() < deadline, "the server has not started"
            time.sleep(0.2)
    with PROCESSES.Pool(4) as pool:
        pool.starmap(load, [(url, 32, SECONDS, seed) for seed in range(4)])  # to warm up
        for processes, each in (1, 1), (4, 4), (4, 32):
            parts = pool.starmap(load, [(url, each, SECONDS, seed) for seed in range(processes)])
            times = [one for part in parts for one in part]
            figures = map(millis, (statistics.median(times), percentile(times, 0.99)))
            yield [name, f"{processes * each}", f"{len(times) / SECONDS:,.0f}", *figures]


if sys.argv[1:2] == ["--litserve"]:  # LitServe's workers import this file again.
    Api = define_api()

if __name__ == "__main__":
    if sys.argv[1:2] == ["--litserve"]:
        run_litserve(sys.argv[2], float(sys.argv[3]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended
    model = sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2"
    print(in_new_process(hardware), end="\n\n")
    servers = {
        "bufsrv": [EXAMPLE, model],
        "LitServe": [__file__, "--litserve", model, 0],
        "LitServe, batch_timeout=0.002": [__file__, "--litserve", model, 0.002],
    }
    rows: list[list[str]] = []
    for name, command in servers.items():
        with running(*command) as url:
            rows += measure(name, url)
    print(table(["server", "connections", "requests a second", "median", "99%"], rows))
