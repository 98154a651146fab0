"""Calls to a model in another process, beside TorchRL, queues, gRPC and a bare ring.

    python bench/serving.py [policy] [shapes] [resnet] [echo] [frame]

TorchRL's rows need `pip install torchrl`. The bare ring is the limit of the idea: a slot of fixed
size for each caller, a server that spins, and no care for deaths. This process only forks.
"""

import asyncio
import contextlib
import importlib.util
import multiprocessing
import queue
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from common import hardware, micros, percentile, table, verdict

import bufsrv

FORK = multiprocessing.get_context("fork")
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
SECONDS = 2.0

Function = Callable[[Any], Any]


class Way(NamedTuple):
    serve: Callable[[], object]  # blocks
    connect: Callable[[int], Function]  # gives that caller's function


class Task(NamedTuple):
    request: Any  # a NumPy array
    reply_size: int  # of float32
    build: Callable[[], torch.nn.Module]

    def load(self, max_batch: int) -> Function:
        """The model, after one run with each size of batch."""
        model = self.build().to(DEVICE).requires_grad_(False)
        batch = torch.from_numpy(np.stack([self.request] * max_batch)).to(DEVICE)
        for size in range(max_batch):
            model(batch[: size + 1].float())
        return lambda inputs: model(inputs.float())


class Figures(NamedTuple):
    rate: float
    median: float
    tail: float

    def cells(self) -> list[str]:
        return [f"{self.rate:,.0f}", micros(self.median), micros(self.tail)]


def in_child(function: Callable[[], Any]) -> Any:
    results = FORK.Queue()
    child = FORK.Process(target=lambda: results.put(function()))
    child.start()
    try:
        return results.get(timeout=120)
    finally:
        child.join(10)
        child.kill()


def measure(way: Way, callers: int, request: Callable[[], Any], in_flight: int = 0) -> Figures:
    """Each caller is a process. With `in_flight`, it runs that many asyncio tasks."""
    start, results = FORK.Barrier(callers), FORK.Queue()

    def call_in_turn(call: Function, data: Any, seconds: float) -> list[float]:
        times, end = [], time.perf_counter() + seconds
        while (begun := time.perf_counter()) < end:
            call(data)
            times.append(time.perf_counter() - begun)
        return times

    async def call_at_once(call: Function, data: Any, seconds: float) -> list[float]:
        times, end = [], time.perf_counter() + seconds

        async def task() -> None:
            while (begun := time.perf_counter()) < end:
                await call(data)
                if (now := time.perf_counter()) < end:
                    times.append(now - begun)

        await asyncio.gather(*(task() for _ in range(in_flight)))
        return times

    def run_caller(index: int) -> None:
        call, data = way.connect(index), request()
        for seconds in 0.01, SECONDS / 4, SECONDS:  # The first waits for the server.
            start.wait(90)
            if in_flight:
                times = asyncio.run(call_at_once(call, data, seconds))
            else:
                times = call_in_turn(call, data, seconds)
        results.put(times)
        time.sleep(60)  # The peers' servers may still use a caller's memory.

    processes = [FORK.Process(target=way.serve)]
    processes += [FORK.Process(target=run_caller, args=(index,)) for index in range(callers)]
    for process in processes:
        process.start()
    try:
        times = [each for _ in range(callers) for each in results.get(timeout=100)]
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
    return Figures(len(times) / SECONDS, statistics.median(times), percentile(times, 0.99))


def by_bufsrv(load: Callable[[], Function], *, is_async: bool = False, **options: Any) -> Way:
    def connect(_: int) -> Function:
        stub = bufsrv.connect(server.address).stub("model")
        return stub.acall if is_async else stub

    return Way(lambda: bufsrv.connect(server.address).serve("model", load(), **options), connect)


def by_torchrl(task: Task, callers: int) -> Way:
    from tensordict import TensorDict
    from tensordict.nn import TensorDictModule
    from torchrl.modules.inference_server import InferenceServer, ProcessSlotTransport

    request = TensorDict(x=torch.from_numpy(task.request))
    reply = TensorDict(y=torch.zeros(task.reply_size))
    transport = ProcessSlotTransport(request, reply, num_slots=callers, ctx=FORK)
    clients = [transport.client() for _ in range(callers)]

    def serve() -> None:
        module = TensorDictModule(task.load(callers), ["x"], ["y"])
        options = {"policy_device": DEVICE, "output_device": "cpu", "policy_version_key": None}
        with InferenceServer(module, transport, max_batch_size=callers, timeout=0.001, **options):
            time.sleep(600)

    return Way(serve, lambda i: lambda x: clients[i](TensorDict(x=torch.from_numpy(x)), 90)["y"])


