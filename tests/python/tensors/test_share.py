"""Client.share() and Client.dumps(): what a twin is like, and what is copied."""

import copy
import functools
import io
import pickle
import random
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from helpers import EFFORT, MIB, assert_buffers_left, eventually, need, write_slowly
from random_objects import Comparison, Maker, saved_and_loaded
from torch.nn.utils import rnn

import bufsrv

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(beta|prototype|experimental|deprecated|invariant)"
)

ROUTES = {
    "share": lambda client, obj, **how: client.share(obj, **how),
    "dumps": lambda client, obj, **how: pickle.loads(client.dumps(obj, **how)),
}


@pytest.fixture(params=ROUTES)
def twin_of(request, client):
    return lambda obj, **how: ROUTES[request.param](client, obj, **how)


def test_random_objects_are_as_after_torch_save(twin_of, device):
    for seed in range(int(200 * EFFORT)):
        print("seed", seed)
        source, how = (device, {}) if seed % 2 else ("cpu", {"device": device})
        original = Maker(random.Random(seed), source).object()
        expected = saved_and_loaded(original)
        twin = twin_of(original, **how)
        if seed % 3 == 0:  # Now its arrays are the daemon's already.
            twin, expected = twin_of(twin), saved_and_loaded(expected)
        Comparison(twin, expected, device).assert_writes_show_alike()


def test_batches_of_built_in_containers_are_as_after_torch_save(client, device):
    """Most of these take the short cut that pickles nothing."""

    def make(maker, depth):
        rng = maker.rng
        children = (make(maker, depth + 1) for _ in range(rng.randrange(4)))
        kinds = [maker.base] * 8 + [lambda: rng.choice([None, True, 2, 0.5, "a", b"b"])] * 4
        kinds += [lambda: rng.choice([(), *maker.made]), maker.special_tensor]
        containers = [list, tuple, lambda each: dict(enumerate(each))] * (3 - depth) * 3
        choice = rng.choice(kinds + containers)
        maker.made.append(choice(children) if choice in containers else choice())
        return maker.made[-1]

    for seed in range(int(500 * EFFORT)):
        print("seed", seed)
        batch = make(Maker(random.Random(seed), device), 0)
        Comparison(client.share(batch), saved_and_loaded(batch), device).assert_writes_show_alike()
    circle, deep = [torch.ones(1)], torch.ones(1)
    circle.append(circle)
    for _ in range(100):
        deep = [deep]
    circle, deep = client.share(circle), client.share(deep)
    assert circle[1] is circle
    assert repr(deep) == "[" * 100 + "tensor([1.])" + "]" * 100


def test_many_tensors_of_mixed_sizes(twin_of, device):
    """On the host, threads share the small ones out."""
    rng = random.Random(0)
    sizes = [*rng.choices([1, 1000, 100_000, 700_000], k=60), 5_000_000]
    batch = [torch.rand(size, device=device) for size in rng.sample(sizes, len(sizes))]
    assert all(map(torch.equal, twin_of(batch), batch))


def test_the_original_is_left_alone(twin_of, device):
    original = {"a": torch.zeros(3, device=device), "b": np.zeros(3)}
    address = original["a"].data_ptr()
    twin = twin_of(original)
    twin["a"] += 1
    twin["b"] += 1
    assert original["a"].data_ptr() == address
    assert original["a"].sum() == original["b"].sum() == 0


@pytest.mark.gpu
def test_each_array_stays_on_its_device_unless_one_is_named(twin_of):
    cupy = need("cupy")
    mixed = torch.ones(2), torch.ones(2, device="cuda"), np.ones(2), cupy.ones(2)
    for device, on_gpu in (None, [False, True]), ("cuda", [True, True]), ("cpu", [False, False]):
        twin = twin_of(mixed, device=device)
        assert [each.is_cuda for each in twin[:2]] == on_gpu
        assert list(map(type, twin)) == list(map(type, mixed))
        assert [float(each.sum()) for each in twin] == [2] * 4
        again = twin_of(twin)
        for each in again:
            each += 1
        assert [float(each.sum()) for each in twin] == [4] * 4


