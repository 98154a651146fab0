"""One loader, several trainings."""

import grp
import itertools
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import channels, eventually

import bufsrv
from bufsrv.torch import DataLoader, SharedLoader, serve_loader

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

LENGTH = 12


class Epochs:
    """Batch i of epoch e has 100 * e + i. Sizes vary, so that the slots must grow."""

    def __init__(self, fail_at=None):
        self.epoch, self.fail_at = -1, fail_at

    def __len__(self):
        return LENGTH

    def __iter__(self):
        self.epoch += 1
        for index in range(LENGTH):
            value = 100 * self.epoch + index
            if value == self.fail_at:
                raise ZeroDivisionError
            yield {"x": torch.full((1 + 3**index,), value), "n": np.array([value]), "s": str(value)}


def values_of(batches):
    return [int(batch["x"][-1]) for batch in batches]


def whole(epoch):
    return [100 * epoch + index for index in range(LENGTH)]


def all_epochs(loader):
    epochs = []
    try:
        while True:
            epochs.append(values_of(loader))
    except bufsrv.EndOfStream:
        return epochs


@pytest.fixture
def run(client):
    """Runs a function in a thread. Closing the client ends any that still waits."""
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit
        client.close()


def test_each_training_gets_every_batch_as_its_own(client, run, device):
    def train(changes):
        with SharedLoader("data", client=client) as loader:
            assert len(loader) == LENGTH
            kept = []
            for batch in itertools.chain(loader, loader):
                assert str(batch["x"].device) == device
                assert int(batch["s"]) == batch["n"][0] == batch["x"].min() == batch["x"].max()
                if changes:
                    batch["x"].zero_()
                    batch["n"][:] = 0
                kept.append(batch)
            return values_of(kept)

    trainings = [run(train, changes) for changes in (False, True, False)]
    serve_loader(Epochs(), "data", readers=3, epochs=2, device=device, client=client)
    both = whole(0) + whole(1)
    assert [each.result(60) for each in trainings] == [both, [0] * 24, both]
    eventually(lambda: client.list() == [])


def test_it_serves_a_data_loader_on_that_ones_device(client, run, device):
    dataset = torch.utils.data.TensorDataset(torch.rand(10, 20_000))
    source = DataLoader(dataset, 4, num_workers=2, device=device, client=client)
    training = run(lambda: [x for (x,) in SharedLoader("data", client=client)])
    serve_loader(source, "data", readers=1, epochs=1, client=client)
    assert torch.equal(torch.cat(training.result(60)), dataset.tensors[0].to(device))


def test_it_starts_once_the_readers_have_come(client, run):
    source = Epochs()
    server = run(serve_loader, source, "data", readers=2, epochs=1, client=client)
    first = run(all_epochs, SharedLoader("data", client=client))
    time.sleep(0.2)
    assert source.epoch == -1
    assert all_epochs(SharedLoader("data", client=client)) == first.result(60) == [whole(0)]
    server.result(60)


@pytest.mark.parametrize("taken", [1, LENGTH - 2, LENGTH])
def test_one_that_breaks_out_gets_the_next_epoch_whole(client, run, taken):
    def break_out():
        loader = SharedLoader("data", client=client)
        return [values_of(itertools.islice(loader, taken)), *all_epochs(loader)]

    breaker = run(break_out)
    other = run(lambda: all_epochs(SharedLoader("data", client=client)))
    serve_loader(Epochs(), "data", readers=2, epochs=3, client=client)
    assert other.result(60) == [whole(0), whole(1), whole(2)]
    assert breaker.result(60) == [whole(0)[:taken], whole(1), whole(2)]


@pytest.mark.parametrize("ending", ["breaks out and idles", "closes", "is killed"])
def test_one_that_stops_does_not_stall_the_others(client, run, ending):
    def stop():
        loader = SharedLoader("data", client=client)
        for _ in loader:
            if ending == "is killed":
                os.kill(os.getpid(), 9)
            if ending == "closes":
                loader.close()
            break
        time.sleep(100)

    process = multiprocessing.get_context("fork").Process(target=stop, daemon=True)
    process.start()
    try:
        other = run(lambda: all_epochs(SharedLoader("data", client=client)))
        run(serve_loader, Epochs(), "data", readers=2, epochs=3, client=client)
        assert other.result(30) == [whole(0), whole(1), whole(2)]
    finally:
        process.kill()


def test_one_that_comes_late_starts_with_the_next_epoch(client, run):
    server = run(serve_loader, Epochs(), "data", readers=1, epochs=2, client=client)
    loader = SharedLoader("data", client=client)
    batches = iter(loader)
    first = [next(batches)]
    late = SharedLoader("data", client=client)
    late_epoch = run(values_of, iter(late))
    assert [values_of([*first, *batches]), *all_epochs(loader)] == [whole(0), whole(1)]
    assert late_epoch.result(60) == whole(1)
    server.result(60)


