"""A daemon that is paused holds no call past its timeout, and fails none that has no timeout.

The bounds here tell a wait that ends from one that does not. They are not measures of speed.
"""

import ctypes
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import drain, eventually, is_running, paused

import bufsrv

TIMED = {
    "get": lambda client, timeout: client.get("x", timeout=timeout),
    "empty": lambda client, timeout: client.empty(4, "uint8", "cpu", timeout=timeout),
    "zeros": lambda client, timeout: client.zeros(4, "uint8", "cpu", timeout=timeout),
    "put": lambda client, timeout: client.put({"a": [1]}, "y", device="cpu", timeout=timeout),
    "reader": lambda client, timeout: client.reader("c", timeout=timeout),
}


def seconds_to_time_out(call, *arguments, match=None, **options):
    start = time.monotonic()
    with pytest.raises(bufsrv.Timeout, match=match):
        call(*arguments, **options)
    return time.monotonic() - start


@pytest.mark.parametrize("call", TIMED)
def test_a_timeout_holds_and_leaves_nothing_behind(serve, call):
    server, client = serve()
    client.put([1], "x", device="cpu")
    with client.writer("c", 8, slots=1, device="cpu") as writer:
        writer.send(1)
    before = client.stats().buffers
    with paused(server.pid):
        assert 0.2 <= seconds_to_time_out(TIMED[call], client, 0.2, match="not answered") < 1.2
    eventually(lambda: client.stats().buffers == before)
    assert [item.holders for item in client.list()] == [()]
    assert drain(client.reader("c", timeout=5)) == [1, "end"]


def test_a_timeout_holds_when_the_pause_comes_in_the_middle(serve):
    server, client = serve(memory_limit="2MiB")
    kept = client.empty(2 << 20, "uint8", "cpu")
    with ThreadPoolExecutor(len(TIMED)) as pool:
        calls = [pool.submit(seconds_to_time_out, call, client, 0.5) for call in TIMED.values()]
        time.sleep(0.2)
        with paused(server.pid):
            assert max(call.result(20) for call in calls) < 1.5
    kept.close()


def test_a_timeout_holds_under_a_debugger(serve):
    """There the daemon's state does not show that it is stopped."""
    server, client = serve()
    writer, reader = client.writer("c", 8, device="cpu"), client.reader("c")
    late = client.writer("c", 8, device="cpu")
    ptrace, seize, interrupt, detach, any_thread = (
        ctypes.CDLL(None).ptrace,
        0x4206,
        0x4207,
        17,
        1 << 30,
    )
    threads = [thread.id for thread in psutil.Process(server.pid).threads()]
    stopped = [thread for thread in threads if ptrace(seize, thread, None, None) == 0]
    if not stopped:
        pytest.skip("needs ptrace")
    try:
        for thread in stopped:
            ptrace(interrupt, thread, None, None)
            os.waitpid(thread, any_thread)
        for call in ("get", "zeros"):
            assert seconds_to_time_out(TIMED[call], client, 0.2) < 1.2
        assert sum(seconds_to_time_out(reader.recv, timeout=0) for _ in range(20)) < 1
    finally:
        for thread in stopped:
            ptrace(detach, thread, None, None)
    writer.close(), late.close()


def test_a_timeout_holds_during_a_restart_and_beside_a_paused_keeper(serve):
    server, client = serve()
    serving = psutil.Process(server.pid)
    with paused(serving.ppid()):
        options = {"device": "cpu", "durable": True, "timeout": 0.2}
        assert seconds_to_time_out(client.put, [1], "x", **options) < 1.2
        serving.kill()
        eventually(lambda: not is_running(serving.pid))
        time.sleep(0.1)
        with ThreadPoolExecutor() as pool:
            calls = [pool.submit(seconds_to_time_out, TIMED["get"], client, 0.2) for _ in range(4)]
            assert max(call.result(20) for call in calls) < 1.2


def test_frames_of_known_writers_flow_while_a_new_one_cannot_be_asked_about(serve, device):
    server, client = serve()
    known, reader = client.writer("c", 8, device=device), client.reader("c")
    new = client.writer("c", 8, device=device)
    new.send(2)
    with paused(server.pid):
        assert sum(seconds_to_time_out(reader.recv, timeout=0) for _ in range(20)) < 1
        assert seconds_to_time_out(reader.recv, timeout=0.1, match="daemon does not answer") < 1
        assert not reader.wait(0)
        known.send(1)
        assert reader.recv().numpy() == 1
    assert drain(reader) == [2]


def test_send_does_not_wait_for_a_slots_new_memory(serve, spawn):
    server, client = serve()
    writer = client.writer("c", 8, slots=1, device="cpu")
    writer.send(1)
    holder = spawn(server.address, "frame = client.reader('c').recv(); send(0); receive()")
    holder.receive()
    holder.kill()
    client.stats()
    reader = client.reader("c")
    with paused(server.pid):
        for timeout in (0, 0.1, 0):
            assert seconds_to_time_out(writer.send, 2, timeout=timeout) < 1
    for value in range(3, 50):
        writer.send(value, timeout=20)
        assert reader.recv(timeout=20).numpy() == value


@pytest.mark.parametrize("ending", ["pass", "writer.close()", "client.close()", "1 / 0"])
def test_a_program_exits_and_its_stream_ends_as_it_should(serve, spawn, ending):
    server, client = serve()
    code = f"""
        writer = client.writer("c", 8, device="cpu")
        writer.send(1), send(0), receive()
        {ending}
    """
    child = spawn(server.address, code)
    child.receive()
    reader = client.reader("c")
    with paused(server.pid):
        child.send()
        child.process.wait(10)
    client.stats()
    assert drain(reader) == [1, "end" if "close" in ending else "lost"]


def test_calls_without_a_timeout_outlast_a_pause(serve):
    server, client = serve()
    client.put([1], "x", device="cpu")
    calls = [
        *(lambda call=TIMED[name]: call(client, 0) for name in ("get", "empty", "zeros", "put")),
        lambda: client.writer("c", 8, device="cpu"),
        lambda: bufsrv.connect(server.address).stats(),
    ]
    with ThreadPoolExecutor(len(calls)) as pool, paused(server.pid):
        results = [pool.submit(call) for call in calls]
        time.sleep(1.5)
        assert not any(result.done() for result in results)
    assert all(result.result() is not None for result in results)


def test_a_daemon_that_is_busy_with_the_call_may_outlast_its_timeout(serve, spawn):
    """Here it waits for a paused client to unmap."""
    server, client = serve(memory_limit="4MiB", pool_ttl="1h")
    mapper = spawn(server.address, "client.empty(4 << 20, 'uint8', 'cpu'); send(0); receive()")
    mapper.receive()
    with paused(mapper.pid):
        threading.Timer(1.2, os.kill, (mapper.pid, signal.SIGCONT)).start()
        assert client.empty(2 << 20, "uint8", "cpu", timeout=0.01).nbytes == 2 << 20
