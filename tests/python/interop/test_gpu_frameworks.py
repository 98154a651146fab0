"""CuPy, Numba, PyCUDA and the CUDA Array Interface."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import GPU_COUNT, NUMPY_DTYPES, assert_same_bits, need, noise

import bufsrv

pytestmark = pytest.mark.gpu


def only_cai(source, **changes):
    return SimpleNamespace(
        __cuda_array_interface__=source.__cuda_array_interface__ | changes, base=source
    )


def test_the_interface_is_version_3_and_fresh_each_time(client):
    buf = client.zeros((4, 6), "int32")
    assert buf.__cuda_array_interface__ == {
        "version": 3, "shape": (4, 6), "strides": None, "typestr": "<i4", "stream": None,
        "data": (buf.ptr, False),
    }  # fmt: skip
    assert buf.__cuda_array_interface__ is not buf.__cuda_array_interface__
    assert buf[:, ::2].__cuda_array_interface__["strides"] == (24, 8)
    assert buf[:0].__cuda_array_interface__["data"] == (0, False)
    with pytest.raises(bufsrv.InvalidArgument, match="convert"):
        assert buf[::-1].__cuda_array_interface__
    with pytest.raises(bufsrv.InvalidArgument, match=r"numpy\(\) copies"):
        np.asarray(buf)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_cupy_and_numba_share_any_view(client, dtype):
    values = noise(np.random.default_rng(0), (4, 6), dtype)
    buf = client.put(values)
    for key in (..., np.s_[1:, ::2], np.s_[::-1, ::-2], np.s_[1, 2, ...], np.s_[:0]):
        view = buf[key]
        assert_same_bits(view.cupy().get(), values[key])
        for shared in (view.cupy(), view.numba()):
            back = bufsrv.view(shared)
            assert (back.ptr, back.dtype) == (view.ptr, dtype)
            assert back.numpy().tobytes() == values[key].tobytes()


def test_narrow_floats_go_where_they_are_known(client):
    buf = client.put([1.0, 2.0], dtype="bfloat16")
    assert buf.cupy().data.ptr == bufsrv.view(buf.cupy()).ptr == buf.ptr
    assert buf.cupy().astype("float32").tolist() == [1, 2]
    for export in (buf.numba, buf.pycuda, buf.view("float8_e5m2").cupy):
        with pytest.raises(bufsrv.InvalidArgument, match="has no"):
            export()


def test_a_numba_array_reaches_torch_here_and_in_another_process(client, spawn):
    values = [[10, 20, 30], [40, 50, 60]]
    source = need("numba.cuda").to_device(np.float32(values))
    tensor = bufsrv.view(source).torch()
    assert (tensor.tolist(), tensor.data_ptr()) == (
        values,
        source.__cuda_array_interface__["data"][0],
    )
    client.put(source, "x")
    assert spawn(client.address, "send(client.get('x').torch().tolist())").result() == values


def test_torch_tensors_reach_cupy_in_place():
    for tensor in (
        torch.tensor([True, False]).cuda(),
        torch.ones(2, device="cuda", requires_grad=True),
    ):
        shared = bufsrv.view(tensor).cupy()
        assert (shared.data.ptr, shared.tolist()) == (tensor.data_ptr(), tensor.tolist())
        assert f"torch.{shared.dtype}" == str(tensor.dtype)


PYCUDA_PRODUCT = """
    import numpy as np
    {first}
    {second}
    from pycuda import driver, gpuarray
    from pycuda.compiler import SourceModule
    multiply = SourceModule('''
        __global__ void multiply(float* out, float* a, float* b) {{
            for (long long start = clock64(); clock64() - start < 200000000;) {{}}
            out[threadIdx.x] = a[threadIdx.x] * b[threadIdx.x];
        }}''').get_function("multiply")
    context = driver.Context.get_current()
    a = client.put(torch.arange(400, dtype=torch.float32))
    b = client.put(torch.full((400,), 0.5))
    out = client.zeros(400, "float32")
    multiply(out.pycuda(), a.pycuda(), b.pycuda(), block=(400, 1, 1))
    out.publish("product")
    assert driver.Context.get_current() == context
    assert out.pycuda().get().tolist() == (out.pycuda() + 0).get().tolist()
    own = gpuarray.to_gpu(np.ones(3, np.float32))
    tensor = bufsrv.view(own).torch()
    assert tensor.data_ptr() == own.ptr == bufsrv.view(tensor).pycuda().ptr
    stream = driver.Stream()
    assert client.put(own, stream=stream).numpy().tolist() == [1, 1, 1]
    bufsrv.copy(own, own, scale=2, stream=stream)
    bufsrv.copy(own, own, scale=0.5)
    assert client.put(own).numpy().tolist() == [1, 1, 1]
    send(0)
    receive()
