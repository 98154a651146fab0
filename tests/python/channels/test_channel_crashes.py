"""Channels whose peers are killed, paused, forked or exit."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import EFFORT, MIB, ROOT, channels, drain, eventually, pause, paused

import bufsrv


@pytest.mark.timeout(170 * max(EFFORT, 1))
@pytest.mark.parametrize("mode", ["broadcast", "queue", "latest"])
def test_random_kills_tear_nothing_lose_nothing_and_leak_nothing(serve, device, mode):
    server, client = serve(pool_ttl="100ms")
    client.zeros(1, "int8", device).close()  # A CUDA context has descriptors of its own.
    eventually(lambda: client.stats().reserved_bytes == 0)
    daemon = psutil.Process(server.pid)
    descriptors = daemon.num_fds()
    storm = [
        sys.executable,
        ROOT / "tests/python/support/crash_storm.py",
        server.address,
        device,
        mode,
    ]
    endings = 40 if device == "cpu" else 20  # On a GPU, each new peer makes a context.
    subprocess.run([*storm, str(round(endings * EFFORT)), "1"], check=True)
    eventually(lambda: client.stats().reserved_bytes == 0 and daemon.num_fds() <= descriptors)
    assert channels(client) == []


def test_a_killed_writer_is_lost_after_its_finished_frames(client, device, spawn):
    code = f"""
        writer = client.writer("c", 8, device="{device}")
        writer.send(1)
        with writer.loan((), "int64"):
            send(0)
            receive()
    """
    child = spawn(client.address, code)
    child.receive()
    reader = client.reader("c")
    assert next(reader).numpy() == 1
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(reader.recv)
        child.kill()
        with pytest.raises(bufsrv.WriterLost, match=f"pid {child.pid}"):
            waiting.result()
    with client.writer("c", 8, device=device) as writer:
        writer.send(2)
    assert [frame.numpy() for frame in reader] == [2]


HOLDER = "reader = client.reader('c'); frame = reader.recv(); send(frame.ptr); receive()"


def test_a_killed_readers_frame_goes_to_another_in_the_queue(client, device, spawn):
    writer = client.writer("c", 8, mode="queue", device=device)
    writer.send(1)
    child = spawn(client.address, HOLDER)
    child.receive()
    writer.close()
    reader = client.reader("c")
    assert drain(reader) == []
    child.kill()
    frame = reader.recv(timeout=20)
    assert (frame.numpy(), frame.sequence, frame.redelivered) == (1, 0, True)


@pytest.mark.parametrize("mode", ["broadcast", "latest"])
def test_a_killed_readers_slot_is_replaced_even_at_the_memory_limit(serve, device, spawn, mode):
    server, client = serve(memory_limit="4MiB")
    writer = client.writer("c", 3 * MIB, slots=1, mode=mode, device=device)
    writer.send(1)
    child = spawn(server.address, HOLDER)
    child.receive()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(writer.send, 2)
        child.kill()
        waiting.result()
    assert drain(client.reader("c")) == [2]
    assert client.stats().retired_bytes == 0


def test_a_paused_reader_loses_nothing_and_is_named(client, device, spawn):
    writer = client.writer("c", 8, slots=2, device=device)
    child = spawn(
        client.address, "r = client.reader('c'); send(0); send([int(f.numpy()) for f in r])"
    )
    child.receive()
    pause(child.pid)
    writer.send(0)
    writer.send(1)
    with pytest.raises(bufsrv.Timeout, match=f"pid {child.pid} holds 0 and has 2 to read"):
        writer.send(2, timeout=0.5)
    os.kill(child.pid, signal.SIGCONT)
    writer.send(2)
    writer.close()
    assert child.result() == [0, 1, 2]


@pytest.mark.parametrize("mode", ["broadcast", "queue", "latest"])
def test_frames_flow_while_the_daemon_is_paused(serve, device, mode):
    server, client = serve()
    writer, reader = client.writer("c", 8, slots=2, mode=mode, device=device), client.reader("c")
    pause(server.pid)
    try:
        for value in range(1000):
            writer.send(value)
            assert reader.recv().numpy() == value
    finally:
        os.kill(server.pid, signal.SIGCONT)


def test_a_failed_readers_frame_returns_though_dropped_before_the_daemon_hears(serve, device):
    server, client = serve()
    writer = client.writer("c", 8, mode="queue", device=device)
    failing, other = client.reader("c"), client.reader("c")
    writer.send(7)
    frame = failing.recv()
    with paused(server.pid):
        with pytest.raises(RuntimeError), failing:
            raise RuntimeError
        del frame
    again = other.recv(timeout=10)
    assert again.redelivered
    assert again.numpy() == 7


EXITS = {
    "pass": "lost",
    "del writer": "lost",
    "writer.close()": "end",
    "with writer: sys.exit()": "end",
    "with writer: sys.exit(3)": "lost",
    "raise RuntimeError": "lost",
    "os._exit(0)": "lost",
}


@pytest.mark.parametrize("ending", EXITS)
def test_how_a_program_ends_decides_how_its_stream_does(client, device, spawn, ending):
    code = f"writer = client.writer('c', 8, device='{device}')\nwriter.send(1)\n{ending}"
    spawn(client.address, code).process.wait(120)
    eventually(lambda: channels(client)[0]["writers"][0]["state"] != "open")
    assert drain(client.reader("c")) == [1, EXITS[ending]]


def test_a_program_exits_while_its_threads_wait(client, spawn):
    code = """
        import threading
        writer, reader = client.writer("c", 8, device="cpu"), client.reader("c")
        def wait(call):
            try:
                call()
            except bufsrv.Error:
                pass
        for call in (reader.recv, lambda: writer.wait_readers(2), lambda: client.reader("d")):
            threading.Thread(target=wait, args=(call,), daemon=True).start()
        time.sleep(0.1)
    """
    spawn(client.address, code).finish()
    eventually(lambda: channels(client) == [])


def test_a_forked_child_neither_releases_nor_ends_anything(client, device, spawn):
    code = f"""
        writer = client.writer("c", 8, slots=1, mode="queue", device="{device}")
        reader = client.reader("c")
        writer.send(1)
        frame = reader.recv()
        if os.fork() == 0:
            refused = 0
            for use in (reader.recv, frame.numpy, lambda: writer.send(2)):
                try:
                    use()
                except bufsrv.Unavailable:
                    refused += 1
            send(refused)
            del frame, use
            writer.close()
            sys.exit()
        assert os.wait()[1] == 0
        try:
            writer.send(2, timeout=0.1)
        except bufsrv.Timeout:
            send((int(frame.numpy()), reader.wait(0)))
    """
    child = spawn(client.address, code)
    assert child.receive() == (2 if device == "cpu" else 3)  # A host frame stays readable.
    assert child.result() == (1, False)


def test_a_new_endpoint_works_after_the_daemon_has_restarted(serve, folder, device):
    server, client = serve(folder)
    old = client.writer("c", 8, device=device)
    server.close()
    serve(folder)
    with pytest.raises(bufsrv.Unavailable):
        eventually(lambda: old.send(1, timeout=5))
    with client.writer("c", 8, device=device) as writer:
        writer.send(2)
    old.close()
    assert drain(client.reader("c")) == [2, "end"]
