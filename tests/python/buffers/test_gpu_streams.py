"""Ordering: work that is still queued when a call is made, and graph captures."""

import os
import pickle
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import MIB, SLOW, assert_buffers_left, eventually, need, write_slowly

import bufsrv

pytestmark = pytest.mark.gpu


def copied(buf, stream):
    out = np.empty(buf.shape, buf.dtype)
    bufsrv.copy(buf, out, stream=stream)
    return out


CALLS = {
    "put": lambda client, buf, stream: client.put(buf.torch(), stream=stream),
    "publish": lambda client, buf, stream: buf.publish("x", stream=stream) and buf,
    "convert": lambda client, buf, stream: client.convert(buf, stream=stream),
    "stack": lambda client, buf, stream: client.stack([buf], stream=stream),
    "view": lambda client, buf, stream: bufsrv.view(buf.torch(), stream),
    "copy": lambda client, buf, stream: copied(buf, stream),
    "pickle": lambda client, buf, stream: pickle.loads(pickle.dumps(buf)),
    "numpy": lambda client, buf, stream: buf.numpy(),
}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_follows_a_slow_write_on_a_side_stream(client, side, call, named):
    buf = client.zeros(1024, "int32")
    write_slowly(buf.torch(), side)
    result = CALLS[call](client, buf, side if named else None)
    assert side.query()
    assert (bufsrv.view(result).numpy() == 7).all()


def test_a_named_stream_is_all_that_is_followed(client, side):
    buf, other = client.zeros(1024, "int32"), torch.cuda.Stream()
    write_slowly(torch.zeros(1, dtype=torch.int32, device="cuda"), side, 5 * SLOW)
    buf.publish("x", stream=other)
    client.put(buf, stream=other)
    assert buf.ptr
    buf.close(other)
    assert client.list()[0].holders == ()
    assert not side.query()


