"""Sentence embeddings over HTTP: two web workers, and two replicas on one copy of the weights.

python examples/inference_server.py [MODEL]    prints its URL, and serves until Ctrl-C
curl 'URL?seconds=2' -d 'Any text'             504 after the deadline; 422 if the model refuses it
"""

import multiprocessing
import socket
import sys

import torch
from aiohttp import web
from transformers import AutoModel, AutoTokenizer

import bufsrv

MODEL = sys.argv[1] if sys.argv[1:] else "sentence-transformers/all-MiniLM-L6-v2"


def run_replica(client: bufsrv.Client, listener: socket.socket) -> None:
    tokenizer, load = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained
    model = client.get_or_put("weights", lambda: bufsrv.pack(load(MODEL)), readonly=True).unpack()

    def embed(texts: list[str]) -> list[torch.Tensor]:
        tokens = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
        states = model(**tokens).last_hidden_state * tokens.attention_mask[..., None]
        return list(torch.nn.functional.normalize(states.sum(1)))

    client.serve("embed", torch.inference_mode()(embed), max_batch=64, stack=False)


def run_web_worker(client: bufsrv.Client, listener: socket.socket) -> None:
    app, embed = web.Application(), client.stub("embed")

    async def answer(request: web.Request) -> web.Response:
        try:
            vector = await embed.acall(
                await request.text(), float(request.query.get("seconds", 30))
            )
        except (bufsrv.Timeout, bufsrv.RemoteError, ValueError) as error:
            status = 504 if isinstance(error, bufsrv.Timeout) else 422
            return web.Response(status=status, text=str(error).splitlines()[-1])
        return web.json_response(vector.tolist())

    app.router.add_post("/", answer)
    web.run_app(app, sock=listener, handler_cancellation=True, print=None)


with bufsrv.Server() as server, socket.create_server(("127.0.0.1", 0)) as listener:
    fork, shared = multiprocessing.get_context("fork"), (bufsrv.connect(server.address), listener)
    for role in [run_replica, run_web_worker] * 2:
        fork.Process(target=role, args=shared, daemon=True).start()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    for child in multiprocessing.active_children():
        child.join()
