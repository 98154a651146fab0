"""The dtypes that have no casts travel bit for bit."""

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_same_bits, command, need, noise
from safetensors.torch import load_file, save_file

import bufsrv

FP8 = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
FP4 = "float4_e2m1fn_x2"
every_dtype = pytest.mark.parametrize("dtype", [*FP8, FP4])


def every_byte(device="cpu"):
    """PyTorch has few operations for these dtypes, so the tests arrange bytes and view them."""
    return (torch.arange(48 * 80) * 7 % 256).to(device, torch.uint8).reshape(48, 80)


def assert_has_bits(tensor, dtype, bits):
    assert tensor.dtype == getattr(torch, dtype)
    assert torch.equal(tensor.view(torch.uint8).cpu(), bits.cpu())


def test_every_dtype_that_safetensors_writes_loads_and_is_saved(client, device, tmp_path):
    tensors = {
        f"{dtype} {rows}": (every_byte()[:rows] % (2 if dtype is torch.bool else 255)).view(dtype)
        for dtype in safetensors.torch._SIZE
        for rows in (1, 48)
    }
    assert {getattr(torch, name) for name in [*FP8, FP4]} < {t.dtype for t in tensors.values()}
    save_file(tensors, tmp_path / "in.safetensors")
    loaded = client.load(tmp_path / "in.safetensors", "m", device=device).torch()
    result = command("get", "m", tmp_path / "out.safetensors", "--address", client.address)
    assert (result.returncode, result.stderr) == (0, "")
    for copies in (loaded, load_file(tmp_path / "out.safetensors")):
        assert copies.keys() == tensors.keys()
        for key, tensor in tensors.items():
            assert_has_bits(copies[key], str(tensor.dtype)[6:], tensor.view(torch.uint8))


@every_dtype
def test_strided_copies_keep_the_bits(client, device, dtype):
    for source in {"cpu", device}:
        bits = every_byte(source)
        tensor = bits.view(getattr(torch, dtype))
        for cut in (lambda t: t, lambda t: t.T, lambda t: t[1::3, 5::2]):
            buffer = client.put(cut(tensor), "x", device=device)
            assert (buffer.dtype, buffer.torch().data_ptr()) == (dtype, buffer.ptr)
            assert_has_bits(client.get("x").torch(), dtype, cut(bits))
            assert_has_bits(client.convert(buffer[::-1]).torch(), dtype, cut(bits).flip(0))
            assert_has_bits(client.stack([buffer, buffer]).torch()[1], dtype, cut(bits))
        assert_has_bits(torch.from_dlpack(bufsrv.view(tensor)), dtype, bits)
    assert [item.dtype for item in client.list()] == [dtype]


@every_dtype
def test_packed_objects_and_frames_keep_the_bits(client, device, dtype):
    bits = every_byte(device)
    tensor = bits.view(getattr(torch, dtype))
    bundle = client.put(bufsrv.pack({"deep": [tensor.T]}), device=device)
    unpacked = bundle.unpack()["deep"][0]
    assert unpacked.data_ptr() == bundle["0"].ptr
    assert_has_bits(unpacked, dtype, bits.T)
    with client.writer("out", 1 << 16, device=device) as writer, client.reader("out") as reader:
        writer.send(tensor.T)
        writer.send({"w": tensor[::2]})
        with reader.recv(timeout=20) as frame:
            assert_has_bits(frame.torch(), dtype, bits.T)
        with reader.recv(timeout=20) as frame:
            assert_has_bits(frame["w"].torch(), dtype, bits[::2])


@pytest.mark.parametrize("dtype", FP8)
def test_numpy_has_the_fp8_types(client, device, dtype):
    array = noise(np.random.default_rng(0), (16, 64), dtype)
    assert_same_bits(client.put(array.T, device=device).numpy(), array.T)
    assert_same_bits(client.put(bufsrv.pack([array]), device=device).unpack()[0], array)


@pytest.mark.parametrize("dtype", FP8)
def test_jax_has_the_fp8_types(client, device, dtype):
    need("jax")
    array = noise(np.random.default_rng(0), (16, 64), dtype)
    buffer = client.put(array, device=device)
    shared = buffer.jax()
    assert_same_bits(np.asarray(shared), array)
    assert (bufsrv.view(shared).dtype, bufsrv.view(shared).ptr) == (dtype, buffer.ptr)


def test_numpy_is_told_how_to_read_fp4(client):
    buffer = client.zeros(4, FP4, device="cpu")
    with pytest.raises(bufsrv.InvalidArgument, match=f"no {FP4}; use torch.*uint8"):
        buffer.numpy()
    assert buffer.view("uint8").numpy().tolist() == [0] * 4


@every_dtype
def test_a_cast_is_refused_by_name(client, device, tmp_path, dtype):
    opaque, plain = (client.zeros(4, each, device=device) for each in (dtype, "float32"))
    save_file({"w": torch.ones(4)}, tmp_path / "m.safetensors")
    np.save(tmp_path / "x.npy", np.ones(4))
    for cast in (
        lambda: client.convert(opaque, "float32"),
        lambda: client.convert(opaque, "uint8"),
        lambda: client.convert(opaque, scale=2),
        lambda: client.convert(plain, dtype),
        lambda: client.put(opaque, dtype="bfloat16"),
        lambda: client.put({"w": plain}, dtype=dtype),
        lambda: client.put([opaque, plain]),
        lambda: client.load(tmp_path / "m.safetensors", "x", dtype=dtype),
        lambda: client.load(tmp_path / "x.npy", "x", dtype=dtype),
        lambda: bufsrv.copy(plain, opaque),
    ):
        with pytest.raises(bufsrv.InvalidArgument, match=f"{dtype} is only copied bit for bit"):
            cast()


def test_get_writes_a_strided_fp4_array_and_refuses_a_scalar(client, device, tmp_path):
    def get(path):
        return command("get", "x", tmp_path / path, "--address", client.address).stderr

    buffer = client.put(every_byte(), device=device).view(FP4)
    buffer.permute(1, 0)[::2].publish("x")
    assert get("x.safetensors") == ""
    assert_has_bits(load_file(tmp_path / "x.safetensors")["x"], FP4, every_byte().T[::2])
    assert f"has no {FP4}" in get("x.npy")
    buffer[0, 0].publish("x")
    assert "needs a last axis" in get("x.safetensors")