def by_queues(load: Callable[[], Function], callers: int) -> Way:
    """PyTorch's pickling sends a GPU tensor by reference, and a NumPy array through the pipe."""
    requests, replies = FORK.Queue(), [FORK.SimpleQueue() for _ in range(callers)]

    def serve() -> None:
        model = load()
        while True:
            waiting = [requests.get()]
            with contextlib.suppress(queue.Empty):
                while len(waiting) < callers:
                    waiting.append(requests.get_nowait())
            senders, inputs = zip(*waiting, strict=True)
            is_on_gpu = torch.is_tensor(inputs[0])
            batch = torch.stack(inputs) if is_on_gpu else torch.from_numpy(np.stack(inputs))
            for sender, row in zip(senders, model(batch.to(DEVICE)).cpu().numpy(), strict=True):
                replies[sender].put(row)

    def connect(index: int) -> Function:
        def call(request: Any) -> Any:
            requests.put((index, request))
            return replies[index].get()

        return call

    return Way(serve, connect)


def by_bare_ring(task: Task, callers: int) -> Way:
    def shared(*shape: int, dtype: Any) -> Any:
        return torch.from_numpy(np.zeros(shape, dtype)).share_memory_().numpy()

    inputs = shared(callers, *task.request.shape, dtype=task.request.dtype)
    outputs = shared(callers, task.reply_size, dtype=np.float32)
    is_waiting = shared(callers, dtype=np.int32)
    answered = [FORK.Semaphore(0) for _ in range(callers)]

    def serve() -> None:
        model, stage = task.load(callers), torch.from_numpy(inputs.copy())
        stage = stage.pin_memory() if DEVICE == "cuda" else stage
        while True:
            (waiting,) = is_waiting.copy().nonzero()
            if len(waiting):
                batch = stage[: len(waiting)]
                np.take(inputs, waiting, 0, batch.numpy(), "clip")
                outputs[waiting] = model(batch.to(DEVICE, non_blocking=True)).cpu().numpy()
                is_waiting[waiting] = 0
                for index in waiting:
                    answered[index].release()

    def connect(index: int) -> Function:
        def call(request: Any) -> Any:
            inputs[index] = request
            is_waiting[index] = 1
            answered[index].acquire()
            return outputs[index].copy()

        return call

    return Way(serve, connect)


def by_grpc(socket: str) -> Way:
    """A unary call of raw bytes, so that gRPC pays for no Protobuf."""
    options = [(f"grpc.max_{each}_message_length", -1) for each in ("send", "receive")]

    def serve() -> None:
        import grpc

        methods = {"Echo": grpc.unary_unary_rpc_method_handler(lambda data, _: data)}
        handler = grpc.method_handlers_generic_handler("bench", methods)
        listener = grpc.server(ThreadPoolExecutor(1), [handler], options=options)
        listener.add_insecure_port(socket)
        listener.start()
        listener.wait_for_termination()

    def connect(_: int) -> Function:
        import grpc

        echo = grpc.insecure_channel(socket, options).unary_unary("/bench/Echo")
        return lambda array: np.frombuffer(echo(array.tobytes(), wait_for_ready=True), array.dtype)

    return Way(serve, connect)


def noise(*shape: int) -> Any:
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def atari_policy() -> torch.nn.Module:
    nn = torch.nn
    layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
    features = [each for layer in layers for each in (layer, nn.ReLU())]
    return nn.Sequential(
        *features, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 7)
    )


def compare(name: str, task: Task, callers: int) -> dict[str, Figures]:
    def load() -> Function:
        return task.load(callers)

    ways = {"bufsrv": by_bufsrv(load, max_batch=callers, device=DEVICE)}
    if callers > 1:
        ways["bufsrv, max_wait=0.0003"] = by_bufsrv(
            load, max_batch=callers, max_wait=0.0003, device=DEVICE
        )
    ways["a bare ring"] = by_bare_ring(task, callers)
    ways["queues by hand"] = by_queues(load, callers)
    if importlib.util.find_spec("torchrl"):
        ways["TorchRL"] = by_torchrl(task, callers)
    found = {key: measure(way, callers, lambda: task.request) for key, way in ways.items()}
    rows = [[key, *figures.cells()] for key, figures in found.items()]
    print(table([f"{name}, {callers} callers", "calls a second", "median", "99%"], rows))
    return found