def test_jax_arrays(twin_of):
    jax = need("jax")
    arrays = [jax.device_put(np.arange(size, dtype="i1"), jax.devices("cpu")[0]) for size in (3, 5)]
    assert [each.tolist() for each in twin_of(arrays)] == [[0, 1, 2], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize("route", ROUTES)
def test_the_daemons_memory_is_not_copied(serve, route, device):
    client = serve()[1]  # A shared daemon's count falls as earlier tests' buffers are released.
    twin_of = functools.partial(ROUTES[route], client)
    buffer = client.put(np.arange(1024 * 512, dtype="f4").reshape(1024, 512), device=device)
    matrix = buffer.torch()
    parts = {"column": matrix[:, 3], "block": matrix[100:900:4, 8:16].T, "buffer": buffer[::-1, 2]}
    if device == "cpu":
        parts["numpy"] = buffer.numpy()[::-2, 5]
    buffers = client.stats().buffers
    for key, part in parts.items():
        twin = twin_of(part)
        ours, theirs = bufsrv.view(twin), bufsrv.view(part)
        assert (ours.ptr, ours.shape, ours.strides) == (theirs.ptr, theirs.shape, theirs.strides), (
            key
        )
        assert client.stats().buffers == buffers
    mixed = twin_of([matrix, torch.ones(3, device=device)])
    assert mixed[0].data_ptr() == matrix.data_ptr()
    assert client.stats().buffers == buffers + 1


def test_other_memory_is_copied(client, serve, twin_of):
    with client.writer("c", 64, device="cpu") as writer:
        writer.send(np.arange(3))
    frame = client.reader("c").recv().torch()
    elsewhere = serve()[1].share(torch.arange(3))
    for source in frame, elsewhere, torch.arange(3).share_memory_():
        twin = twin_of(source)
        assert twin.data_ptr() != source.data_ptr()
        assert twin.tolist() == [0, 1, 2]


def test_a_readonly_twin_is_a_copy_unless_its_source_is_readonly(client, device):
    writable = client.share(torch.arange(3, device=device))
    fixed = client.share(writable, readonly=True)
    writable += 1
    assert fixed.tolist() == [0, 1, 2]
    assert client.share(fixed, readonly=True).data_ptr() == fixed.data_ptr()
    assert not client.share(np.arange(3), readonly=True).flags.writeable


@pytest.mark.parametrize("route", ROUTES)
def test_a_followers_twin_keeps_its_version(serve, route, device):
    client = serve()[1]
    twin_of = functools.partial(ROUTES[route], client)
    client.put(torch.zeros(4), "w", device=device, readonly=True)
    live = client.follow("w")
    buffers = client.stats().buffers
    twin = twin_of(live.torch()[1:])
    assert client.stats().buffers == buffers
    client.put(torch.ones(4), "w", device=device, readonly=True)
    assert live.refresh()
    assert twin.tolist() == [0, 0, 0]
    tensor = live.torch()
    live.sleep()
    with pytest.raises(bufsrv.InvalidArgument):
        twin_of(tensor)


def test_saving_a_twin_saves_its_own_data(serve, device):
    client = serve()[1]
    twin = client.share([torch.ones(MIB, device=device), torch.arange(3, device=device)])
    torch.save(twin[1], file := io.BytesIO())
    pickled, copied = pickle.dumps(twin[1]), copy.deepcopy(twin[1])
    twin[1] += 1
    del twin
    assert_buffers_left(client, 0)
    assert max(len(file.getvalue()), len(pickled)) < 5000
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.tolist() == pickle.loads(pickled).tolist() == copied.tolist() == [0, 1, 2]


def test_a_twin_counts_as_shared_and_share_memory_leaves_it(client, device):
    model = client.share(torch.nn.Linear(2, 2, device=device))
    received = pickle.loads(ForkingPickler.dumps(model))
    for each in model, received:
        assert each.weight.is_shared()
        assert each.weight[1].is_shared()
        each.share_memory()
    received.weight.data.fill_(5)
    assert model.weight.sum() == 20
    assert model.weight.clone().is_shared() == (device != "cpu")


@pytest.mark.parametrize("together", [False, True])
def test_an_optimizers_twin_trains_its_models_twin(client, device, together):
    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2, device=device)).sum().backward()
        optimizer.step()

    models = [torch.nn.Linear(2, 2, device=device)]
    models.append(copy.deepcopy(models[0]) if together else client.share(models[0]))
    pairs = [(model, torch.optim.Adam(model.parameters())) for model in models]
    for pair in pairs:
        train(*pair)
    model, optimizer = pairs[1]
    with torch.inference_mode():
        twins = client.share(pairs[1]) if together else (model, client.share(optimizer))
    train(*pickle.loads(ForkingPickler.dumps(twins)))
    train(*twins)
    for _ in range(2):
        train(*pairs[0])
    assert torch.equal(twins[0].weight, models[0].weight)


