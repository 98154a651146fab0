"""What comes out of every route is what torch.save, pickle or PyTorch's loader would give."""

import gc
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from helpers import EFFORT, MIB, eventually, need
from random_objects import Comparison, Maker, Tagged, saved_and_loaded
from torch.utils import data

import bufsrv
from bufsrv.torch import DataLoader, SharedLoader, serve_loader

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|beta|prototype|experimental|deprecated)")

SEEDS = range(int(200 * EFFORT))


def as_is(batch):
    return batch


def through_channel(client, obj, device):
    packed = bufsrv.pack(obj)
    with client.writer("c", packed.nbytes, slots=1, device=device, reset=True) as writer:
        writer.send(packed)
    (frame,) = client.reader("c")
    return frame.unpack()


ROUTES = {
    "put": lambda client, obj, device: client.put(bufsrv.pack(obj), device=device).unpack(),
    "channel": through_channel,
    "readonly": lambda client, obj, device: client.put(
        bufsrv.pack(obj), device=device, readonly=True
    ).unpack(),
}


@pytest.fixture(params=ROUTES)
def carry(request, client, device):
    return lambda obj: ROUTES[request.param](client, obj, device)


@pytest.mark.parametrize("route", ROUTES)
def test_random_objects_are_as_after_torch_save(client, device, route):
    for seed in SEEDS:
        print("seed", seed)
        original = Maker(random.Random(seed), device if seed % 2 else "cpu").object()
        ours = ROUTES[route](client, original, device)
        comparison = Comparison(ours, saved_and_loaded(original), device)
        if route != "readonly":
            comparison.assert_writes_show_alike()


class Objects(data.Dataset):
    def __len__(self):
        return len(SEEDS)

    def __getitem__(self, seed):
        return Maker(random.Random(seed)).object()


def assert_batches_are_as_saved(batches, device, protocol=4):
    count = 0
    for seed, batch in enumerate(batches):
        print("seed", seed)
        theirs = saved_and_loaded(Objects()[seed], protocol)
        Comparison(batch, theirs, device).assert_writes_show_alike()
        count += 1
    assert count == len(SEEDS)


@pytest.mark.filterwarnings("ignore:.*no memory from the daemon")
@pytest.mark.parametrize("is_full", [False, True])
def test_random_batches_are_as_after_torch_save(serve, device, is_full):
    """PyTorch's loader hangs on several of these, which multiprocessing cannot pickle."""
    _, client = serve(memory_limit="cpu=64MiB")
    client.empty(64 * MIB * is_full, "uint8", "cpu").publish("ballast")
    options = {"client": client, "device": device, "timeout": 60}
    loader = DataLoader(Objects(), None, num_workers=2, collate_fn=as_is, **options)
    assert_batches_are_as_saved(loader, device)


def test_random_batches_of_a_shared_loader(client, device):
    options = {"readers": 1, "epochs": 1, "device": device, "client": client}
    source = (Objects()[seed] for seed in SEEDS)
    server = threading.Thread(target=serve_loader, args=(source, "data"), kwargs=options)
    server.start()
    assert_batches_are_as_saved(SharedLoader("data", client=client), device, protocol=5)
    server.join()


class PlainObjects(Objects):
    """What PyTorch's loader can carry."""

    def __getitem__(self, seed):
        maker = Maker(random.Random(seed))
        tensors = [maker.tensor() for _ in range(4)]
        return [each for each in tensors if not each.is_conj()], [maker.array(), maker.array()]


def test_random_batches_are_as_from_pytorchs_loader(client, device):
    options = {"batch_size": None, "num_workers": 1, "collate_fn": as_is, "timeout": 60}
    ours = DataLoader(PlainObjects(), client=client, device=device, **options)
    for pair in zip(ours, data.DataLoader(PlainObjects(), **options), strict=True):
        Comparison(*pair, device).assert_writes_show_alike()
        assert all(array.flags.writeable for array in pair[0][1])


class TensorComparison(Comparison):
    def compare_arrays(self, ours, theirs):
        """Without workers they are not pickled, and so keep even what pickle would change."""
        assert repr(ours.tolist()) == repr(theirs.tolist())


@pytest.mark.gpu
def test_a_loader_without_workers_moves_the_tensors_and_keeps_their_views():
    loader = DataLoader(Objects(), None, collate_fn=as_is, device="cuda:0")
    for seed, batch in enumerate(loader):
        print("seed", seed)
        TensorComparison(
            batch, saved_and_loaded(Objects()[seed]), "cuda:0"
        ).assert_writes_show_alike()


def test_only_the_part_of_a_storage_that_is_used_travels(carry):
    table = torch.arange(16.0 * MIB).view(4096, -1)
    objects = [
        table[7, :1024].expand(65_536, 1024),
        (table[0], table[-1]),
        table[:, 5],
        (table[:, :2], table[:, -1], table[:, -1]),
        table[9].as_subclass(Tagged),
        torch.nn.Parameter(table[9]),
        table[:, :1].expand(-1, 9),
    ]
    for obj in objects:
        assert bufsrv.pack(obj).nbytes < 64 << 10
        pairs = zip(carry(obj), obj, strict=True) if type(obj) is tuple else [(carry(obj), obj)]
        assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in pairs)
    assert carry(objects[0]).stride() == (0, 1)


