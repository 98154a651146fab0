"""Any input gives its values, or a clear refusal."""

import array
import copy
import ctypes
import hashlib
import mmap
import os
import random
import types

import numpy as np
import pytest
import torch
from helpers import NUMPY_DTYPES, assert_buffers_left, assert_same_bits, command, eventually, noise
from torch._subclasses.fake_tensor import FakeTensorMode

import bufsrv

TAKERS = {
    "put": lambda client, tensor: client.put(tensor),
    "put of a dict": lambda client, tensor: client.put({"fine": torch.ones(1), "k": tensor}),
    "put of a list": lambda client, tensor: client.put([tensor]),
    "send": lambda client, tensor: client.writer("c", 256).send(tensor),
    "view": lambda client, tensor: bufsrv.view(tensor),
    "copy from": lambda client, tensor: bufsrv.copy(tensor, np.empty(tuple(tensor.shape))),
    "copy to": lambda client, tensor: bufsrv.copy(np.zeros(()), tensor),
}


@pytest.mark.parametrize("taker", TAKERS)
@pytest.mark.parametrize("left", [0, 28])
def test_a_tensor_whose_storage_has_shrunk_is_refused(client, device, taker, left):
    whole = torch.ones(8, device=device)
    views = [whole, whole[4:], whole[1::2], torch.nn.Parameter(whole)]
    whole.untyped_storage().resize_(left)
    for view in views:
        with pytest.raises(bufsrv.InvalidArgument, match="no memory of its own"):
            TAKERS[taker](client, view)


def test_a_lazy_conjugate_is_checked_before_it_is_read(client):
    whole = torch.ones(8, dtype=torch.complex64)
    views = [whole[4:].conj(), whole[4:].conj().imag]
    whole.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises(bufsrv.InvalidArgument, match="no memory of its own"):
            client.put(view)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def fake():
    with FakeTensorMode():
        return torch.ones(8)[4:]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("taker", TAKERS)
def test_a_tensor_that_only_stands_for_values_is_refused(client, taker):
    for tensor in (
        torch.ones(8, device="meta")[4:],
        fake(),
        torch.Tensor._make_wrapper_subclass(Wrapper, (4,), strides=(1,), storage_offset=4),
        torch._efficientzerotensor(8)[4:],
        torch.ones(4).to_sparse(),
        torch.ones(4).to_mkldnn(),
    ):
        with pytest.raises(bufsrv.InvalidArgument, match=r"memory|plain strided") as raised:
            TAKERS[taker](client, tensor)
        assert len(str(raised.value)) < 300
    with pytest.raises(bufsrv.InvalidArgument, match=r"memory|plain strided"):
        torch.vmap(lambda row: TAKERS[taker](client, row))(torch.ones(2, 4))


def test_a_state_dict_of_dtensors_is_told_the_way_out(client, spawn):
    code = """
        import torch.distributed as dist, torch
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
        weight = DTensor.from_local(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
        try:
            client.put({"layer.weight": weight})
        except bufsrv.InvalidArgument as error:
            send((str(error), client.put(weight.to_local(), device="cpu").numpy().sum()))
    """
    message, total = spawn(client.address, code).result()
    assert message.startswith("'layer.weight': it is a DTensor")
    assert ("full_tensor()" in message, total) == (True, 4)


@pytest.mark.parametrize("seed", range(4))
def test_a_list_with_arrays_gives_what_numpy_does(client, device, seed):
    rng, bits = random.Random(seed), np.random.default_rng(seed)
    kinds = [
        lambda values: values,
        lambda values: torch.from_numpy(values).to(device),
        lambda values: client.put(values, device=device),
    ]
    for _ in range(40):
        shape, dtypes = rng.choice([(), (3,), (2, 0), (2, 3)]), rng.sample(NUMPY_DTYPES, 2)
        dtypes, used = dtypes[: rng.randint(1, 2)], rng.sample(kinds, rng.randint(1, 3))
        rows = [
            [bits.integers(0, 9, shape).astype(rng.choice(dtypes)) for _ in "ab"] for _ in "abc"
        ]
        given = [tuple(rng.choice(used)(np.asarray(each)) for each in row) for row in rows]
        assert_same_bits(client.put(given).numpy(), np.array(rows))


