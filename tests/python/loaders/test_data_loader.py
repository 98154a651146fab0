"""bufsrv.torch.DataLoader gives what PyTorch's own gives."""

import collections
import contextlib
import copy
import gc
import inspect
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

import numpy as np
import psutil
import pytest
import torch
from helpers import MIB, eventually, is_running, need
from torch.utils import data

import bufsrv
from bufsrv.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")

Label = collections.namedtuple("Label", "index name")


class Images(data.Dataset):
    """It draws from every generator that PyTorch seeds in a worker."""

    def __init__(self, length=22):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {
            "image": torch.rand(3, 64, 64) + index,
            "mask": np.full((128, 128), random.randrange(256), "uint8"),
            "label": Label(index, f"n{index}"),
            "boxes": [torch.randint(9, (4,)), 0.5],
        }


class Shards(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        for index in range(5 + 9 * worker.id):
            yield torch.full((20_000,), index + 100 * worker.id), torch.rand(())


class Batch:
    def __init__(self, samples):
        self.images = torch.stack([each["image"] for each in samples])
        self.same = self.images
        self.last = self.images.contiguous(memory_format=torch.channels_last)
        self.rows = data.default_collate([each["image"] for each in samples])[:, 1, ::2]
        self.masks = np.stack([each["mask"] for each in samples])[::-1]
        self.half = self.images.bfloat16()
        self.nothing = torch.empty(0, 3)
        self.names = {each["label"].name for each in samples}


def assert_equal(ours, theirs, device="cpu"):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        assert (str(ours.device), ours.dtype) == (device, theirs.dtype)
        assert torch.equal(ours.cpu(), theirs)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, Batch):
        assert ours.same is ours.images
        assert ours.last.stride() == theirs.last.stride()
        assert_equal(vars(ours), vars(theirs), device)
    elif isinstance(theirs, Mapping):
        assert_equal(list(ours.items()), list(theirs.items()), device)
    elif isinstance(theirs, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_equal(*pair, device)
    else:
        assert ours == theirs


@pytest.fixture
def compare(client, device):
    """Runs both loaders from one seed. Every batch is kept, so one that is overwritten shows."""

    def run(dataset, *arguments, epochs=lambda loader: [list(loader), list(loader)], **options):
        options = {"num_workers": 2} | options
        results = []
        for kind, own in (
            (DataLoader, {"client": client, "device": device}),
            (data.DataLoader, {}),
        ):
            torch.manual_seed(1)
            random.seed(1)
            results.append(epochs(kind(dataset, *arguments, **options, **own)))
        assert_equal(*results, device)
        return results[0]

    return run


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "persistent_workers": True, "drop_last": True, "prefetch_factor": 1},
        {"num_workers": 0, "shuffle": True},
        {"num_workers": 0, "collate_fn": Batch},
        {"num_workers": 3, "collate_fn": Batch, "timeout": 60},
        {"num_workers": 1, "in_order": False},
        {"batch_size": None},
        {"batch_size": 1, "batch_sampler": [[3], [1, 2, 0], [5] * 9]},
        {"worker_init_fn": torch.manual_seed},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_map_style_dataset(compare, options):
    first, _ = compare(Images(), **{"batch_size": 4} | options)
    assert len(first) >= 3


@pytest.mark.parametrize("persistent", [False, True])
def test_an_iterable_dataset_whose_workers_end_at_different_times(compare, persistent):
    first, _ = compare(Shards(), 3, persistent_workers=persistent)
    assert len(first) == 2 + 5


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_ways_to_start_workers(client, device, method):
    dataset = data.TensorDataset(torch.rand(6, 20_000))
    options = {"multiprocessing_context": method, "client": client, "device": device}
    loader = DataLoader(dataset, 2, num_workers=1, **options)
    assert loader.multiprocessing_context.get_start_method() == method
    assert_equal(list(loader), list(data.DataLoader(dataset, 2)), device)


def test_a_distributed_sampler(compare):
    def epochs(loader):
        return [loader.sampler.set_epoch(epoch) or list(loader) for epoch in range(2)]

    sampler = data.DistributedSampler(Images(), num_replicas=2, rank=1)
    first, second = compare(Images(), 4, sampler=sampler, epochs=epochs)
    assert first[0]["label"].name != second[0]["label"].name


def test_a_hugging_face_collator(compare):
    transformers, tokenizers = need("transformers"), need("tokenizers")
    words = {word: index for index, word in enumerate(["[PAD]", "[MASK]", *"abcdefgh"])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]")),
        pad_token="[PAD]",
        mask_token="[MASK]",
    )
    rng = random.Random(2)
    texts = [{"input_ids": rng.choices(range(2, 10), k=rng.randrange(1, 1500))} for _ in range(20)]
    first, _ = compare(texts, 4, collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer))
    assert type(first[0]) is transformers.BatchEncoding


