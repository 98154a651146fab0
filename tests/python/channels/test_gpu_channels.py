"""Channels with GPU work still queued: frames that are pending, and releases that are."""

import numpy as np
import pytest
import torch
from helpers import MIB, SLOW, drain, eventually, need, write_slowly

import bufsrv

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("mode", ["broadcast", "queue", "latest"])
def test_a_frame_comes_when_its_kernel_has_ended(client, side, mode, named):
    writer, reader = client.writer("c", 4096, mode=mode), client.reader("c")
    with writer.loan(1024, "int32", stream=side if named else None) as frame:
        write_slowly(frame.torch(), side)
    assert not reader.wait(0)
    assert not side.query()
    frame = reader.recv()
    assert side.query()
    assert (frame.numpy() == 7).all()


@pytest.mark.parametrize("named", [False, True])
def test_a_slot_is_not_reused_under_a_readers_kernel(client, side, named):
    writer, reader = client.writer("c", 4096, slots=1), client.reader("c")
    writer.send(np.full(1024, 7, np.int32))
    view = reader.recv(stream=side if named else None).torch()
    seen = torch.zeros_like(view)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW)
        seen.copy_(view)
    del view
    assert not side.query()
    with writer.loan(1024, "int32"):
        assert side.query()
    assert seen.tolist() == [7] * 1024


def test_send_on_a_stream_does_not_wait_and_the_source_may_change_there(client, side):
    writer, reader = client.writer("c", 4096), client.reader("c")
    source = torch.zeros(1024, dtype=torch.int32, device="cuda")
    write_slowly(source, side)
    writer.send(source, stream=side)
    assert not side.query()
    with torch.cuda.stream(side):
        source.fill_(8)
    assert (reader.recv().numpy() == 7).all()


def test_named_streams_are_all_that_a_channel_follows(client, side):
    writer, reader = client.writer("c", 4096, slots=1), client.reader("c")
    source, other = torch.ones(1024, dtype=torch.int32, device="cuda"), torch.cuda.Stream()
    write_slowly(torch.zeros(1, dtype=torch.int32, device="cuda"), side, 5 * SLOW)
    for _ in range(3):
        writer.send(source, stream=other)
        assert reader.recv(stream=other).ptr
    assert not side.query()


def test_a_frame_may_be_dropped_during_a_capture(client):
    writer, reader = client.writer("c", 8, slots=1), client.reader("c")
    writer.send(1)
    view, counter = reader.recv().torch(), torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
        del view
    graph.replay()
    writer.send(2, timeout=20)
    assert (counter.item(), drain(reader)) == (1, [2])


def test_every_framework_sees_a_frame(client):
    for name in ("cupy", "numba.cuda", "jax"):
        need(name)
    writer, reader = client.writer("c", MIB), client.reader("c")
    with writer.loan({"x": (4, "float32")}) as loan:
        loan.cupy()["x"].fill(3)
    frame = reader.recv()
    views = frame.torch()["x"], frame.jax()["x"], frame["x"].numba().copy_to_host()
    assert [view.tolist() for view in views] == [[3] * 4] * 3


PENDING_WRITER = f"""
    import torch
    torch.cuda._sleep(1)
    torch.zeros(1, dtype=torch.int64, device="cuda").fill_(2)
    writer = client.writer("c", 8)
    writer.send(1)
    with writer.loan((), "int64") as frame:
        torch.cuda._sleep({10 * SLOW})
        frame.torch().fill_(2)
    send(0)
    receive()
    writer.close()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_close_finishes_a_pending_frame_and_a_kill_discards_it(client, spawn, killed):
    child = spawn(client.address, PENDING_WRITER)
    reader = client.reader("c")
    child.receive()
    child.kill() if killed else child.send()
    assert reader.recv().numpy() == 1
    assert killed or reader.recv().numpy() == 2
    with pytest.raises(bufsrv.WriterLost if killed else bufsrv.EndOfStream):
        reader.recv(timeout=20)


@pytest.mark.parametrize("view", ["view = frame.torch()", "frame.torch()"])
@pytest.mark.parametrize("killed", [False, True])
def test_an_acknowledgement_counts_once_the_jobs_kernels_have_ended(client, spawn, view, killed):
    with client.writer("c", 8, mode="queue") as writer:
        writer.send(1)
    code = f"""
        import torch
        torch.cuda._sleep(1)
        reader = client.reader("c")
        with reader.recv() as frame:
            {view}
            torch.cuda._sleep({5 * SLOW})
        send(0)
        receive()
    """
    other, child = client.reader("c"), spawn(client.address, code)
    child.receive()
    assert not other.wait(0.1)
    if killed:
        child.kill()
    assert [frame.deliveries for frame in other] == [2] * killed


def test_a_shared_host_frame_is_pinned_and_stays_read_only(client):
    torch.zeros(1, device="cuda")
    with client.writer("c", 4 * MIB, slots=1, mode="latest", device="cpu") as writer:
        reader = client.reader("c")

        def is_pinned():
            writer.send(np.full(MIB, 7, np.int32))
            with reader.recv() as frame:
                assert frame.readonly
                assert frame.torch().cuda().sum() == 7 * MIB
                return frame.torch().is_pinned()

        eventually(is_pinned)


FAULT = """
    import cupy
    fault = cupy.RawKernel('extern "C" __global__ void fault(int* p) { *p = 1; }', "fault")
"""


@pytest.mark.whole_gpu
def test_a_writer_whose_context_fails_is_lost_though_it_lives(client, spawn):
    code = """
    writer = client.writer("c", 8)
    writer.send(1)
    try:
        with writer.loan((), "int64") as frame:
            fault((1,), (1,), (frame.ptr + (1 << 46),))
    except bufsrv.Unavailable:
        pass
    receive()
    """
    child, reader = spawn(client.address, FAULT + code), client.reader("c")
    assert reader.recv().numpy() == 1
    with pytest.raises(bufsrv.WriterLost):
        reader.recv(timeout=20)
    assert child.process.poll() is None


@pytest.mark.whole_gpu
def test_a_reader_whose_context_fails_returns_its_frame_though_it_lives(client, spawn):
    writer = client.writer("c", 8, slots=1, mode="queue")
    writer.send(1)
    code = """
    reader = client.reader("c")
    frame = reader.recv()
    send(0)
    fault((1,), (1,), (frame.ptr + (1 << 46),))
    receive()
    """
    child = spawn(client.address, FAULT + code)
    child.receive()
    frame = client.reader("c").recv(timeout=20)
    assert (frame.numpy(), frame.redelivered) == (1, True)
    assert child.process.poll() is None
