"""When memory is kept, and when it goes back."""

import gc
import os
import random
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import MIB, OLD_DRIVER, assert_buffers_left, eventually, need, pause

import bufsrv

HOLDERS = {
    "slice": (lambda buf: buf[:], lambda view: view.numpy()),
    "view": (bufsrv.view, lambda view: view.numpy()),
    "torch": (lambda buf: buf.torch(), lambda view: view),
    "as_tensor": (lambda buf: torch.as_tensor(buf, device=buf.device), lambda view: view),
    "capsule": (lambda buf: buf.__dlpack__(), torch.from_dlpack),
    "versioned": (lambda buf: buf.__dlpack__(max_version=(1, 0)), torch.from_dlpack),
    "jax": (lambda buf: buf.jax(), np.array),
    "jax_asarray": (lambda buf: need("jax.numpy").asarray(buf), np.array),
}
CPU_HOLDERS = {
    "numpy": (lambda buf: buf.numpy(), np.array),
    "asarray": (np.asarray, np.array),
    "from_dlpack": (np.from_dlpack, np.array),
}
GPU_HOLDERS = {
    "cupy": (lambda buf: buf.cupy()[:], lambda view: view),
    "cupy_asarray": (lambda buf: need("cupy").asarray(buf), lambda view: view),
    "numba": (lambda buf: buf.numba()[:], lambda view: view.copy_to_host()),
    "as_cuda_array": (
        lambda buf: need("numba.cuda").as_cuda_array(buf),
        lambda v: v.copy_to_host(),
    ),
    "pycuda": (lambda buf: buf.pycuda()[:], lambda view: bufsrv.view(view).numpy()),
}


@pytest.mark.parametrize(
    ("place", "kind"),
    [("cpu", kind) for kind in HOLDERS | CPU_HOLDERS if kind != "jax_asarray"]
    + [pytest.param("cuda:0", kind, marks=pytest.mark.gpu) for kind in HOLDERS | GPU_HOLDERS],
)
def test_a_view_keeps_its_memory_and_no_longer(client, place, kind):
    make, read = (HOLDERS | CPU_HOLDERS | GPU_HOLDERS)[kind]
    gc.collect()
    before = client.stats().buffers
    with bufsrv.connect(client.address) as creator:
        buf = creator.put(np.full(64, 7, np.int32), "x", device=place)
        view = make(buf)
        buf.close()
    del buf
    client.delete("x")
    others = [client.put(np.zeros(64, np.int32), device=place) for _ in range(20)]
    assert read(view).tolist() == [7] * 64
    del view, others
    eventually(lambda: gc.collect() < 0 or client.stats().buffers <= before)


def test_an_unconsumed_capsule_releases_its_memory(serve):
    _, client = serve()
    capsule = client.empty(1, "uint8", "cpu").__dlpack__()
    assert client.stats().buffers == 1
    del capsule
    assert_buffers_left(client, 0)


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_a_wrapped_object_lives_as_long_as_its_views(make):
    source = make(4)
    alive = weakref.ref(source)
    view = bufsrv.view(source)[1:].torch()
    del source
    assert alive() is not None
    del view
    assert alive() is None


def test_a_view_may_be_dropped_on_any_thread_and_at_exit(serve, device, spawn):
    server, client = serve()
    code = f"""
        import threading, torch
        views = [client.empty(8, "uint8", "{device}").torch() for _ in range(50)]
        thread = threading.Thread(target=views.clear)
        thread.start()
        thread.join()
        deadline = time.monotonic() + {20 if OLD_DRIVER else 0}  # As in assert_buffers_left.
        while client.stats().buffers:
            assert time.monotonic() < deadline
        torch.kept = [client.empty(8, "uint8", "{device}").torch(), bufsrv.view(b"12").torch()]
        def churn():
            while True:
                client.empty(8, "uint8", "{device}").ptr
        threading.Thread(target=churn, daemon=True).start()
        threading.Thread(target=lambda: client.get("never", timeout=None), daemon=True).start()
        time.sleep(0.1)
    """
    spawn(server.address, code).finish()
    eventually(lambda: client.stats().buffers == 0)


def test_a_killed_holder_releases_its_memory(serve, device, spawn):
    server, client = serve()
    client.empty(8 * MIB, "uint8", device).publish("x")
    holder = spawn(server.address, "buf = client.get('x'); send(buf.ptr); receive()")
    holder.receive()
    assert client.list()[0].holders == (holder.pid,)
    client.delete("x")
    assert client.stats().used_bytes == 8 * MIB
    holder.kill()
    assert client.stats().used_bytes == 0
    eventually(lambda: client.stats().reserved_bytes == 0)


