"""The loader when memory, descriptors, a worker or a batch is lacking."""

import contextlib
import gc
import io
import resource
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from helpers import MIB, eventually, need
from torch.utils import data

import bufsrv
from bufsrv.torch import DataLoader

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*fork", "ignore:.*no memory from the daemon"
)


def as_is(batch):
    return batch


@pytest.fixture
def full(serve):
    _, client = serve(memory_limit="cpu=2MiB")
    client.empty(2 * MIB, "uint8", "cpu").publish("ballast")
    return client


def test_a_batch_of_over_2_gib_with_the_daemon_full(full):
    sample = torch.arange(MIB, dtype=torch.int32).expand(257, -1)
    (batch,) = DataLoader([sample, sample], 2, num_workers=1, client=full)
    assert batch.nbytes > 2 << 30
    assert torch.equal(batch[-1, -1], sample[0])


@pytest.mark.parametrize("is_full", [False, True])
def test_kept_batches_of_many_arrays_need_few_descriptors(client, full, spawn, is_full):
    code = """
        import resource, torch, bufsrv.torch
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40,) * 2)
        dataset = [[torch.full([8192], float(index))] * 60 for index in range(70)]
        kept = list(bufsrv.torch.DataLoader(dataset, num_workers=1, client=client, timeout=60))
        send([int(sum(batch).mean()) // 60 for batch in kept])
    """
    assert spawn((full if is_full else client).address, code).result() == list(range(70))


@pytest.mark.parametrize("is_full", [False, True])
def test_a_training_that_has_no_descriptor_left_loses_no_batch(client, full, spawn, is_full):
    code = """
        import contextlib, resource, torch, bufsrv.torch
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 60,) * 2)
        dataset = [torch.full([600_000], float(index)) for index in range(30)]
        batches = iter(bufsrv.torch.DataLoader(dataset, num_workers=2, client=client, timeout=60))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        kept = [next(batches) for _ in dataset]
        list(map(os.close, taken))
        send([int(batch.mean()) for batch in kept])
    """
    assert spawn((full if is_full else client).address, code).result() == list(range(30))


def test_a_daemon_that_runs_out_of_descriptors_loses_no_batch(serve):
    server, client = serve()
    _, most = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    soft = psutil.Process(server.pid).num_fds() + 20
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (soft, most))
    dataset = [torch.full([600_000], float(index)) for index in range(60)]
    kept = list(DataLoader(dataset, num_workers=2, client=client))
    assert [int(batch.mean()) for batch in kept] == list(range(60))


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_worker_that_can_open_nothing_uses_its_pipe(client, device, is_shared):
    tensor = torch.rand(50_000)
    dataset = [tensor.share_memory_() if is_shared else tensor] * 3

    def collate(sample):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        return sample

    options = {"collate_fn": collate, "client": client, "device": device, "timeout": 60}
    batches = list(DataLoader(dataset, None, num_workers=1, **options))
    assert [torch.equal(batch.cpu(), tensor) for batch in batches] == [True] * 3


@pytest.mark.parametrize("is_full", [False, True])
def test_a_saved_batch_has_only_its_own_bytes(client, full, is_full):
    dataset = [(torch.full([size], 7).byte(),) * 2 for size in [300_000] * 20 + [120_000]]
    *_, (batch, _) = DataLoader(dataset, num_workers=1, client=full if is_full else client)
    torch.save(batch, file := io.BytesIO())
    assert 120_000 < len(file.getvalue()) < 125_000


def test_a_tensor_in_shared_memory_is_not_copied(client, device, tmp_path):
    shared = torch.zeros(4, 50_000).share_memory_()
    mapped = torch.from_file(str(tmp_path / "file"), shared=True, size=50_000).fill_(3)
    dataset = [(shared[1:], shared[2, ::2], shared[0].view(torch.int32)[4:], mapped)]
    (batch,) = DataLoader(dataset, None, num_workers=1, client=client, device=device)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(batch, dataset[0], strict=True))
    batch[0].fill_(1)
    assert (batch[1].min(), shared[3, 0]) == (1, device == "cpu")


def test_flipped_and_read_only_arrays(client):
    gray = np.random.default_rng(0).random((224, 224, 1))
    dataset = [gray[..., ::-1], gray.reshape(1, -1)[::-1], np.broadcast_to(gray, (2, 224, 224, 1))]
    batches = DataLoader(dataset, None, num_workers=1, collate_fn=as_is, client=client)
    for batch, array in zip(batches, dataset, strict=True):
        np.testing.assert_array_equal(batch, array, strict=True)
        assert batch.flags.writeable