def test_small_arrays_take_little_more_than_their_size(serve, device):
    client = serve()[1]
    twin = client.share([torch.ones(12, device=device) for _ in range(100)])
    assert client.stats().used_bytes <= 4800 + 256
    assert all(each.data_ptr() % 16 == 0 and each.sum() == 12 for each in twin)


@pytest.mark.gpu
def test_share_waits_for_queued_writes(twin_of, side):
    tensor = torch.zeros(1024, dtype=torch.int32, device="cuda")
    write_slowly(tensor, side)
    assert (twin_of(tensor) == 7).all()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:RNN module weights")
def test_an_lstms_weights_stay_in_one_piece(twin_of):
    model = torch.nn.LSTM(8, 8, 2).cuda()
    data = torch.randn(3, 2, 8, device="cuda")
    twin = twin_of(model)
    received = pickle.loads(ForkingPickler.dumps(twin))
    assert torch.equal(received(data)[0], model(data)[0])
    assert received.weight_hh_l1.data_ptr() == twin.weight_hh_l1.data_ptr()


def test_share_waits_for_memory_or_says_that_there_is_none(serve):
    client = serve(memory_limit="4MiB")[1]
    large = torch.ones(3 * MIB, dtype=torch.uint8)
    kept = [client.share(large)]
    with pytest.raises(bufsrv.OutOfMemory, match=r"share: .*no room"):
        client.share(large)
    with pytest.raises(bufsrv.OutOfMemory, match=r"^dumps: .*no room"):
        client.dumps(large)
    with pytest.raises(bufsrv.Timeout):
        client.share(large, timeout=0.05)
    threading.Timer(0.1, kept.clear).start()
    assert client.share(large, timeout=30).all()


def test_bad_input_is_refused_and_keeps_nothing(serve):
    client = serve()[1]
    tensor = torch.ones(3)
    for call, why in [
        (lambda: client.share([tensor, lambda: 0]), "share: the object does not pickle"),
        (lambda: client.dumps([tensor, threading.Lock()]), "dumps: the object does not pickle"),
        (lambda: client.share(tensor, device="disk"), "disk"),
        (lambda: client.share(tensor, timeout=-1), "timeout"),
        (lambda: client.share(tensor, evictable=True), "needs readonly"),
        *(
            (lambda n=n: client.dumps(tensor, opens=n), "opens")
            for n in (0, -1, 1.5, None, 1 << 70)
        ),
    ]:
        with pytest.raises(bufsrv.InvalidArgument, match=why):
            call()
    assert client.stats().buffers == 0
    client.close()
    with pytest.raises(bufsrv.InvalidArgument, match="closed"):
        client.share(tensor)


def test_dumps_keeps_the_memory_for_that_many_loads(serve, spawn, device):
    server, client = serve()
    batch = {
        "tensor": torch.arange(3, device=device),
        "array": np.arange(MIB),
        "words": rnn.pack_sequence([torch.ones(2, device=device)]),
        "bundle": client.put({"a": [1]}, device=device),
    }
    data = client.dumps(batch, opens=3)
    del batch
    assert type(data) is bytes
    assert len(data) < 3000
    code = """
        batch = pickle.loads(receive())
        batch["tensor"] += 1
        batch["array"][-1] += 1
        send((batch["tensor"].tolist(), batch["array"][-1].item(), batch["bundle"]["a"].shape))
    """
    for turn in 1, 2, 3:
        child = spawn("", code)
        child.send(data)
        assert child.result() == ([turn, turn + 1, turn + 2], MIB - 1 + turn, (1,))
    eventually(lambda: client.stats().buffers == 0)
    with pytest.raises(bufsrv.NotFound, match="has been opened before"):
        pickle.loads(data)
    server.close()
    with pytest.raises(bufsrv.Unavailable):
        pickle.loads(data)


def test_numpy_twins_need_no_pytorch(client, spawn):
    code = """
        import numpy
        twin = client.share({"a": numpy.arange(3), "none": numpy.ones(0)})
        twin = pickle.loads(client.dumps(twin))
        send((twin["a"].tolist(), twin["none"].shape, "torch" in sys.modules))
    """
    assert spawn(client.address, code).result() == ([0, 1, 2], (0,), False)