def test_lists_of_other_arrays_keep_their_dtype(client):
    for given, dtype in [
        ([torch.ones(2, dtype=torch.bfloat16, requires_grad=True)] * 2, "bfloat16"),
        ([np.ones(2, object), np.ones(2, ">i2")], "int64"),
        ([array.array("h", [1, 1])] * 2, "int16"),
        ([np.ones(2, "uint8"), [np.uint8(1)] * 2], "uint8"),
        ([torch.ones(2, dtype=torch.uint8), [1.0, 1.0]], "float64"),
    ]:
        buf = client.put(given)
        assert (buf.dtype, buf.numpy().tolist()) == (dtype, [[1, 1], [1, 1]])
    for ragged in ([np.ones(2), np.ones(3)], [torch.ones(2), 1], [np.ones(1), [1, 2]]):
        with pytest.raises(bufsrv.InvalidArgument, match="ragged"):
            client.put(ragged)
    with pytest.raises(bufsrv.InvalidArgument, match="mask"):
        client.put([np.ma.masked_array([1], [True])])


def test_a_deepcopy_is_a_copy(client, device):
    values = np.arange(6).reshape(2, 3)
    buf = client.put(values, "x", device=device, metadata={"k": "v"})
    bundle = client.put({"a": values, "tied": values}, device=device)
    with client.writer("c", 48, device=device) as writer:
        writer.send(values)
    originals = [buf, buf[:, ::-1], bundle, client.reader("c").recv(), bufsrv.view(buf.torch())]
    client.close()
    copies = copy.deepcopy([*originals, buf])
    assert copies[0] is copies[-1]
    assert (copies[0].name, copies[0].metadata) == (None, {"k": "v"})
    assert copies[2]["a"].ptr == copies[2]["tied"].ptr
    for original, copied in zip(originals, copies[:-1], strict=True):
        assert (type(copied), copied.device) == (type(original), device)
        if isinstance(original, bufsrv.Bundle):
            original, copied = original["a"], copied["a"]
        assert_same_bits(copied.numpy(), original.numpy())
        copied.torch().zero_()
        assert original.numpy().sum() == 15


def test_pandas_gives_its_values(client):
    pandas = pytest.importorskip("pandas")
    series = pandas.Series([3, 1, 2], index=[9, 8, 7], dtype="int16")
    assert_same_bits(client.put(series).numpy(), series.to_numpy())
    assert client.put({"s": series, "l": [series] * 2})["l"].shape == (2, 3)
    assert client.put(pandas.DataFrame({"a": [1], "b": [0.5]})).numpy().tolist() == [[1, 0.5]]
    with pytest.raises(bufsrv.InvalidArgument, match="read-only"):
        bufsrv.copy(np.zeros(3), series)
    with pytest.raises(bufsrv.InvalidArgument, match="object"):
        client.put(pandas.Series(["a", 1]))


def test_closed_memory_is_refused(client):
    mapping, released = mmap.mmap(-1, 8), memoryview(b"abc")
    mapping.close(), released.release()
    for closed in (mapping, released):
        with pytest.raises(bufsrv.InvalidArgument, match="it refused"):
            client.put(closed)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_the_array_interface_names_each_dtype_as_numpy_does(dtype):
    values = np.zeros(3, dtype)
    array = bufsrv.view(types.SimpleNamespace(__array_interface__=values.__array_interface__))
    assert (array.dtype, array.__array_interface__["typestr"]) == (dtype, values.dtype.str)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_a_host_buffer_has_the_buffer_protocol(client, dtype):
    for shape in [(), (0, 2), (3, 4)]:
        values = noise(np.random.default_rng(0), shape, dtype)
        buf = client.put(values, device="cpu")
        assert_same_bits(np.asarray(memoryview(buf)), values)
        assert hashlib.sha256(buf).digest() == hashlib.sha256(values.tobytes()).digest()
    assert_same_bits(np.asarray(memoryview(buf[::-1, 1::2])), values[::-1, 1::2])
    with pytest.raises(BufferError, match="not contiguous"):
        hashlib.sha256(buf[::-1])


