"""How soon a coroutine gets a frame, beside a wake-up through a pipe; and what idle waits cost."""

import asyncio
import os
import time
from typing import Any

import numpy as np

import bufsrv
from common import PROCESSES, cpu_seconds, hardware, micros, percentile, table, verdict

ROUNDS, WAITS = 1500, 1000


def send_in_turns(address: str, pipe: Any) -> None:
    """Sends the time through the pipe and the channel in turn, each to a loop that is asleep."""
    now = np.zeros(1)
    with bufsrv.connect(address).writer("times", 8, device="cpu") as writer:
        writer.wait_readers(1)
        for _ in range(ROUNDS):
            for send in (lambda: os.write(pipe.fileno(), now.data), lambda: writer.send(now)):
                time.sleep(0.001)
                now[0] = time.perf_counter()
                send()


async def latency(client: bufsrv.Client) -> None:
    ours, theirs = PROCESSES.Pipe(duplex=False)
    PROCESSES.Process(target=send_in_turns, args=(client.address, theirs)).start()
    reader, stream = client.reader("times"), asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(stream)
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, ours)
    piped, framed = [], []
    for _ in range(ROUNDS):
        data = await stream.readexactly(8)
        piped.append(time.perf_counter() - np.frombuffer(data)[0])
        with await reader.arecv() as frame:
            framed.append(time.perf_counter() - frame.numpy()[0])
    pipe.close()
    times = [percentile(each, at) for each in (framed, piped) for at in (0.5, 0.99)]
    row = [*map(micros, times), f"{times[0] / times[2]:.2f}x"]
    print(table(["from `send` to `arecv`", "p99", "through a pipe", "p99", "ratio"], [row]))


async def idle(client: bufsrv.Client) -> None:
    """The whole process counts, the library's threads too."""
    names = [f"idle {index}" for index in range(WAITS)]
    writers = [client.writer(name, 8, slots=1, device="cpu") for name in names]
    readers = [client.reader(name) for name in names]
    shares = []
    for calls in (
        [reader.arecv() for reader in readers],
        [client.aget(f"no {name}", timeout=None) for name in names],
    ):
        tasks = [asyncio.ensure_future(call) for call in calls]
        await asyncio.sleep(1)
        before = cpu_seconds(os.getpid())
        await asyncio.sleep(4)
        shares.append((cpu_seconds(os.getpid()) - before) / 4)
        for task in tasks:
            task.cancel()
    for writer in writers:
        writer.close()
    header = ["1,000 idle `arecv`, each on its own channel", "1,000 idle `aget`"]
    print(table(header, [[f"{share:.2%}" for share in shares]]))
    verdict("they take under 1% of a core", max(shares) < 0.01)


def main() -> None:
    print(hardware(), "\n")
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        asyncio.run(latency(client))
        asyncio.run(idle(client))


if __name__ == "__main__":
    main()