def test_a_worker_that_is_killed_in_the_middle_of_a_message(client, device):
    """Off the main thread, where PyTorch has no handler for the child's signal."""

    def prefetch():
        batches = iter(loader)
        next(batches)
        time.sleep(0.5)
        for worker in batches._workers:
            worker.kill()
        try:
            list(batches)
        except RuntimeError as error:
            errors.append(str(error))

    dataset, errors = [(torch.ones(50_000), "x" * MIB)] * 9, []
    loader = DataLoader(dataset, num_workers=1, timeout=2, client=client, device=device)
    thread = threading.Thread(target=prefetch, daemon=True)
    thread.start()
    with contextlib.suppress(RuntimeError):  # from a handler that an earlier test has installed
        thread.join(30)
    thread.join(30)
    assert len(errors) == 1
    assert "exited unexpectedly" in errors[0]


def test_a_batch_is_no_inference_tensor_for_an_earlier_calls_mode(client, device):
    dataset = data.TensorDataset(torch.rand(8, 50_000), torch.arange(8.0))
    batches = iter(DataLoader(dataset, num_workers=2, client=client, device=device))
    time.sleep(0.5)  # so that the next batches have come
    with torch.inference_mode():
        next(batches)
    weight = torch.ones(1, device=device, requires_grad=True)
    for large, small in batches:
        (large.add_(1) * weight + small.add_(1) * weight).sum().backward()
    assert weight.grad > 0


def test_idle_loaders_keep_no_connection_and_no_thread(serve, monkeypatch):
    server, client = serve()
    monkeypatch.setenv("BUFSRV_ADDRESS", server.address)
    me, loaders = (
        psutil.Process(),
        [DataLoader(torch.ones(2, 9000), num_workers=1) for _ in "x" * 9],
    )
    assert len(list(loaders[0])) == 2
    gc.collect()
    threads = me.num_threads()
    assert [len(list(loader)) for loader in loaders] == [2] * 9
    eventually(lambda: client.stats().clients == 1 and me.num_threads() <= threads)
    persistent = [DataLoader(range(2), num_workers=1, persistent_workers=True) for _ in range(3)]
    assert [len(list(loader)) for loader in persistent] == [2] * 3
    eventually(lambda: client.stats().clients == 2)


@pytest.fixture
def stateful(device):
    module = need("torchdata.stateful_dataloader")

    def make(dataset, client, **options):
        ours = DataLoader(dataset, num_workers=1, device=device, client=client)
        context = ours.multiprocessing_context
        return module.StatefulDataLoader(dataset, multiprocessing_context=context, **options)

    return make


class Stream(data.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 5 + data.get_worker_info().id:
            self.position += 1
            yield torch.full([10_000], 100.0 * data.get_worker_info().id + self.position)

    def state_dict(self):
        return {"position": torch.tensor(self.position)}

    def load_state_dict(self, state):
        assert state["position"].is_cpu
        self.position = int(state["position"])


@pytest.mark.parametrize("shuffle", [True, None], ids=["map", "iterable"])
def test_an_epoch_resumes_in_its_middle(client, stateful, device, shuffle):
    dataset = torch.arange(11.0)[:, None].expand(11, 10_000) if shuffle else Stream()
    first, second = (stateful(dataset, client, shuffle=shuffle, num_workers=2) for _ in "12")
    batches = iter(first)
    taken = [next(batches) for _ in range(4)]
    second.load_state_dict(first.state_dict())
    rest = [int(batch[0, 0]) for batch in batches]
    assert ([int(batch[0, 0]) for batch in second], len(rest)) == (rest, 7)
    assert [(str(batch.device), batch.cpu().is_shared()) for batch in taken] == [
        (device, False)
    ] * 4


def assert_two_batches_are_lost_with_the_daemon(server, client, loader):
    """Returns the later batches."""
    batches = iter(loader)
    eventually(lambda: client.stats().buffers == 2)
    time.sleep(0.2)
    server.close()
    for _ in range(2):
        with pytest.raises(bufsrv.Unavailable, match="a batch is lost"):
            next(batches)
    return batches


ROWS = torch.arange(6.0)[:, None].expand(6, 10_000)


def test_a_batch_that_is_lost_with_its_daemon_raises_in_its_turn(serve, device):
    server, client = serve()
    loader = DataLoader(data.TensorDataset(ROWS), num_workers=1, client=client, device=device)
    batches = assert_two_batches_are_lost_with_the_daemon(server, client, loader)
    assert [int(batch[0, 0]) for (batch,) in batches] == [2, 3, 4, 5]


def test_a_stateful_loader_raises_for_a_lost_batch_and_goes_on(serve, stateful):
    server, client = serve()
    loader = stateful(ROWS, client, num_workers=1)
    batches = assert_two_batches_are_lost_with_the_daemon(server, client, loader)
    assert [int(batch[0, 0]) for batch in batches] == [2, 3, 4, 5]


def test_a_signals_exception_is_not_taken_for_a_lost_batch(client, monkeypatch):
    """PyTorch's handler raises one, at any moment, when a worker has died."""

    def interrupted(*_):
        raise RuntimeError("DataLoader worker is killed")

    monkeypatch.setattr("bufsrv._torch.slots.OpenedSlots.open", interrupted)
    with pytest.raises(RuntimeError, match=r"^DataLoader worker is killed"):
        next(iter(DataLoader(torch.ones(1, 50_000), num_workers=1, client=client)))