def test_every_frameworks_stream_is_understood(client, side):
    cupy, numba = need("cupy"), need("numba.cuda")
    handle = side.cuda_stream
    for stream in (
        handle,
        cupy.cuda.Stream.from_external(side),
        numba.external_stream(handle),
        SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
        SimpleNamespace(handle=handle, synchronize=None),  # as PyCUDA's
    ):
        buf = client.zeros(1024, "int32")
        write_slowly(buf.torch(), side, SLOW // 4)
        buf.publish("x", stream=stream)
        assert side.query()
    for default in (
        0,
        1,
        2,
        cupy.cuda.Stream.null,
        numba.default_stream(),
        torch.cuda.default_stream(),
    ):
        assert buf.publish("x", stream=default)


def test_a_producers_stream_is_honoured(side):
    tensor = torch.zeros(1024, dtype=torch.int32, device="cuda")
    description = tensor.__cuda_array_interface__ | {"version": 3, "stream": side.cuda_stream}
    out, other = torch.zeros_like(tensor), torch.cuda.Stream()
    write_slowly(tensor, side)
    bufsrv.copy(SimpleNamespace(__cuda_array_interface__=description), out, stream=other)
    assert not side.query()
    other.synchronize()
    assert out.tolist() == [7] * 1024


def test_a_dropped_view_is_not_reused_under_a_running_kernel(serve, side):
    _, client = serve()
    client.put(np.full(1024, 7, np.int32), "x")
    view = client.get("x").torch()
    client.delete("x")
    seen = torch.zeros_like(view)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(5 * SLOW)
        seen.copy_(view)
    del view
    fresh = client.zeros(1024, "int32")
    assert client.stats().buffers == 2
    assert not side.query()
    side.synchronize()
    assert seen.tolist() == [7] * 1024
    fresh.close()
    assert_buffers_left(client, 0)


def test_a_release_needs_no_further_call(serve, side):
    server, client = serve()
    observer = bufsrv.connect(server.address)
    tensor = client.zeros(1024, "int32").torch()
    write_slowly(tensor, side)
    del tensor
    eventually(lambda: observer.stats().buffers == 0)
    assert side.query()


def test_memory_behind_a_running_kernel_is_waited_for(serve, side):
    _, client = serve(memory_limit="4MiB")
    write_slowly(client.zeros(MIB, "int32").torch(), side)
    assert not client.zeros(MIB, "int32").numpy().any()


def test_an_idle_allocation_is_not_unmapped_under_a_running_kernel(serve, side):
    _, client = serve(pool_ttl="100ms")
    client.empty(8 * MIB, "uint8").close()
    torch.cuda._sleep(5 * SLOW)
    time.sleep(0.4)
    with torch.cuda.stream(side):
        torch.cuda._sleep(1)  # An unmap would block this launch until the long kernel had ended.
    assert not torch.cuda.default_stream().query()
    torch.cuda.synchronize()
    eventually(lambda: client.stats().reserved_bytes == 0)


def test_ctrl_c_ends_a_wait_for_the_gpu(client, side):
    buf = client.zeros(1024, "int32")
    write_slowly(buf.torch(), side, 5 * SLOW)
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        buf.publish("x")
    assert not side.query()
    assert client.list() == []


def test_a_torch_capture_survives_drops_and_records_copies(serve):
    _, client = serve()
    client.put(np.ones(8 * MIB, np.uint8), "unmapped")
    client = bufsrv.connect(client.address)
    views = [client.zeros(4, "float32").torch(), client.zeros(4, "float32").cupy()]
    src, dst = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda", dtype=torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        src += 1
        views.clear()
        assert client.get("unmapped").ptr
        bufsrv.copy(src, dst, scale=[1, 2, 3, 4], axis=0, stream=torch.cuda.current_stream())
        with pytest.raises(bufsrv.InvalidArgument, match="graph capture"):
            client.put(src)
    graph.replay()
    graph.replay()
    assert dst.tolist() == [3, 6, 9, 12]
    eventually(lambda: client.stats().buffers == 1)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_cupy_capture_survives_a_drop(serve, non_blocking):
    cupy = need("cupy")
    _, client = serve()
    view, counter = client.zeros(4, "float32").cupy(), cupy.zeros(1)
    counter += 1
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        stream.begin_capture()
        counter += 1
        del view
        stream.end_capture().launch()
        assert counter.item() == 2
    eventually(lambda: client.stats().buffers == 0)


def test_named_streams_leave_another_threads_capture_alone(client, side):
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    results = []

    def work():
        buf = client.put(np.ones(3 * MIB, np.uint8), "x", stream=side)
        results.append(bufsrv.view(buf, side).ptr)
        buf.close(side)

    with torch.cuda.graph(graph):
        counter += 1
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    graph.replay()
    assert (counter.item(), len(results)) == (1, 1)


def test_a_killed_writers_kernel_cannot_touch_a_new_buffer(serve, spawn):
    server, client = serve()
    code = """
        import cupy
        buf = client.zeros(1024, "int32").cupy()
        scribble = cupy.RawKernel('''extern "C" __global__ void scribble(volatile int* out) {
            for (long long start = clock64(); clock64() - start < 4000000000;) out[threadIdx.x] = 7;
        }''', "scribble")
        scribble((1,), (1024,), (buf,))
        send(0)
        receive()
    """
    neighbour = client.zeros(1024, "int32")
    writer = spawn(server.address, code)
    writer.receive()
    writer.process.kill()
    eventually(lambda: client.stats().retired_bytes > 0)
    fresh = [client.zeros(1024, "int32") for _ in range(8)]
    time.sleep(0.1)
    assert not any(buf.numpy().any() for buf in [neighbour, *fresh])


@pytest.mark.whole_gpu
def test_a_client_whose_context_has_failed_releases_and_harms_nobody(serve, spawn):
    server, client = serve()
    code = """
        import cupy
        buf = client.zeros(1024, "int32")
        fault = cupy.RawKernel('extern "C" __global__ void fault(int* p) { *p = 1; }', "fault")
        fault((1,), (1,), (buf.ptr + (1 << 46),))
        try:
            buf.publish("x")
        except bufsrv.Unavailable:
            buf.close()
            send(client.stats().buffers)
        os._exit(0)
    """
    assert spawn(server.address, code).result() == 0
    assert client.convert(client.put([1, 2]), "float32").numpy().tolist() == [1, 2]
