"""Convert, stack, copy and resize, which run on the daemon's workers."""

import contextlib
import os
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import MIB

import bufsrv


def slow_copy(client, rows=4096):
    """Returns a call that keeps the daemon's cores busy for a good while."""
    src = client.zeros((rows, 8192), "float16", "cpu").permute(1, 0)
    dst = client.empty(src.shape, "float8_e4m3fn", "cpu")
    return lambda: client.copy(src, dst, scale=2)


def confine_to_one_core(pid):
    """Threads that the process starts later inherit it."""
    core = max(os.sched_getaffinity(pid))
    for thread in psutil.Process(pid).threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, [core])


def test_more_callers_than_idle_workers_each_get_their_own_answer(client, device):
    def work(number):
        source = client.put([number] * 50_000, device=device)
        for turn in range(50):
            assert client.convert(source, "int64", offset=turn)[-1].numpy() == number + turn
            with pytest.raises(bufsrv.NotFound, match=f"'absent {number}'"):
                client.copy(f"absent {number}", source)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(12)))


def test_threads_that_map_one_allocation_at_once_all_get_it(client, spawn, device):
    code = f"for n in range(40): client.zeros(3 << 20, 'uint8', '{device}').publish(str(n))"
    spawn(client.address, code).finish()
    together = threading.Barrier(12, timeout=60)

    def pointers(_):
        return [(together.wait(), client.get(str(n)).ptr)[1] for n in range(40)]

    with ThreadPoolExecutor(12) as pool:
        assert len(set(map(tuple, pool.map(pointers, range(12))))) == 1


def test_long_calls_do_not_hold_up_the_session_socket(serve):
    server, client = serve()
    client.put([1], "x", device="cpu")
    copy = slow_copy(client, rows=12288)
    confine_to_one_core(server.pid)  # With many cores, the copies would not be long.
    with ThreadPoolExecutor(6) as pool, bufsrv.connect(server.address) as other:
        calls = [pool.submit(copy) for _ in range(6)]
        answered = 0
        while not any(call.done() for call in calls):
            other.get("x")
            answered += 1
    assert [call.result() for call in calls] == [None] * 6
    assert answered > 50


def test_a_call_sees_the_releases_before_it(serve):
    _, client = serve(memory_limit="8MiB")
    source = client.zeros(3 * MIB, "uint8", "cpu")
    for _ in range(200):
        client.convert(source, device="cpu").close()


def test_the_calls_are_counted(serve):
    server, client = serve(metrics_port=0)
    with pytest.raises(bufsrv.NotFound):
        client.copy("absent", "absent")
    serving = psutil.Process(server.pid)
    (port,) = (each.laddr.port for each in serving.net_connections() if each.status == "LISTEN")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics") as reply:
        assert b'bufsrv_requests_total{code="NOT_FOUND"} 1' in reply.read()


def test_the_daemon_sleeps_after_a_burst(serve):
    server, client = serve()
    source = client.put([1], device="cpu")
    for _ in range(1000):
        client.copy(source, source)
    serving = psutil.Process(server.pid)
    before = sum(serving.cpu_times()[:2])
    time.sleep(1)
    assert sum(serving.cpu_times()[:2]) - before < 0.05


def test_the_daemon_stops_while_calls_come(serve):
    server, client = serve()
    copy = slow_copy(client)
    has_begun = threading.Event()

    def copy_for_ever():
        while True:
            copy()
            has_begun.set()

    with ThreadPoolExecutor(1) as pool:
        calls = pool.submit(copy_for_ever)
        assert has_begun.wait(60)
        server.close()
        assert isinstance(calls.exception(60), bufsrv.Unavailable)
