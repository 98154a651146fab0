"""The array protocols, with the frameworks that also run on the host."""

import array
import copy
import ctypes

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import DTYPES, assert_same_bits, noise

import bufsrv


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_shares_every_dtype_both_ways(client, device, dtype):
    values = noise(np.random.default_rng(0), (4, 6), dtype)
    buf = client.put(values, device=device)[1:, ::2]
    for tensor in (buf.torch(), torch.from_dlpack(buf)):
        assert (tensor.data_ptr(), tensor.dtype) == (buf.ptr, getattr(torch, dtype))
        assert (tensor.stride(), tensor.device) == ((6, 2), torch.device(device))
    back = bufsrv.view(tensor)
    assert (back.ptr, back.dtype, back.strides, back.device) == (
        buf.ptr,
        dtype,
        buf.strides,
        device,
    )
    assert_same_bits(back.numpy(), values[1:, ::2])


def test_bfloat16_is_never_read_as_float16(client, device):
    buf = client.put(np.uint16([0x3F80]), device=device).view("bfloat16")
    assert buf.torch().item() == 1.0
    assert torch.as_tensor(buf, device=device).item() == 1.0
    assert buf.numpy().dtype == ml_dtypes.bfloat16
    assert client.put(buf.torch(), dtype="float32").numpy().item() == 1.0
    assert not hasattr(buf, "__cuda_array_interface__")
    assert not hasattr(buf, "__array_interface__")


def test_as_tensor_shares_and_tensor_copies(client, device):
    buf = client.put(np.float32([1, 2]), device=device)
    assert torch.as_tensor(buf, device=device).data_ptr() == buf.ptr
    copies = [torch.tensor(buf)] + [torch.as_tensor(buf, device="cpu")] * (device != "cpu")
    for tensor in copies:
        assert tensor.data_ptr() != buf.ptr
        assert tensor.tolist() == [1, 2]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_unsigned_maxima_survive_and_the_input_is_untouched(client, device, dtype):
    values = np.full(3, np.iinfo(dtype).max, dtype)
    values.flags.writeable = False
    interface = copy.deepcopy(values.__array_interface__)
    assert_same_bits(client.put(values, device=device).numpy(), values)
    assert values.__array_interface__ == interface
    assert (values == np.iinfo(dtype).max).all()


def test_a_tensor_that_requires_grad_is_detached(client, device):
    tensor = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    assert bufsrv.view(tensor).ptr == tensor.data_ptr()
    assert client.put(torch.nn.Parameter(tensor) * 2).numpy().tolist() == [2, 4]
    assert tensor.requires_grad


def test_lazy_conjugates_and_negations_store_what_they_print(client, device):
    tensor = torch.tensor([1 + 2j, 3 - 4j], device=device)
    for lazy in (tensor.conj(), tensor.conj().imag):
        assert client.put(lazy).numpy().tolist() == lazy.tolist()
        out = torch.empty(2, dtype=lazy.dtype, device=device)
        bufsrv.copy(lazy, out, stream=0)
        assert out.tolist() == lazy.tolist()
        with pytest.raises(bufsrv.InvalidArgument, match="resolve_conj"):
            bufsrv.view(lazy)
        with pytest.raises(bufsrv.InvalidArgument, match="resolve_conj"):
            bufsrv.copy(out, lazy)


def test_negative_strides_never_reach_torch(client, device):
    flipped = client.put(np.arange(4), device=device)[::-1]
    for export in (flipped.torch, flipped.jax, flipped.__dlpack__):
        with pytest.raises(BufferError, match="convert"):
            export()
    with pytest.raises((BufferError, TypeError, ValueError, RuntimeError)):
        torch.as_tensor(flipped, device=device)
    assert flipped.numpy().tolist() == [3, 2, 1, 0]
    assert flipped[:1].torch().tolist() == [3]


def test_unaligned_views_are_not_exported(client, device):
    with pytest.raises(BufferError, match="not aligned"):
        client.zeros(9, "uint8", device)[1:].view("float32").torch()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32", "bfloat16", "float8_e4m3fn"])
def test_jax_shares_both_ways(client, device, dtype):
    values = noise(np.random.default_rng(0), (4, 8), dtype)
    buf = client.put(values, device=device)
    shared = buf.jax()
    assert shared.unsafe_buffer_pointer() == buf.ptr
    assert_same_bits(np.asarray(shared), values)
    back = bufsrv.view(shared)
    assert (back.ptr, back.readonly) == (buf.ptr, True)
    assert back.jax().unsafe_buffer_pointer() == back.torch().data_ptr() == buf.ptr
    assert_same_bits(np.asarray(buf.permute(1, 0).jax()), values.T)


