"""examples/inference_server.py answers every request, whichever of its processes fails."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from helpers import ROOT, download, eventually, is_running, need, paused

WORDS = "a cat sat on the warm mat while two dogs barked at nothing in particular".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def folder():
    return download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer*.json")


@pytest.fixture(scope="module")
def expected(folder):
    """Texts of many lengths, and the vector that each has by itself."""
    from transformers import AutoModel, AutoTokenizer

    rng = random.Random(0)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    texts = [" ".join(rng.choices(WORDS, k=rng.randrange(1, 40))) for _ in range(60)]
    with torch.no_grad():
        means = [model(**tokenizer(x, return_tensors="pt"))[0][0].mean(0) for x in texts]
    return {text: (mean / mean.norm()).numpy() for text, mean in zip(texts, means, strict=True)}


async def post(url, text, seconds=120):
    async with need("aiohttp").request(
        "POST", url, params={"seconds": seconds}, data=text
    ) as reply:
        return await reply.json() if reply.ok else reply.status


async def check_answers(url, expected):
    vectors = await asyncio.gather(*(post(url, text) for text in expected))
    np.testing.assert_allclose(vectors, list(expected.values()), atol=2e-3)


def test_answers_errors_deadlines_and_a_killed_replica(folder, expected):
    async def use(url, replicas):
        await check_answers(url, expected)
        too_long = asyncio.ensure_future(post(url, "word " * 600))
        await check_answers(url, expected)
        assert (await too_long, await post(url, "x", "soon")) == (422, 422)
        with contextlib.ExitStack() as stopped:
            for replica in replicas:
                stopped.enter_context(paused(replica.pid))
            assert set(await asyncio.gather(*(post(url, "x", 0.2) for _ in range(600)))) == {504}
        answers = asyncio.ensure_future(check_answers(url, expected))
        await asyncio.sleep(0.05)
        replicas[0].kill()
        await answers

    command = [sys.executable, ROOT / "examples/inference_server.py", folder]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **options) as process:
        try:
            url, main = process.stdout.readline().strip(), psutil.Process(process.pid)
            family = main.children(recursive=True)
            roles = [each for each in main.children() if each.cmdline() == main.cmdline()]
            assert len(roles) == 4
            asyncio.run(use(url, sorted(roles, key=lambda each: each.pid)[::2]))
        finally:
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    eventually(lambda: not any(is_running(each.pid) for each in family))