def test_memory_that_a_dead_process_held_gets_no_new_tenant(serve, device, spawn):
    server, client = serve()
    neighbour = client.put([1], device=device)
    holder = spawn(server.address, f"buf = client.put([2], device='{device}'); send(0); receive()")
    holder.receive()
    holder.kill()
    assert (client.stats().used_bytes, client.stats().retired_bytes) == (256, 256)
    fresh = client.put([3], device=device)
    assert not 0 <= fresh.ptr - neighbour.ptr < 2 * MIB
    neighbour.close()
    eventually(
        lambda: (client.stats().retired_bytes, client.stats().reserved_bytes) == (0, 2 * MIB)
    )


def test_a_killed_process_is_noticed_though_its_forked_child_lives(serve, spawn):
    server, client = serve()
    code = """
        buf = client.put([1], device="cpu")
        if os.fork() == 0:
            send(0)
            sys.stdin.read()
            os._exit(0)
        time.sleep(60)
    """
    parent = spawn(server.address, code)
    parent.receive()
    parent.process.kill()
    eventually(lambda: client.stats().used_bytes == 0)


def test_a_paused_holder_keeps_its_memory_and_blocks_nobody(serve, spawn):
    server, client = serve(memory_limit="8MiB", pool_ttl="50ms")
    code = """
        kept = client.put([5], device="cpu")
        client.empty(4 << 20, "uint8", "cpu").publish("idle")
        send(0)
        receive()
        send(kept.numpy().item())
        receive()
    """
    holder = spawn(server.address, code)
    holder.receive()
    pause(holder.pid)
    client.delete("idle")
    assert client.put([6], device="cpu").numpy().item() == 6
    with pytest.raises(bufsrv.OutOfMemory, match="paused or busy client"):
        client.empty(6 * MIB, "uint8", "cpu")
    os.kill(holder.pid, signal.SIGCONT)
    assert client.empty(6 * MIB, "uint8", "cpu").nbytes == 6 * MIB
    holder.send()
    assert holder.receive() == 5


def mapped_allocations():
    with open("/proc/self/maps") as maps:
        return maps.read().count("memfd:bufsrv")


def test_idle_memory_is_unmapped_and_given_back(serve, device):
    _, client = serve(pool_ttl="100ms")
    gc.collect()
    before = mapped_allocations()
    for size in (100, 5 * MIB):
        assert client.zeros(size, "uint8", device).ptr
    time.sleep(0.01)
    eventually(lambda: client.stats().reserved_bytes == 0)
    assert mapped_allocations() <= before


def test_a_steady_pipeline_uses_its_allocations_again(serve, device):
    _, client = serve()

    def step():
        frame = client.empty(6 * MIB, "uint8", device)
        return frame.ptr, client.convert(frame, "float16", device=device).ptr

    assert len({step() for _ in range(20)}) == 1


def test_pooled_memory_makes_way_under_pressure(serve, device):
    _, client = serve(memory_limit="32MiB", pool_ttl="1h")
    for sizes in ([30], [8, 8, 8, 8], [32], [14, 18], [2] * 16, [32]):
        held = [client.empty(size * MIB, "uint8", device) for size in sizes]
        assert all(buf.ptr for buf in held)
        del held


def test_a_request_waits_for_memory(serve, device):
    _, client = serve(memory_limit="4MiB")
    held = client.empty(4 * MIB, "uint8", device)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.put, [1], device=device, timeout=60)
        time.sleep(0.1)
        assert not waiting.done()
        held.close()
        assert waiting.result().numpy().tolist() == [1]


def test_memory_stays_flat_over_rounds_of_varying_size(serve, device):
    _, client = serve(pool_ttl="1h")
    rng = random.Random(0)
    data = np.ones(24 * MIB, np.uint8)
    reserved = []
    for _ in range(200):
        client.put(data[: rng.randint(1, data.size)], "x", device=device)
        assert client.get("x").torch()[-1].item() == 1
        client.delete("x")
        stats = client.stats()
        assert stats.used_bytes == 0
        reserved.append(stats.reserved_bytes)
    assert reserved[-1] <= 3 * data.size
    assert max(reserved[100:]) <= max(reserved[:100])
