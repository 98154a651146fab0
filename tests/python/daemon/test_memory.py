"""What the dead, the waiting and mere metadata can cost a daemon."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import MIB, eventually

import bufsrv

JOB = """
    import threading
    def heartbeat():
        time.sleep(99)
    threading.Thread(target=heartbeat, daemon=True).start()  # so Python never clears the globals
    scratch = client.empty(16, "uint8", "{device}")
    client.put([1], "result{index}", device="{device}")
    {ending}
"""


@pytest.mark.parametrize(("ending", "retired"), [("pass", 0), ("os._exit(0)", 256)])
def test_short_jobs_cost_only_what_they_could_touch(serve, spawn, device, ending, retired):
    server, client = serve(memory_limit="4MiB")
    for index in range(5):
        spawn(server.address, JOB.format(device=device, index=index, ending=ending)).finish()
    stats = client.stats()
    assert (stats.used_bytes, stats.retired_bytes) == (5 * 256, 5 * retired)


@pytest.mark.parametrize("forks", [False, True])
def test_host_memory_is_retired_after_an_exit_only_while_something_outlives_it(serve, spawn, forks):
    server, client = serve()
    ending = f"scratch.ptr; {forks} and os.fork() == 0 and (receive(), os._exit(0))"
    job = spawn(server.address, JOB.format(device="cpu", index=0, ending=ending))
    assert job.process.wait(60) == 0
    assert client.stats().retired_bytes == 256 * forks
    if forks:
        job.send()
        eventually(lambda: client.stats().retired_bytes == 0)


def test_a_killed_reader_retires_only_the_slots_that_it_held(serve, spawn, device):
    server, client = serve(gpu_memory="vmm")  # so that the neighbour shares the slab
    neighbour = client.put([1], device=device)
    writer = client.writer("c", 256, slots=8, device=device)
    writer.send(1)
    reader = spawn(server.address, "r = client.reader('c'); frame = r.recv(); send(0); receive()")
    reader.receive()
    reader.kill()
    writer.close()
    eventually(lambda: client.stats().buffers == 1)
    assert client.stats().retired_bytes == 8192
    neighbour.close()


def test_waiters_take_no_thread_and_leave_the_pool_alone(serve):
    server, client = serve(memory_limit="64MiB", pool_ttl="1h")
    daemon, waiters = psutil.Process(server.pid), bufsrv.connect(server.address)
    held = client.empty(40 * MIB, "uint8", "cpu")
    client.put([7] * MIB, device="cpu")
    threads = daemon.num_threads()

    def wait():
        waiters.empty(40 * MIB, "uint8", "cpu", timeout=100).close()

    with ThreadPoolExecutor(60) as pool:
        waiting = [pool.submit(wait) for _ in range(60)]
        for _ in range(5):
            with pytest.raises(bufsrv.Timeout):
                client.empty(40 * MIB, "uint8", "cpu", timeout=0.1)
            # New memory would have zeros.
            assert client.empty(MIB, "int64", "cpu").numpy()[-1] == 7
        assert daemon.num_threads() < threads + 10
        held.close()
    assert [each.exception() for each in waiting] == [None] * 60


def test_a_large_request_is_not_starved_by_small_ones_that_overlap(serve):
    _, client = serve(memory_limit="32MiB")
    has_begun, is_done = threading.Barrier(5), threading.Event()

    def churn():
        has_begun.wait(60)
        while not is_done.is_set():
            with client.empty(6 * MIB, "uint8", "cpu", timeout=60):
                time.sleep(0.02)

    with ThreadPoolExecutor(4) as pool:
        churners = [pool.submit(churn) for _ in range(4)]
        has_begun.wait(60)
        try:
            for _ in range(5):
                time.sleep(0.05)
                client.empty(30 * MIB, "uint8", "cpu", timeout=30).close()
        finally:
            is_done.set()
    assert [each.exception() for each in churners] == [None] * 4


def test_a_daemon_stops_while_clients_wait_for_memory(serve):
    server, client = serve(memory_limit="2MiB")
    held, keeper = client.empty(2 * MIB, "uint8", "cpu"), psutil.Process(server.pid).parent()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.empty, 1, "uint8", "cpu", timeout=None)
        with pytest.raises(bufsrv.Timeout):
            client.empty(1, "uint8", "cpu", timeout=0.1)
        os.kill(keeper.pid, signal.SIGTERM)
        assert keeper.wait(20) == 0
        assert isinstance(waiting.exception(20), bufsrv.Unavailable)
    held.close()


FILLERS = {
    "metadata": lambda client, buf, name: buf.publish(name, {"k": "v" * 65000}),
    "many keys": lambda client, buf, name: buf.publish(name, {str(k): "" for k in range(2000)}),
    "tables": lambda client, buf, name: client.empty(
        {f"{key:01000}": (0, "int8") for key in range(100)}, device="cpu"
    ).publish(name),
}


@pytest.mark.parametrize("kind", FILLERS)
def test_text_is_limited_too_and_comes_back(serve, kind):
    server, client = serve(memory_limit="8MiB")
    buf, daemon = client.put([1], device="cpu"), psutil.Process(server.pid)
    before = daemon.memory_info().rss

    def fill():
        for index in range(1000):
            FILLERS[kind](client, buf, f"n{index}")

    with pytest.raises(bufsrv.OutOfMemory, match=r"metadata .* limit is 16\.0 MiB"):
        fill()
    assert daemon.memory_info().rss < before + 32 * MIB
    buf.publish("n0", {"k": "v" * 65000} if kind == "metadata" else {})
    client.delete("n1")
    FILLERS[kind](client, buf, "another")


def test_vmm_memory_serves_all_but_an_ipc_handle(serve, spawn, device):
    server, client = serve(gpu_memory="vmm", pool_ttl="10ms")
    buf = client.put([1, 2], "x", device=device)
    code = "send(client.convert('x', 'int64', scale=2).numpy())"
    assert spawn(server.address, code).result()[1] == 4
    with pytest.raises(bufsrv.InvalidArgument, match="cpu" if device == "cpu" else "--gpu-memory"):
        buf.ipc_handle()
    buf.close(), client.delete("x")
    eventually(lambda: client.stats().reserved_bytes == 0)
    with pytest.raises(bufsrv.InvalidArgument, match="--gpu-memory"):
        serve(gpu_memory="other")
