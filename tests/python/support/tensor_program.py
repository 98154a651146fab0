"""Sends twins in every way that multiprocessing has: tensor_program.py ADDRESS DEVICE METHOD.

Every process starts before this one has used CUDA, where the start method needs that.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

import bufsrv


def finished(tensor):
    tensor.sum().item()  # A process that only writes must wait for its kernels itself.
    return tensor


def add_one(tensor):
    return tensor.add_(1)[1:]


def produce(address, device, queue):
    client = bufsrv.connect(address)
    for index in range(20):
        queue.put(client.share({"values": torch.full((100,), index, device=device)}))


def relay(source, target, count):
    for _ in range(count):
        target.send(source.get(timeout=120))


def pass_on_late(tensor, go, queue):
    go.wait(120)
    queue.put(tensor.add_(1))


def train(model, queue):
    model = model or queue.get()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, maximize=True)
    model(torch.ones(2, device=model.bias.device)).sum().backward()
    optimizer.step()
    finished(model.bias)


def main(address, device, method):
    torch.set_num_threads(1)
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(["torch"])
    client = bufsrv.connect(address)
    inherits = method != "fork" or device == "cpu"

    def start(target, *arguments):
        process = context.Process(target=target, args=arguments, daemon=True)
        process.start()
        return process

    def join(process):
        process.join(120)
        assert process.exitcode == 0

    queue, (ours, theirs), models = context.Queue(), context.Pipe(), context.SimpleQueue()
    trainer = start(train, None, models)
    with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
        executor.submit(int).result(120)

        # The sender has gone before its tensors are read, and so has their relay.
        join(start(produce, address, device, queue))
        join(start(relay, queue, theirs, 20))
        assert [ours.recv()["values"].sum().item() for _ in range(20)] == list(range(0, 2000, 100))

        twins = [client.share(torch.zeros(3, device=device)) for _ in range(4)]
        results = [*pool.map(add_one, twins, 1), *executor.map(add_one, twins, timeout=120)]
        assert [each.tolist() for each in twins] == [[2, 2, 2]] * 4
        assert [each.data_ptr() for each in results] == [each[1:].data_ptr() for each in twins] * 2

    model = torch.nn.Linear(2, 2, device=device)
    torch.nn.init.zeros_(model.bias)
    model = client.share(model)
    models.put(model)
    join(trainer)
    if inherits:
        join(start(train, model, None))
        # Process.start() drops its arguments, so the child alone has this one.
        go = context.Event()
        process = start(pass_on_late, client.share(torch.ones(3, device=device)), go, queue)
        others = [client.share(torch.zeros(3, device=device)) for _ in range(10)]
        go.set()
        join(process)
        assert queue.get(timeout=120).tolist() == [2, 2, 2]
        assert not any(each.any() for each in others)
    assert model.bias.tolist() == [1 + inherits] * 2
    assert model.bias.grad is None
    print("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
