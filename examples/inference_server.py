"""An HTTP inference server: web workers run asyncio, and one process runs the model on batches.

python examples/inference_server.py    prints its URL, and serves until Ctrl-C
curl 'URL?seconds=2' -d '[1, 2, 3, 4]'

A request that passes its deadline gets 504. One whose caller hangs up is cancelled.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import signal
import socket
import time
from typing import Any

import numpy as np
import torch
from aiohttp import web

import bufsrv

WORKERS, FEATURES, SLOTS = 3, 4, 64
MOST_IN_BATCH, BATCH_SECONDS = 16, 0.01


class Model:
    """A web worker's line to the model process."""

    def __init__(self, client: bufsrv.Client, worker: int) -> None:
        self.requests = client.writer("requests", 4 * FEATURES, slots=SLOTS, device="cpu")
        self.replies = client.reader(f"replies/{worker}")
        self.ids = (f"{worker}/{number}" for number in itertools.count())
        self.waiting: dict[str, asyncio.Future[Any]] = {}

    async def ask(self, features: Any, deadline: float) -> Any:
        key = next(self.ids)
        self.waiting[key] = asyncio.get_running_loop().create_future()
        try:
            await self.requests.asend(features, metadata={"id": key, "deadline": str(deadline)})
            return await self.waiting[key]
        finally:
            del self.waiting[key]

    async def hand_out_replies(self) -> None:
        async for reply in self.replies:
            future = self.waiting.get(reply.metadata["id"])
            if future is not None and not future.done():
                future.set_result({"scores": reply.numpy().tolist(), **reply.metadata})


async def serve_http(model: Model, listener: socket.socket) -> None:
    async def predict(request: web.Request) -> web.Response:
        try:
            seconds = min(60, float(request.query.get("seconds", 5)))
            features = np.array(await request.json(), np.float32).reshape(FEATURES)
        except (TypeError, ValueError) as error:
            raise web.HTTPBadRequest(text=f"{error}\n") from None
        try:
            answer = model.ask(features, time.monotonic() + seconds)
            return web.json_response(await asyncio.wait_for(answer, seconds))
        except asyncio.TimeoutError:
            raise web.HTTPGatewayTimeout from None

    app = web.Application()
    app.router.add_post("/", predict)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await model.hand_out_replies()  # until the model process ends


def run_web_worker(client: bufsrv.Client, worker: int, listener: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with client:
        asyncio.run(serve_http(Model(client, worker), listener))


def seconds_left(request: bufsrv.Buffer) -> float:
    return max(0, float(request.metadata["deadline"]) - time.monotonic())


def next_batch(requests: bufsrv.Reader) -> list[bufsrv.Buffer]:
    """The next request, and those that follow it closely; but none that is past its deadline."""
    batch: list[bufsrv.Buffer] = []
    with contextlib.suppress(bufsrv.Timeout, bufsrv.WriterLost):  # The other workers go on.
        batch.append(requests.recv())
        end = time.monotonic() + BATCH_SECONDS
        while len(batch) < MOST_IN_BATCH:
            batch.append(requests.recv(timeout=max(0, end - time.monotonic())))
    return [each for each in batch if seconds_left(each) > 0]


def run_model(requests: bufsrv.Reader, replies: list[bufsrv.Writer]) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Softmax(dim=1).to(device)
    while True:
        if not (batch := next_batch(requests)):
            continue
        scores = model(torch.stack([each.torch() for each in batch]).to(device)).cpu()
        for request, row in zip(batch, scores, strict=True):
            key = request.metadata["id"]
            writer = replies[int(key.split("/")[0])]
            metadata = {"id": key, "batch": str(len(batch))}
            with contextlib.suppress(bufsrv.Timeout):  # The worker has died, or the time is up.
                writer.wait_readers(1, timeout=0)
                writer.send(row, metadata=metadata, timeout=seconds_left(request))


def main() -> None:
    with (
        bufsrv.Server() as server,
        bufsrv.connect(server.address) as client,
        socket.create_server(("127.0.0.1", int(os.environ.get("PORT", "0")))) as listener,
        contextlib.suppress(KeyboardInterrupt),
    ):
        replies = []
        for worker in range(WORKERS):
            name = f"replies/{worker}"
            replies.append(client.writer(name, 4 * FEATURES, slots=MOST_IN_BATCH, device="cpu"))
            multiprocessing.get_context("fork").Process(
                target=run_web_worker, args=(client, worker, listener), daemon=True
            ).start()
        requests = client.reader("requests")
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
        run_model(requests, replies)


if __name__ == "__main__":
    main()