def test_batches_whose_size_varies_a_hundredfold(compare, client):
    rng = random.Random(4)
    batches = [[rng.randrange(9) for _ in range(int(100 ** rng.random()))] for _ in range(150)]
    dataset = data.TensorDataset(torch.rand(9, 5000))

    def sums(loader):
        return [tensor[:, ::999].clone() for (tensor,) in loader]

    assert len(compare(dataset, batch_sampler=[[0], [1] * 100, *batches], epochs=sums)) == 152


@pytest.mark.parametrize("persistent", [False, True])
def test_break_and_two_iterators(compare, persistent):
    def epochs(loader):
        firsts = [next(iter(loader))["label"] for _ in range(4)]
        both = [] if persistent else list(zip(loader, loader, strict=True))
        return firsts, both, [batch["label"] for batch in loader]

    _, _, whole = compare(Images(), 4, shuffle=True, persistent_workers=persistent, epochs=epochs)
    assert len(whole) == 6


def test_a_batch_is_the_callers_to_change_and_to_keep(client, device):
    dataset = data.TensorDataset(torch.arange(200.0)[:, None].expand(200, 10_000))
    kept = []
    for index, (batch,) in enumerate(
        DataLoader(dataset, num_workers=2, client=client, device=device)
    ):
        assert batch.min() == batch.max() == index
        if index % 7 == 0:
            kept.append(batch.neg_()[0, 5:7])
    gc.collect()
    assert [each.tolist() for each in kept] == [[-index] * 2 for index in range(0, 200, 7)]
    batch.requires_grad_().sum().backward()
    assert torch.equal(pickle.loads(pickle.dumps(batch)), batch)


def test_a_batch_that_a_forked_child_has_is_not_overwritten(client):
    dataset = data.TensorDataset(torch.arange(40.0)[:, None].expand(40, 10_000))
    batches = iter(DataLoader(dataset, num_workers=1, client=client))
    (first,) = next(batches)
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(reading, 1)
        os._exit(int(first.numpy().max()))
    del first
    assert sum(1 for _ in batches) == 39
    os.write(writing, b"x")
    assert os.waitpid(pid, 0)[1] == 0


class Failing(Images):
    def __init__(self, failure):
        super().__init__()
        self.failure = failure

    def __getitem__(self, index):
        if index == 9:
            self.failure()
        return super().__getitem__(index)


def test_a_worker_that_raises(compare):
    def epochs(loader):
        batches = iter(loader)
        before = [next(batches), next(batches)]
        with pytest.raises(ZeroDivisionError, match="in DataLoader worker process 0"):
            next(batches)
        return before + list(batches)

    assert len(compare(Failing(lambda: 1 / 0), 4, epochs=epochs)) == 5


def test_a_batch_that_does_not_collate_or_pickle(client, device):
    options = {"num_workers": 1, "client": client, "device": device}
    with pytest.raises(RuntimeError, match="equal size"):
        list(DataLoader([torch.zeros(20_000), torch.zeros(2)], 2, **options))
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        list(DataLoader([1], collate_fn=lambda batch: (each for each in batch), **options))


def test_a_worker_that_is_killed_or_slow(serve, device, monkeypatch):
    # PyTorch may report the death again in the iterator's __del__. The hook that pytest installs
    # would keep that error, and with it the iterator.
    monkeypatch.setattr(sys, "unraisablehook", sys.__unraisablehook__)
    _, client = serve()
    options = {"num_workers": 2, "client": client, "device": device}
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid.* (killed|exited)"):
        list(DataLoader(Failing(lambda: os.kill(os.getpid(), signal.SIGKILL)), 4, **options))
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Failing(lambda: time.sleep(1.5)), 4, timeout=1, **options))
    eventually(lambda: gc.collect() is None or client.stats().used_bytes == 0)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_the_training_is_stopped(serve, spawn, device, ending):
    server, client = serve()
    code = f"""
        import torch, bufsrv.torch
        dataset = torch.utils.data.TensorDataset(torch.zeros(1).expand(10**6, 100_000))
        loader = bufsrv.torch.DataLoader(dataset, num_workers=2, client=client, device="{device}")
        for batch in loader:
            send(None)
            time.sleep(600)
    """
    child = spawn(server.address, code)
    child.receive()
    workers = psutil.Process(child.pid).children()
    assert client.stats().used_bytes > 0
    child.process.send_signal(ending)
    assert child.process.wait(30) == -ending
    eventually(lambda: not any(is_running(worker.pid) for worker in workers))
    eventually(lambda: (client.stats().clients, client.stats().used_bytes) == (1, 0))


