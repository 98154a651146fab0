"""examples/inference_server.py answers every request, whichever of its processes falls behind."""

import asyncio
import contextlib
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from helpers import ROOT, eventually, is_running, need, paused


class Service:
    def __init__(self, process):
        self.url = process.stdout.readline().strip()
        self.model = psutil.Process(process.pid)
        self.family = self.model.children(recursive=True)
        self.workers = [each for each in self.family if each.cmdline() == self.model.cmdline()]

    async def post(self, features, seconds=60, patience=90):
        aiohttp = need("aiohttp")
        async with aiohttp.request(
            "POST",
            self.url,
            params={"seconds": seconds},
            json=features,
            timeout=aiohttp.ClientTimeout(patience),
        ) as response:
            return await response.json() if response.ok else response.status

    async def check_answers(self):
        inputs = np.random.default_rng(0).normal(size=(300, 4))
        answers = await asyncio.gather(*map(self.post, inputs.tolist()))
        assert [status for status in answers if isinstance(status, int)] == []
        expected = np.exp(inputs) / np.exp(inputs).sum(1, keepdims=True)
        np.testing.assert_allclose([each["scores"] for each in answers], expected, rtol=1e-4)
        assert max(int(each["batch"]) for each in answers) > 1


@pytest.fixture
def service():
    need("aiohttp")
    command = [sys.executable, ROOT / "examples/inference_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            service = Service(process)
            assert len(service.workers) == 3
            yield service
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    eventually(lambda: not any(is_running(each.pid) for each in service.family))


def test_answers_deadlines_and_cancelled_requests(service):
    async def main():
        await service.check_answers()
        assert await service.post([1, 2]) == 400
        with paused(service.model.pid):  # There are more requests than slots.
            late = [service.post([0] * 4, seconds=0.2) for _ in range(250)]
            assert set(await asyncio.gather(*late)) == {504}
            gone = [service.post([0] * 4, patience=0.2) for _ in range(50)]
            raised = await asyncio.gather(*gone, return_exceptions=True)
            assert {type(each) for each in raised} == {asyncio.TimeoutError}
        await service.check_answers()

    asyncio.run(main())


def test_web_workers_that_fall_behind_lose_no_reply(service):
    async def main():
        await service.check_answers()
        with contextlib.ExitStack() as stopped:
            with paused(service.model.pid):
                answers = asyncio.ensure_future(service.check_answers())
                await asyncio.sleep(1)
                for worker in service.workers:
                    stopped.enter_context(paused(worker.pid))
            await asyncio.sleep(1)  # The model has more replies than slots.
        await answers

    asyncio.run(main())


def test_dead_web_workers_do_not_hold_up_the_other(service):
    async def main():
        await service.check_answers()
        survivor, *doomed = service.workers
        with paused(service.model.pid), paused(survivor.pid):
            lost = [asyncio.ensure_future(service.post([0] * 4)) for _ in range(120)]
            await asyncio.sleep(1)
            for worker in doomed:
                worker.kill()
            eventually(lambda: not any(is_running(each.pid) for each in doomed))
        await asyncio.wait_for(service.check_answers(), 45)  # before the deadline of those lost
        await asyncio.gather(*lost, return_exceptions=True)

    asyncio.run(main())