def policy() -> None:
    task = Task(noise(4, 84, 84), 7, atari_policy)
    many, one = compare("4x84x84", task, 14), compare("4x84x84", task, 1)
    for peer, share in ("TorchRL", 2.5), ("a bare ring", 0.9):
        if peer in many:
            ratio = many["bufsrv"].rate / many[peer].rate
            verdict(f"14 callers: {share}x the rate of {peer} ({ratio:.2f}x)", ratio >= share)
    ratio = one["bufsrv"].median / one["a bare ring"].median
    verdict(f"1 caller: within 1.15x of the bare ring ({ratio:.2f}x)", ratio <= 1.15)


def shapes() -> None:
    nn = torch.nn
    small = Task(noise(17).astype("f4"), 6, lambda: nn.Sequential(nn.Linear(17, 6), nn.Tanh()))
    compare("17 floats", small, 48)
    dense = Task(
        noise(3, 480, 640), 480 * 640, lambda: nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten())
    )
    compare("3x480x640 to a mask", dense, 4)


def load_resnet() -> Function:
    import torchvision

    model = torchvision.models.resnet50().eval().requires_grad_(False)
    model = model.to(DEVICE, torch.float16, memory_format=torch.channels_last)
    return lambda images: model(images.permute(0, 3, 1, 2).half() / 255)


def resnet() -> None:
    def alone(size: int) -> float:
        model, batch = load_resnet(), torch.from_numpy(noise(size, 224, 224, 3)).to(DEVICE)
        for count in 20, 200:
            start = time.perf_counter()
            for _ in range(count):
                result = model(batch)
            result.cpu()
        return count * size / (time.perf_counter() - start)

    rows, shares = [], []
    for size in 64, 128:
        limit = in_child(lambda size=size: alone(size))  # type: ignore[misc]
        way = by_bufsrv(load_resnet, is_async=True, max_batch=size, max_wait=0.005, device=DEVICE)
        found = measure(way, 8, lambda: noise(224, 224, 3), in_flight=32)
        shares.append(found.rate / limit)
        rows.append([size, f"{limit:,.0f}", *found.cells(), f"{shares[-1]:.0%}"])
    header = [
        "ResNet-50, max_batch",
        "ready batches",
        "256 calls in flight",
        "median",
        "99%",
        "share",
    ]
    print(table(header, rows))
    verdict("90% of the model on ready batches", min(shares) >= 0.9)


def echo() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for size in 8, 28 << 10, 1 << 20, 6 << 20:
            request = noise(size)
            ours = by_bufsrv(lambda: lambda x: x, framework="numpy")
            ours_async = by_bufsrv(lambda: lambda x: x, is_async=True, framework="numpy")
            ways = (ours, 0), (ours_async, 1), (by_grpc(f"unix:{folder}/{size}"), 0)
            times = [measure(way, 1, request.view, tasks).median for way, tasks in ways]
            rows.append([f"{size:,}", *map(micros, times), f"{times[2] / times[0]:.1f}x"])
    print(table(["echo of bytes", "bufsrv", "acall", "gRPC", "ratio"], rows))


def frame() -> None:
    def load() -> Function:
        return lambda frames: frames.mean((1, 2), dtype=torch.float32)

    def request() -> torch.Tensor:
        return torch.from_numpy(noise(1080, 1920, 3)).to(DEVICE)

    def between_kernels(way: Way, *, waits: bool = False) -> Way:
        """A kernel writes each frame, and another reads its reply. A queue needs finished data."""

        def connect(index: int) -> Function:
            call = way.connect(index)

            def step(image: torch.Tensor) -> None:
                image += 1
                if waits:
                    torch.cuda.synchronize()
                torch.as_tensor(call(image), device=DEVICE).neg_()

            return step

        return Way(way.serve, connect)

    rows = []
    for callers in 1, 4:
        ways = {
            "bufsrv": between_kernels(by_bufsrv(load, max_batch=callers, device=DEVICE)),
            "queues by hand": between_kernels(by_queues(load, callers), waits=True),
            "bufsrv, with a frame as the reply": between_kernels(by_bufsrv(lambda: torch.neg)),
        }
        for key, way in ways.items():
            rows.append([key, callers, *measure(way, callers, request).cells()])
    print(table(["1080p frame on the GPU", "callers", "calls a second", "median", "99%"], rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(in_child(hardware), end="\n\n", flush=True)
    parts = {each.__name__: each for each in (policy, shapes, resnet, echo, frame)}
    with bufsrv.Server() as server:
        for part in sys.argv[1:] or (parts if DEVICE == "cuda" else ["policy", "echo"]):
            parts[part]()
