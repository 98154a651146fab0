"""Live weights: a refresh, a switch between two models, and the time to a working model.

It needs a GPU, transformers and accelerate. The model is a Llama with 291 bfloat16 tensors of
16 GiB, and needs that much room in $TMPDIR.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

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

CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=15744,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
)


def build() -> Any:
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()


def answer(model: Any) -> float:
    with torch.no_grad():
        return float(model(torch.arange(8, device="cuda")[None]).logits.float().sum())


def seconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def replica(address: str, trainer: Any) -> None:
    """Reports the memory that it takes, and then the time of each refresh that it is asked for."""
    client = bufsrv.connect(address)
    torch.zeros(1, device="cuda")
    free = torch.cuda.mem_get_info()[0]
    live = client.follow("llm")
    model = live.unpack()
    trainer.send(free - torch.cuda.mem_get_info()[0])
    while trainer.recv():
        answer(model)
        trainer.send((seconds(live.refresh), answer(model)))
    trainer.send(median_seconds(live.refresh, 200))


def converted_seconds(client: bufsrv.Client, live: Any, trained: Any) -> float:
    model, times = live.unpack().half(), []
    for _ in range(7):
        trained.lm_head.weight.data.neg_()
        client.put(bufsrv.pack(trained), "llm", readonly=True)
        times.append(seconds(live.refresh))
        assert torch.equal(model.lm_head.weight, trained.lm_head.weight.half())
    return statistics.median(times)


def refresh(client: bufsrv.Client, trained: Any) -> None:
    client.put(bufsrv.pack(trained), "llm", readonly=True)
    ours, theirs = PROCESSES.Pipe()
    process = PROCESSES.Process(target=replica, args=(client.address, theirs))
    process.start()
    theirs.close()
    per_replica = ours.recv()
    puts, times = [], []
    for _ in range(15):
        trained.lm_head.weight.data.neg_()
        puts.append(seconds(lambda: client.put(bufsrv.pack(trained), "llm", readonly=True)))
        ours.send(True)
        taken, result = ours.recv()
        assert result == answer(trained)
        times.append(taken)
    ours.send(False)
    poll = ours.recv()
    process.join()
    live = client.follow("llm")
    sources = list(live.unpack().state_dict().values())
    targets = list(trained.state_dict().values())
    assert len(targets) == 291

    def each() -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    taken = statistics.median(times)
    peer = min(
        statistics.median(seconds(copy) for _ in range(7))
        for copy in (each, lambda: torch._foreach_copy_(targets, sources))
    )
    rows = [
        ["`refresh`", millis(taken)],
        ["copying into the model's tensors", millis(peer)],
        ["`refresh` after `half()`", millis(converted_seconds(client, live, trained))],
        ["`refresh` with nothing newer", millis(poll)],
        ["the trainer's `pack` and `put`", millis(statistics.median(puts))],
        ["GPU memory for one more replica", f"{per_replica >> 20} MiB"],
    ]
    print(table(["updating a model", ""], rows))
    verdict(f"refresh is 5x as fast as copying ({peer / taken:.1f}x)", peer >= 5 * taken)
    verdict("a replica takes no memory", per_replica < live.nbytes / 1000)


def get_model(address: str, folder: str | None) -> tuple[float, float]:
    torch.zeros(1, device="cuda")
    start = time.perf_counter()
    if folder:
        model = LlamaForCausalLM.from_pretrained(folder, device_map="cuda", dtype=torch.bfloat16)
    else:
        model = bufsrv.connect(address).follow("llm").unpack()
    torch.cuda.synchronize()
    return time.perf_counter() - start, answer(model)


def start_up(client: bufsrv.Client, trained: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trained.save_pretrained(folder)
        times = []
        for source in None, folder:
            runs = [in_new_process(get_model, client.address, source) for _ in range(3)]
            assert {result for _, result in runs} == {answer(trained)}
            times.append(statistics.median(taken for taken, _ in runs))
    ours, peer = times
    rows = [["`connect`, `follow` and `unpack`", millis(ours)], ["`from_pretrained`", millis(peer)]]
    print(table(["a working model", ""], rows))
    verdict(f"a model comes 100x as fast ({peer / ours:.0f}x)", peer >= 100 * ours)


def switch(trained: Any) -> None:
    with bufsrv.Server(memory_limit="cuda=17GiB") as server:
        client = bufsrv.connect(server.address)
        lives, models, answers, times = [], [], [], []
        for name in "ab":
            trained.lm_head.weight.data.neg_()
            answers.append(answer(trained))
            client.put(bufsrv.pack(trained), name, readonly=True, evictable=True)
            lives.append(client.follow(name))
            models.append(lives[-1].unpack())
            if name == "a":
                lives[0].sleep()
        for turn in range(8):
            coming, going = lives[turn % 2], lives[1 - turn % 2]
            times.append(seconds(going.sleep) + seconds(coming.wake))
            assert answer(models[turn % 2]) == answers[turn % 2]
    bus = pinned_upload_seconds(lives[0].nbytes)
    peer = seconds(lambda: trained.to("cpu").to("cuda"))
    ours = statistics.median(times[1:])
    rows = [
        ["`sleep` and `wake`", millis(ours)],
        ["the first time, which makes a host copy", millis(times[0])],
        ["a pinned upload", millis(bus)],
        ['`to("cpu")` and `to("cuda")`', millis(peer)],
    ]
    print(table(["switching models", ""], rows))
    verdict(f"a switch is within 1.2x of a pinned upload ({ours / bus:.2f}x)", ours <= 1.2 * bus)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    print(hardware(), "\n")
    PROCESSES.set_forkserver_preload(["bufsrv", "transformers.models.llama.modeling_llama"])
    trained = build()
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        refresh(client, trained)
        start_up(client, trained)
    switch(trained)


if __name__ == "__main__":
    main()