def test_a_failure_of_the_loader_is_no_end_of_an_epoch(client, run):
    server = run(serve_loader, Epochs(fail_at=103), "data", readers=1, client=client)
    loader = SharedLoader("data", client=client)
    assert values_of(loader) == whole(0)
    for _ in range(2):
        with pytest.raises(bufsrv.WriterLost, match="died or failed"):
            list(loader)
    assert isinstance(server.exception(60), ZeroDivisionError)


def test_a_killed_server_is_reported_and_can_be_replaced(client, run):
    process = multiprocessing.get_context("fork").Process(
        target=lambda: serve_loader(Epochs(), "data", readers=1, client=client), daemon=True
    )
    process.start()
    batches = iter(SharedLoader("data", client=client))
    next(batches)
    with pytest.raises(bufsrv.InvalidArgument, match="another loader is being served"):
        serve_loader([], "data", readers=1, client=client)
    process.kill()
    with pytest.raises(bufsrv.WriterLost):
        list(batches)
    eventually(lambda: (client.list(), channels(client)) == ([], []))
    training = run(lambda: all_epochs(SharedLoader("data", client=client)))
    time.sleep(0.1)
    run(serve_loader, Epochs(), "data", readers=1, epochs=1, client=client)
    assert training.result(30) == [whole(0)]


def test_an_idle_server_that_is_killed_leaves_no_batch(serve):
    _, client = serve()
    source = [torch.ones(1 << 18)] * 8
    process = multiprocessing.get_context("fork").Process(
        target=lambda: serve_loader(source, "data", readers=1, client=client), daemon=True
    )
    process.start()
    with SharedLoader("data", client=client) as loader:
        assert len(list(loader)) == 8
        time.sleep(0.2)  # The server now waits for a slot, in the next epoch.
    time.sleep(0.5)
    process.kill()
    eventually(lambda: (client.list(), channels(client), client.stats().used_bytes) == ([], [], 0))


def test_a_forked_child_cannot_take_its_parents_epoch(client, run):
    run(serve_loader, Epochs(), "data", readers=1, epochs=2, client=client)
    loader = SharedLoader("data", client=client)

    def iterate():
        with pytest.raises(bufsrv.Unavailable, match="SharedLoader of 'data' was opened before"):
            iter(loader)

    child = multiprocessing.get_context("fork").Process(target=iterate)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert all_epochs(loader) == [whole(0), whole(1)]


def test_the_server_returns_when_every_training_has_left(client, run):
    server = run(serve_loader, Epochs(), "data", readers=1, epochs=10**6, client=client)
    with SharedLoader("data", client=client) as loader:
        assert values_of(loader) == whole(0)
    server.result(30)
    eventually(lambda: client.list() == channels(client) == [])


def test_without_epochs_it_serves_whoever_comes_next(client, run):
    run(serve_loader, Epochs(), "data", readers=1, client=client)
    for _ in range(3):
        with SharedLoader("data", client=client) as loader:
            values = values_of(loader)
        assert values == whole(values[0] // 100)


def test_a_generator_has_no_length_and_one_epoch(client, run):
    run(serve_loader, iter(Epochs()), "data", readers=1, epochs=1, client=client)
    loader = SharedLoader("data", client=client)
    with pytest.raises(TypeError, match="has no len"):
        len(loader)
    assert all_epochs(loader) == [whole(0)]


def test_a_groups_daemon_needs_trust(serve):
    _, client = serve(group=grp.getgrgid(os.getgid()).gr_name)
    options = {"readers": 2, "epochs": 1, "client": client}
    server = threading.Thread(target=serve_loader, args=([1, 2], "data"), kwargs=options)
    server.start()
    wary, trusting = (SharedLoader("data", client=client, trusted=t) for t in (False, True))
    batches = iter(trusting)
    with pytest.raises(bufsrv.PermissionDenied, match="trusted=True"):
        list(wary)
    assert list(batches) == [1, 2]
    server.join()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([], {"readers": 0}, "readers must be"),
        ([], {"epochs": -1}, "epochs must be"),
        ([], {"device": "tpu"}, "device"),
        (iter([]), {}, "for each epoch"),
    ],
)
def test_bad_arguments_are_named(client, source, options, message):
    with pytest.raises(bufsrv.InvalidArgument, match=message):
        serve_loader(source, "data", client=client, **{"readers": 1} | options)


@pytest.mark.parametrize("is_batch_sampler", [False, True])
def test_the_server_sets_each_epoch_from_the_samplers_own_on(client, run, is_batch_sampler):
    def make(epoch):
        sampler = torch.utils.data.DistributedSampler(range(16), num_replicas=1, rank=0)
        sampler.set_epoch(epoch)
        if not is_batch_sampler:
            return torch.utils.data.DataLoader(range(16), 16, sampler=sampler)
        batches = torch.utils.data.BatchSampler(sampler, 16, False)
        return torch.utils.data.DataLoader(range(16), batch_sampler=batches)

    run(serve_loader, make(5), "data", readers=1, epochs=3, client=client)
    with SharedLoader("data", client=client) as loader:
        for epoch in 5, 6, 7:
            assert [each.tolist() for each in loader] == [each.tolist() for each in make(epoch)]