def test_a_memoryview_writes_through_and_keeps_the_memory(serve):
    _, client = serve()
    buf = client.put([1, 2], "x", device="cpu")
    memory = memoryview(buf)
    buf.close()
    memory[0] = 9
    assert client.get("x").numpy().tolist() == [9, 2]
    client.delete("x")
    assert client.stats().buffers == 1
    memory.release()
    assert_buffers_left(client, 0)
    assert memoryview(bufsrv.view(b"ab")).readonly
    with pytest.raises(BufferError, match="bfloat16"):
        memoryview(client.zeros(1, "bfloat16", "cpu"))


def test_frameworks_do_not_take_a_host_buffer_for_raw_bytes(client):
    buf = client.put([[1, 2], [3, 4]], dtype="int16", device="cpu")
    for convert in (np.asarray, torch.from_dlpack, torch.as_tensor, torch.tensor):
        assert convert(buf).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(RuntimeError, match="buffer"):
        torch.asarray(buf)
    for convert in (int, float):
        with pytest.raises(TypeError, match="not a number"):
            convert(client.put(np.uint8(ord("7")), device="cpu"))


def test_a_dlpack_copy_says_so_and_is_private(client, device):
    def flags(capsule):
        get = ctypes.pythonapi.PyCapsule_GetPointer
        get.restype, get.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        return ctypes.c_uint64.from_address(get(capsule, b"dltensor_versioned") + 24).value

    buf = client.put([1, 2], device=device)
    assert flags(buf.__dlpack__(max_version=(1, 1))) == 0
    assert flags(buf.__dlpack__(max_version=(1, 1), copy=True)) == 2
    moved = buf.__dlpack__(max_version=(1, 1), dl_device=(1, 0))
    assert flags(moved) == 2 * (device != "cpu")
    descriptors = len(os.listdir("/proc/self/fd"))
    copies = [torch.from_dlpack(buf.__dlpack__(copy=True)) for _ in range(100)]
    eventually(lambda: len(os.listdir("/proc/self/fd")) < descriptors + 20)
    copies[0] += 1
    assert [each.tolist() for each in (*copies[:2], buf.torch())] == [[2, 3], [1, 2], [1, 2]]


MESSAGES = {
    "a metadata value must be a str, but that of 'step' is the int 1": (
        lambda client: client.put([1], metadata={"step": 1})
    ),
    "slot_bytes must be an integer, not the str '1MiB'": lambda client: client.writer("c", "1MiB"),
    "a name must be a str, not None": lambda client: client.get(None),
    "timeout must be a number, not the str '1s'": lambda client: client.get("x", timeout="1s"),
    "or '...', not the str 'a'": lambda client: client.put([1])["a"],
    "no channel named 'c' came so far": lambda client: client.reader("c", timeout=0),
    "no channel named 'c' came within 33ms": lambda client: client.reader("c", timeout=0.1 / 3),
    "0 of 1 readers came so far": lambda client: client.writer("c", 8).wait_readers(1, timeout=0),
}


@pytest.mark.parametrize("message", MESSAGES)
def test_a_message_reads_right(client, message):
    with pytest.raises(bufsrv.Error) as raised:
        MESSAGES[message](client)
    assert message in str(raised.value)


@pytest.mark.parametrize("target_exists", [False, True])
def test_get_writes_through_a_symbolic_link(client, tmp_path, target_exists):
    client.put([1, 2], "x")
    (tmp_path / "data").mkdir()
    if target_exists:
        (tmp_path / "data/target").touch()
    (tmp_path / "data/hop").symlink_to("target")
    (tmp_path / "link.npy").symlink_to("data/hop")
    (tmp_path / "loop.npy").symlink_to("loop.npy")
    assert command("get", "x", tmp_path / "link.npy", "--address", client.address).returncode == 0
    assert (tmp_path / "link.npy").is_symlink()
    assert np.load(tmp_path / "data/target").tolist() == [1, 2]
    assert (
        "circle" in command("get", "x", tmp_path / "loop.npy", "--address", client.address).stderr
    )