@pytest.mark.parametrize(
    "arguments",
    [
        "range(99), worker_init_fn=time.sleep",  # The second worker is still starting.
        "['x' * (1 << 20)] * 99",  # The workers' pipe is full.
        "range(99), multiprocessing_context='forkserver'",  # The training is not their parent.
    ],
)
def test_workers_end_with_a_killed_training(serve, spawn, arguments):
    server, client = serve()
    code = f"""
        import bufsrv.torch
        for batch in bufsrv.torch.DataLoader({arguments}, num_workers=2, client=client):
            send(None)
            time.sleep(600)
    """
    child = spawn(server.address, code)
    child.receive()
    descendants = psutil.Process(child.pid).children(recursive=True)
    assert len(descendants) >= 2
    child.kill()
    try:
        eventually(lambda: not any(is_running(each.pid) for each in descendants))
    finally:
        for each in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    eventually(lambda: (client.stats().clients, client.stats().used_bytes) == (1, 0))


def test_batches_still_come_when_the_daemon_is_full(serve, device):
    _, client = serve(memory_limit="4MiB")
    dataset = data.TensorDataset(torch.rand(8, MIB // 2))
    loader = DataLoader(dataset, num_workers=2, client=client, device=device)
    assert_equal(list(loader), list(data.DataLoader(dataset)), device)


@pytest.mark.parametrize("persistent", [False, True])
def test_memory_stays_flat_over_a_hundred_epochs(serve, spawn, device, persistent):
    code = f"""
        import psutil, torch, bufsrv.torch
        dataset = torch.utils.data.TensorDataset(torch.zeros(1).expand(12, 1 << 18))
        loader = bufsrv.torch.DataLoader(
            dataset, num_workers=2, persistent_workers={persistent},
            client=client, device="{device}",
        )
        me, usage = psutil.Process(), []
        for epoch in range(100):
            for index, batch in enumerate(loader):
                if index == 5 and epoch % 3 == 0:
                    break
            on_gpu = torch.cuda.memory_reserved() if "{device}" != "cpu" else 0
            in_daemon = client.stats().reserved_bytes
            usage.append((in_daemon, me.memory_info().rss, on_gpu, me.num_fds()))
        send(usage)
    """
    usage = np.array(spawn(serve()[0].address, code).result())
    growth = usage[70:].max(0) - usage[10:40].max(0)
    assert (growth <= [8 * MIB, 16 * MIB, 4 * MIB, 8]).all(), growth


def allocate_in_bursts(client, bursts):
    """How many buffers the daemon has after each burst, and after the calm that follows it."""
    dataset = data.TensorDataset(torch.zeros(1).expand(10_000, 1 << 14))
    batches = iter(DataLoader(dataset, num_workers=1, client=client))
    counts = []
    for _ in range(bursts):
        kept = [next(batches) for _ in range(12)]
        peak = client.stats().buffers
        del kept
        for _ in range(80):
            next(batches)
        counts.append((peak, client.stats().buffers))
    return counts


def test_memory_for_a_burst_is_kept_for_the_next(serve):
    """Or each burst would pay for page faults and pinning again."""
    for peak, calm in allocate_in_bursts(serve()[1], 3):
        assert calm >= peak >= 12


def test_memory_for_a_burst_is_returned_in_the_end(serve, monkeypatch):
    monkeypatch.setattr("bufsrv._torch.slots._SPARE_SECONDS", 0)
    for peak, calm in allocate_in_bursts(serve()[1], 3):
        assert calm < 12 <= peak


def test_it_needs_no_room_in_dev_shm(client):
    """Each batch is larger than a container's default, in which PyTorch's own loader fails."""
    code = """if True:
        import torch, bufsrv.torch
        dataset = torch.utils.data.TensorDataset(torch.ones(1).expand(8, 10 << 20))
        for kind in (bufsrv.torch.DataLoader, torch.utils.data.DataLoader):
            try:
                print(sum(int(x[1, -1]) for (x,) in kind(dataset, 2, num_workers=2)), flush=True)
            except RuntimeError:
                print("failed")
    """
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else []), "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*unshare, mount]).returncode:
        pytest.skip("needs a mount namespace")
    output = subprocess.check_output(
        [*unshare, f'{mount} && exec "$0" -c "$1"', sys.executable, code],
        env=os.environ | {"BUFSRV_ADDRESS": client.address},
        timeout=120,
    )
    assert output.split() == [b"4", b"failed"]


def test_it_is_pytorchs_class_with_every_argument(client):
    loader = DataLoader(range(10), 3, num_workers=1, client=client)
    assert isinstance(loader, data.DataLoader)
    assert len(loader) == 4
    ours = inspect.signature(DataLoader.__init__).parameters
    for name, theirs in inspect.signature(data.DataLoader.__init__).parameters.items():
        assert theirs.kind is theirs.KEYWORD_ONLY or ours[name].default == theirs.default
    assert_equal(list(copy.deepcopy(loader)), list(pickle.loads(pickle.dumps(loader))))


def test_bad_arguments_are_named(client, folder, monkeypatch):
    with pytest.raises(bufsrv.InvalidArgument, match="'gpu' is not a device"):
        DataLoader([1], device="gpu")
    with pytest.raises(bufsrv.InvalidArgument, match=r"must be a bufsrv\.Client"):
        DataLoader([1], client=folder)
    with pytest.raises(TypeError, match="workers"):
        DataLoader([1], workers=2)
    for workers in (0, 1):
        with pytest.raises(bufsrv.Unavailable, match="cuda:63"):
            iter(DataLoader([1], num_workers=workers, device="cuda:63", client=client))
    monkeypatch.setenv("BUFSRV_ADDRESS", folder)
    with pytest.raises(bufsrv.Unavailable, match="daemon"):
        iter(DataLoader([1], num_workers=1))


@pytest.mark.gpu
def test_batches_are_ready_on_the_current_stream_while_the_gpu_lags(client, side):
    dataset = data.TensorDataset(torch.arange(60.0)[:, None].expand(60, 4 * MIB))
    seen = []
    with torch.cuda.stream(side):
        for (batch,) in DataLoader(dataset, num_workers=3, client=client, device="cuda"):
            before = torch.stack(batch.aminmax())
            torch.cuda._sleep(10_000_000)
            seen.append(torch.cat([before, torch.stack(batch.aminmax())]))
        assert torch.stack(seen).tolist() == [[index] * 4 for index in range(60)]


@pytest.mark.gpu
def test_the_current_stream_may_change_between_batches(client, side):
    dataset = data.TensorDataset(torch.arange(30.0)[:, None].expand(30, MIB))
    batches = iter(DataLoader(dataset, num_workers=2, client=client, device="cuda"))
    seen = []
    for index in range(30):
        with torch.cuda.stream(side if index % 3 else torch.cuda.default_stream()):
            (batch,) = next(batches)
            torch.cuda._sleep(10_000_000)
            seen.append(torch.stack(batch.aminmax()))
    torch.cuda.synchronize()
    assert torch.stack(seen).tolist() == [[index] * 2 for index in range(30)]


@pytest.mark.gpu
def test_a_worker_may_collect_its_parents_batches_and_iterators(client, spawn):
    code = """
        import gc, torch, bufsrv.torch
        loader = bufsrv.torch.DataLoader(
            torch.ones(8, 50_000), num_workers=1, worker_init_fn=lambda _: gc.collect(),
            device="cuda", client=client,
        )
        gc.disable()
        batches = iter(loader)
        garbage = [batches, next(batches), next(batches)]
        garbage.append(garbage)
        del batches, garbage
        send(len(list(loader)))
    """
    assert spawn(client.address, code).result() == 8


@pytest.mark.gpu
def test_pinned_batches_outlast_their_own_uploads(client):
    dataset = data.TensorDataset(torch.arange(40.0)[:, None].expand(40, MIB))
    uploaded = []
    for (batch,) in DataLoader(dataset, num_workers=2, pin_memory=True, client=client):
        assert batch.is_pinned()
        torch.cuda._sleep(20_000_000)
        uploaded.append(batch.cuda(non_blocking=True).max())
    assert torch.stack(uploaded).tolist() == list(range(40))


@pytest.mark.gpu
def test_no_worker_starts_cuda(client, spawn):
    code = """
        import ctypes, torch, bufsrv.torch
        def collate(samples):
            current = ctypes.c_void_p()
            started = ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(current)) == 0
            return torch.utils.data.default_collate(samples), started
        loader = bufsrv.torch.DataLoader(
            torch.ones(4, 50_000), num_workers=1, collate_fn=collate, device="cuda", client=client
        )
        send([(x.is_cuda, started) for _ in range(2) for x, started in loader])
    """
    assert spawn(client.address, code).result() == [(True, False)] * 8