"""
START_TORCH = "import torch; torch.zeros(1, device='cuda')"


@pytest.mark.parametrize("context", ["autoinit", "autoprimaryctx"])
@pytest.mark.parametrize("torch_first", [True, False])
def test_a_pycuda_kernel_works_on_shared_tensors(client, spawn, context, torch_first):
    need("pycuda.driver")
    steps = [START_TORCH, f"import pycuda.{context}"][:: 1 if torch_first else -1]
    child = spawn(client.address, PYCUDA_PRODUCT.format(first=steps[0], second=steps[1]))
    assert client.get("product", timeout=120).numpy().tolist() == [i / 2 for i in range(400)]
    child.receive()
    child.send()
    child.finish()


@pytest.mark.parametrize("version", [0, 1, 2, 3])
def test_every_version_of_the_interface_is_taken(client, version):
    buf = client.put(np.arange(4))
    source = only_cai(buf, version=version, data=(buf.ptr, True))
    if version < 3:
        del source.__cuda_array_interface__["stream"]
    before = copy.deepcopy(source.__cuda_array_interface__)
    view = bufsrv.view(source)
    assert (view.ptr, view.readonly, view.torch().tolist()) == (buf.ptr, True, [0, 1, 2, 3])
    assert source.__cuda_array_interface__ == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": object()}, "mask"),
        ({"typestr": ">i8"}, "big-endian"),
        ({"typestr": "|V8", "descr": [("a", "<i4"), ("b", "<i4")]}, "structured"),
        ({"typestr": "<V2"}, "not supported"),
        ({"data": (id(NUMPY_DTYPES), False)}, "not device memory"),
        ({"data": (0, False)}, "null"),
        ({"shape": (1 << 45,)}, "past the end"),
        ({"strides": (8, 8)}, "2 strides"),
        ({"data": None}, "malformed"),
        ({"version": 4}, "version 0 to 3"),
        ({"stream": 77}, "not the handle of a CUDA stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_interface_is_refused_by_name(client, changes, message):
    with pytest.raises(bufsrv.InvalidArgument, match=message):
        bufsrv.view(only_cai(client.put(np.arange(4)), **changes))


def test_an_ipc_handle_opens_without_bufsrv(client, spawn):
    neighbour = client.put([0])
    view = client.put(np.arange(8))[3:]
    ipc = view.ipc_handle()
    assert (len(ipc.handle), ipc.allocation_size) == (64, 2 << 20)
    assert b"\0" in ipc.handle
    assert ipc.device_uuid == f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    code = """
        import cupy
        ipc = receive()
        base = cupy.cuda.runtime.ipcOpenMemHandle(ipc.handle)
        memory = cupy.cuda.UnownedMemory(base, ipc.allocation_size, None)
        send(cupy.ndarray(5, "int64", cupy.cuda.MemoryPointer(memory, ipc.offset)).tolist())
    """
    child = spawn(None, code)
    child.send(ipc)
    assert child.result() == [3, 4, 5, 6, 7]
    assert neighbour.numpy().tolist() == [0]


def test_gpus_go_by_uuid_whatever_the_clients_numbering(client, spawn):
    last = GPU_COUNT - 1
    uuid = client.put([5], "x", device=f"cuda:{last}").ipc_handle().device_uuid
    code = """
        buf = client.get("x")
        uuid = buf.ipc_handle().device_uuid
        send((buf.device, client.list()[0].device, buf.numpy().item(), uuid))
    """
    child = spawn(client.address, code, env={"CUDA_VISIBLE_DEVICES": uuid})
    assert child.result() == ("cuda:0", "cuda:0", 5, uuid)


def test_a_process_without_the_gpu_is_told_so_and_can_forward(client, spawn):
    uuid = client.put([5], "x").ipc_handle().device_uuid
    code = """
        try:
            client.get("x")
        except bufsrv.Unavailable as error:
            send((str(error), client.list()[0].device, client.put([1]).device))
        send(pickle.dumps(pickle.loads(receive())))
    """
    child = spawn(client.address, code, env={"CUDA_VISIBLE_DEVICES": ""})
    message, listed, default = child.receive()
    assert "CUDA_VISIBLE_DEVICES" in message
    assert (listed, default, client.list()[0].holders) == (uuid, "cpu", ())
    child.send(pickle.dumps(client.put([6])))
    assert pickle.loads(child.result()).numpy().tolist() == [6]


def test_contexts_are_made_only_where_memory_is_mapped(client, spawn):
    client.put([5], "x", device="cuda:0")
    code = """
        from ctypes import CDLL, byref, c_int, c_void_p
        cuda = CDLL("libcuda.so.1")
        def is_active(index):
            active = c_int()
            cuda.cuDevicePrimaryCtxGetState(index, byref(c_int()), byref(active))
            return active.value
        def state():
            current = c_void_p()
            cuda.cuCtxGetCurrent(byref(current))
            return list(filter(is_active, range(16))), current.value
        client.list(), client.stats(), client.put([1], "y", device="cpu")
        before = state()
        client.get("x").numpy()
        send((before, state()))
    """
    assert spawn(client.address, code).result() == (([], None), ([0], None))


@pytest.mark.skipif(GPU_COUNT < 2, reason="needs two GPUs")
def test_two_gpus(client):
    values = np.arange(1 << 20).reshape(1024, -1)
    buf = client.put(values, device="cuda:1")
    assert client.put(buf.torch()).device == client.convert(buf).device == "cuda:1"
    assert_same_bits(
        client.convert(buf.permute(1, 0), "int32", device="cuda:0").numpy(),
        values.T.astype("int32"),
    )
    with pytest.raises((RuntimeError, ValueError)):
        torch.as_tensor(buf, device="cuda:0")