def test_columns_that_overlap_still_do(client, device):
    table = torch.zeros(1024, 1024)
    both, second = ROUTES["put"](client, (table[:, :2], table[:, 1]), device)
    both += 1
    assert second.sum() == 1024


def test_views_of_two_dtypes(client, device):
    numbers = torch.arange(8.0).to(torch.complex64)
    packed = bufsrv.pack({"complex": numbers[1:], "parts": torch.view_as_real(numbers)[2:]})
    unpacked = client.put(packed, device=device).unpack()
    unpacked["parts"][0, 1] = 5
    assert unpacked["complex"][:2].tolist() == [1, 2 + 5j]
    with pytest.raises(bufsrv.InvalidArgument, match="'parts' cannot be cast"):
        client.put(packed, dtype="float16")


def test_a_cast_keeps_views_and_subclasses(client, device):
    flat = torch.arange(6.0)
    packed = bufsrv.pack([flat, flat[2:].view(2, 2).T, flat[1:].as_subclass(Tagged), np.ones(2)])
    flat, view, tagged, array = client.put(packed, dtype="float16", device=device).unpack()
    flat += 1
    assert (view.tolist(), tagged.tolist()) == ([[3, 5], [4, 6]], [2, 3, 4, 5, 6])
    assert (view.dtype, tagged.dtype, array.dtype) == (torch.float16, torch.float16, np.float16)


def test_neighbours_stay_in_one_storage(client, device):
    """As cuDNN wants an RNN's weights."""
    left, right = ROUTES["put"](client, torch.arange(6).chunk(2), device)
    assert (right.storage_offset(), right.data_ptr() - left.data_ptr()) == (3, 24)


def test_numpy_views_are_separate_arrays_as_after_pickle(carry):
    array = np.zeros(4)
    assert not np.shares_memory(*carry((array, array[:])))


def test_a_storage_and_its_tensor(client, device):
    tensor = torch.arange(4, dtype=torch.uint8)
    storage, tail = ROUTES["put"](client, (tensor.untyped_storage(), tensor[2:]), device)
    storage.fill_(7)
    assert (storage.untyped().nbytes(), tail.tolist()) == (4, [7, 7])


def test_a_tensor_whose_storage_was_freed_is_refused(client):
    for kind in torch.Tensor, Tagged:
        for cut in slice(None), slice(None, None, 2):
            tensor = torch.ones(8)[cut].as_subclass(kind)
            tensor.untyped_storage().resize_(0)
            with pytest.raises(bufsrv.InvalidArgument, match="storage"):
                client.put(bufsrv.pack(tensor))
            assert tensor.untyped_storage().nbytes() == 0


def test_a_dropped_sparse_tensor_keeps_no_memory(serve, device):
    _, client = serve()
    assert ROUTES["put"](client, torch.eye(9).to_sparse(), device).sum() == 9
    eventually(lambda: gc.collect() is None or client.stats().buffers == 0)


def test_jax_keeps_weak_types_and_random_keys(carry):
    jax = need("jax")
    original = [jax.numpy.asarray(2.0), jax.numpy.ones(2), jax.random.key(3)]
    ours, theirs = carry(original), pickle.loads(pickle.dumps(original))
    assert [each.aval.weak_type for each in ours] == [each.aval.weak_type for each in theirs]
    assert (ours[0] * ours[1].astype("bfloat16")).dtype == "bfloat16"
    assert jax.random.key_data(ours[2]).tolist() == jax.random.key_data(theirs[2]).tolist()


@pytest.mark.gpu
def test_cupy_arrays_keep_their_order_on_either_device(carry):
    cupy = need("cupy")
    array = cupy.arange(24).reshape(2, 3, 4)
    for ours, theirs in zip(carry([array.T, array[:, ::2]]), [array.T, array[:, ::2]], strict=True):
        assert (type(ours), ours.tolist()) == (cupy.ndarray, theirs.tolist())
        assert ours.flags.f_contiguous == theirs.flags.f_contiguous


@pytest.mark.gpu
def test_a_packed_sequence_and_a_generator_work_on_a_gpu(client):
    lstm, generator = torch.nn.LSTM(2, 3).cuda(), torch.Generator("cuda").manual_seed(4)
    sequence = torch.nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(1, 2)]).cuda()
    ours = client.put(bufsrv.pack((lstm, sequence, generator)), device="cuda").unpack()
    assert torch.equal(ours[0](ours[1])[0].data, lstm(sequence)[0].data)
    draws = [torch.rand(3, generator=each, device="cuda") for each in (ours[2], generator)]
    assert torch.equal(*draws)


@pytest.mark.parametrize("count", [2, 700, 6000])
def test_many_small_arrays_beside_large_ones(carry, count):
    rng = np.random.default_rng(count)
    sizes = rng.choice([0, 1, 5, 300, 5000, 40_000], count, p=[0.1, 0.4, 0.3, 0.18, 0.01, 0.01])
    arrays = [rng.random(size) for size in sizes]
    assert all(np.array_equal(*pair) for pair in zip(carry(arrays), arrays, strict=True))