def test_jax_refuses_what_it_would_get_wrong(client, device):
    buf = client.zeros((8, 64), "float32", device)
    for view, message in (
        (buf.view("int64"), "x64"),
        (buf[0, 1:], "16 bytes"),
        (buf[:, :8], "convert"),
    ):
        with pytest.raises(bufsrv.InvalidArgument, match=message):
            view.jax()
    with jax.enable_x64():
        assert buf.view("int64").jax().dtype == np.int64


def test_a_jax_result_is_waited_for(client):
    matrix = jax.numpy.ones((512, 512))
    assert (client.put(matrix @ matrix @ matrix).numpy() == 512**2).all()


def test_numpy_views_host_buffers(client):
    buf = client.put(np.arange(6).reshape(2, 3), device="cpu")
    for view in (buf.numpy(), np.asarray(buf), np.from_dlpack(buf)):
        assert (view.ctypes.data, view.flags.writeable) == (buf.ptr, True)
    assert np.asarray(buf[::-1, 1]).tolist() == [4, 1]
    assert np.asarray(buf.view("bfloat16")).ctypes.data == buf.ptr
    assert not hasattr(buf, "__cuda_array_interface__")
    for export in (buf.cupy, buf.numba, buf.pycuda):
        with pytest.raises(bufsrv.InvalidArgument, match="needs GPU memory"):
            export()


def test_dlpack_copies_only_when_asked(client, device):
    buf = client.put(np.arange(4), device=device)
    copied = np.from_dlpack(buf[::-1], device="cpu", copy=True)
    assert copied.tolist() == [3, 2, 1, 0]
    assert torch.from_dlpack(buf.__dlpack__(copy=True)).data_ptr() != buf.ptr
    assert torch.from_dlpack(buf.__dlpack__(copy=False)).data_ptr() == buf.ptr
    for options in ({"dl_device": (10, 0)}, {"dl_device": (2, 5), "copy": False}, {"stream": -2}):
        with pytest.raises(BufferError):
            buf.__dlpack__(**options)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@pytest.mark.parametrize(
    ("max_version", "name", "header"), [(None, b"dltensor", 0), ((1, 0), b"dltensor_versioned", 32)]
)
def test_a_capsule_has_the_offset_in_its_pointer(client, device, max_version, name, header):
    view = client.zeros((4, 6), "int32", device)[1:]
    capsule = view.__dlpack__(max_version=max_version, stream=-1)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    tensor = DLTensor.from_address(pointer_of(capsule, name) + header)
    assert (tensor.data, tensor.byte_offset, tensor.strides[:2]) == (view.ptr, 0, [6, 1])
    assert tuple(tensor.device) == view.__dlpack_device__() == (1 if device == "cpu" else 2, 0)
    assert bufsrv.view(capsule).ptr == view.ptr
    with pytest.raises(bufsrv.InvalidArgument, match="consumed"):
        bufsrv.view(capsule)


def test_read_only_memory_stays_read_only():
    view = bufsrv.view(b"abc")[1:]
    assert view.readonly
    assert not view.numpy().flags.writeable
    assert not np.from_dlpack(view).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        view.__dlpack__()


class OldProducer:
    """DLPack from before version 1.0."""

    def __dlpack__(self, stream=None):
        return torch.to_dlpack(torch.tensor([1, 2], dtype=torch.int8))

    def __dlpack_device__(self):
        return (1, 0)


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        (b"\1\2", "uint8"),
        (array.array("d", [1, 2]), "float64"),
        (array.array("l", [1, 2]), "int64"),
        ((ctypes.c_int16 * 2)(1, 2), "int16"),
        (memoryview(b"\2\0\1")[::-2], "uint8"),
        (memoryview(np.complex64([1, 2])), "complex64"),
        (OldProducer(), "int8"),
    ],
)
def test_view_takes_other_producers(source, dtype):
    view = bufsrv.view(source)
    assert (view.dtype, view.numpy().tolist()) == (dtype, [1, 2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.ma.array([1], mask=[True]), "mask"),
        (lambda: np.ones(1, ">i4"), "big-endian"),
        (lambda: memoryview(np.ones(1, ">i4")), "big-endian"),
        (lambda: np.zeros(1, "i4,f4"), "structured"),
        (lambda: memoryview(np.zeros(1, "i4,f4")), "structured"),
        (lambda: np.zeros(1, "datetime64[s]"), "not supported"),
        (lambda: np.zeros(1, ml_dtypes.float4_e2m1fn), "not supported"),
        (lambda: torch.zeros(2, dtype=torch.float16).view(torch.complex32), "not supported"),
        (lambda: torch.ones(1).to_sparse(), "not a plain strided array"),
        (lambda: torch.ones(1, device="meta"), "not a plain strided array"),
        (object, "not an array"),
    ],
)
def test_view_refuses_by_name(make, message):
    with pytest.raises(bufsrv.InvalidArgument, match=message):
        bufsrv.view(make())
