"""Signals, exceptions and exits: nothing is acknowledged that a program has not finished with."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest
from helpers import MIB, channels, drain, eventually, paused

import bufsrv

SCRIPT = """
import multiprocessing, os, signal, sys, threading, time, bufsrv
def connect():
    return bufsrv.connect(sys.argv[1])
def in_child(method, target):
    child = multiprocessing.get_context(method).Process(target=target)
    child.start()
    child.join()
def in_thread(target):
    thread = threading.Thread(target=target)
    thread.start()
    thread.join()
def terminate(handler):
    signal.signal(signal.SIGTERM, handler)
    signal.raise_signal(signal.SIGTERM)
    time.sleep(60)
def main():
{body}
if __name__ == "__main__":
    {start}
"""
# How main() ends, and whether that leaves a writer's stream whole and a frame finished.
ENDINGS = {
    "pass": (True, True),
    "sys.exit()": (True, True),
    "raise SystemExit(0)": (True, True),
    "terminate(lambda *_: sys.exit(0))": (True, False),
    "terminate(lambda *_: sys.exit(143))": (False, False),
    "raise SystemExit(2)": (False, False),
    "sys.exit('fatal')": (False, False),
    "1 / 0": (False, False),
    "raise KeyboardInterrupt": (False, False),
}
STARTS = ["main()", *(f"in_child({each!r}, main)" for each in ("spawn", "forkserver", "fork"))]


@pytest.fixture
def run(client, tmp_path):
    """Runs a program whose main() has this body. Returns what it has printed as errors."""

    def run_program(body, start="main()"):
        script = tmp_path / "program.py"
        body = textwrap.indent(textwrap.dedent(body), "    ")
        script.write_text(SCRIPT.format(body=body, start=start))
        arguments = [sys.executable, script, client.address]
        return subprocess.run(arguments, stderr=subprocess.PIPE, text=True, timeout=100).stderr

    return run_program


def fill_queue(client, *values, device="cpu", name="q"):
    with client.writer(name, 8, slots=len(values), mode="queue", device=device) as writer:
        for value in values:
            writer.send(value)


def left_in(client, name):
    """What a new reader gets, once the others have gone."""

    def is_unused():
        (channel,) = [each for each in channels(client) if each["name"] == name]
        return not channel["readers"] and all(w["state"] != "open" for w in channel["writers"])

    eventually(is_unused)
    return drain(client.reader(name))


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_programs_ending_settles_its_writers_and_its_frames(client, run, start, ending):
    fill_queue(client, 1, 2)
    body = f"""
        global kept
        client = connect()
        kept = client.writer("global", 8, device="cpu")
        writer = client.writer("local", 8, device="cpu")
        kept.send(1), writer.send(1)
        frame = client.reader("q").recv()
        view = frame.numpy()
        {ending}
    """
    run(body, start)
    is_whole, is_finished = ENDINGS[ending]
    for name in ("global", "local"):
        assert left_in(client, name) == [1, "end" if is_whole else "lost"]
    assert left_in(client, "q") == ([2, "end"] if is_finished else [1, 2, "end"])


@pytest.mark.parametrize("ending", ["pass", "sys.exit()", "1 / 0"])
def test_an_uncaught_exception_in_a_thread_fails_what_that_thread_had(client, run, ending):
    fill_queue(client, 1, 2)
    body = f"""
        writer, frame = connect().writer("c", 8, device="cpu"), connect().reader("q").recv()
        writer.send(1)
        {ending}
    """
    run(body, "in_thread(main)")
    fails = ending == "1 / 0"
    assert left_in(client, "c") == [1, "lost" if fails else "end"]
    assert left_in(client, "q") == [1] * fails + [2, "end"]


def test_a_with_block_that_never_ends_leaves_its_stream_cut(client, run):
    body = """
        with connect().writer("c", 8, device="cpu") as writer:
            writer.send(1)
            sent.set()
            time.sleep(100)
    """
    run(
        body,
        "sent = threading.Event(); threading.Thread(target=main, daemon=True).start(); sent.wait()",
    )
    assert left_in(client, "c") == [1, "lost"]


@pytest.mark.parametrize(
    ("ending", "event"), [("pass", "end"), ("1 / 0", "lost"), ("sys.exit(1)", "lost")]
)
def test_clean_up_at_exit_does_not_hide_a_failure(client, run, ending, event):
    body = f"""
        import atexit
        global owner, other
        class Owner:
            def __del__(self):
                self.writer.close()
        owner, first, second = Owner(), connect(), connect()
        writer = first.writer("writer", 8, device="cpu")
        other = second.writer("client", 8, device="cpu")
        owner.writer = first.writer("finalizer", 8, device="cpu")
        writer.send(1), other.send(1), owner.writer.send(1)
        atexit.register(writer.close), atexit.register(second.close)
        {ending}
    """
    assert "ignored" not in run(body)
    assert [left_in(client, name) for name in ("writer", "client", "finalizer")] == [[1, event]] * 3


WORKERS = [
    "for frame in connect().reader('q'): 1 / 0",
    "for index, frame in enumerate(connect().reader('q')): 1 / 0",
    "with connect() as client:\n for frame in client.reader('q'): 1 / 0",
    "with connect().reader('q') as reader, reader.recv(): 1 / 0",
    "reader = connect().reader('q'); [reader.recv(), 1 / 0]",
    "for frame in connect().reader('q'):\n with frame: view = frame.numpy(); 1 / 0",
]


@pytest.mark.parametrize("worker", WORKERS)
def test_a_frame_goes_back_even_if_the_exception_is_caught(client, run, device, worker):
    fill_queue(client, 1, 2, device=device)
    assert run(f"try:\n{textwrap.indent(worker, ' ')}\nexcept ZeroDivisionError: pass") == ""
    assert left_in(client, "q") == [1, 2, "end"]


@pytest.mark.parametrize(("ending", "left"), [("1 / 0", [1, 2, "end"]), ("break", [2, "end"])])
def test_a_frame_that_a_generator_has_yielded_ends_as_its_consumer_does(client, run, ending, left):
    fill_queue(client, 1, 2)
    body = f"""
        def frames():
            for frame in connect().reader("q"):
                with frame:
                    yield frame
        for frame in frames():
            {ending}
    """
    run(body)
    assert left_in(client, "q") == left


def test_a_frame_that_went_back_keeps_its_views_and_its_slot_goes_on(client, device):
    writer = client.writer("q", 8, slots=1, mode="queue", device=device)
    reader = client.reader("q")
    writer.send({"x": 1})
    with contextlib.suppress(ZeroDivisionError), reader.recv() as frame:
        view = frame["x"].torch()
        raise ZeroDivisionError
    with reader.recv(timeout=0) as frame:
        assert (frame.redelivered, frame["x"].numpy()) == (True, 1)
    writer.send(2, timeout=20)
    assert (view.item(), drain(reader)) == (1, [2])


def test_a_program_that_skips_bad_frames_comes_to_an_end(client):
    fill_queue(client, 1, 0, 2)
    reader, tried = client.reader("q"), []
    for frame in reader:
        with contextlib.suppress(ZeroDivisionError), frame:
            tried.append(int(frame.numpy()))
            1 / tried[-1]
    assert (tried, reader.dropped) == ([1] + [0] * 20 + [2], 1)


@pytest.mark.parametrize("mode", ["broadcast", "queue"])
def test_an_interrupted_recv_takes_nothing(client, spawn, mode):
    code = """
        import random, signal
        class Interrupt(Exception): pass
        armed = False
        def interrupt(*_):
            if armed:
                raise Interrupt
        signal.signal(signal.SIGALRM, interrupt)
        reader, rng, got, interrupts = client.reader("c"), random.Random(0), [], 0
        send(0)
        while got.count("end") < 20:
            frame = None
            try:
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-5))
                    frame = reader.recv()
                finally:
                    armed = False
                got.append(int(frame.numpy()))
            except Interrupt:
                interrupts += 1
            except bufsrv.EndOfStream:
                got.append("end")
        send((got, interrupts))
    """
    child = spawn(client.address, code)
    for epoch in range(20):
        with client.writer("c", 8, slots=64, mode=mode, device="cpu") as writer:
            if epoch == 0:
                child.receive()
            for value in range(200):
                writer.send(value, timeout=60)
    got, interrupts = child.result()
    assert got == [*range(200), "end"] * 20
    assert interrupts > 100


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_a_waiting_worker_loses_no_frame(client, spawn, number):
    code = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        for frame in send(0) or client.reader("q"):
            with frame:
                send(frame.sequence)
    """
    with client.writer("q", 8, mode="queue", device="cpu") as writer:
        worker = spawn(client.address, code)
        worker.receive()
        writer.send(0)
        assert worker.receive() == 0
        eventually(lambda: channels(client)[0]["readers"][0]["held"] == 0)
        os.kill(worker.pid, number)
        writer.send(1)
        worker.process.wait(60)
    assert left_in(client, "q") == [1, "end"]


def test_a_signals_exit_is_not_swallowed_while_a_frame_is_dropped(client, spawn):
    code = """
        import signal
        from bufsrv import _endings
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        _endings.drop_is_failure = lambda *_: signal.raise_signal(signal.SIGTERM) or time.sleep(0)
        try:
            [client.reader("q").recv(), 1 / 0]
        except ZeroDivisionError:
            for _ in range(1000):
                time.sleep(0.01)
    """
    fill_queue(client, 1)
    assert spawn(client.address, code).process.wait(60) == 143


@pytest.mark.parametrize(
    ("ending", "event"), [("pass", "EndOfStream"), ("sys.exit(1)", "WriterLost")]
)
@pytest.mark.parametrize("scope", ["global writer", "pass"])
def test_an_exit_that_waits_for_its_own_reader_ends(run, scope, ending, event):
    body = f"""
        {scope}
        writer = connect().writer("c", 8, device="cpu")
        reader = "import bufsrv, sys; bufsrv.connect(sys.argv[1]).reader('c').recv()"
        child = subprocess.Popen([sys.executable, "-c", reader, sys.argv[1]])
        children.append(child)
        writer.wait_readers(1)
        {ending}
    """
    # The handler is older than bufsrv's, as that of multiprocessing may be.
    start = (
        "import atexit, subprocess; children = []; from bufsrv._endings import _expect_exit;"
        " atexit.register(lambda: children[0].wait()); atexit.register(_expect_exit); main()"
    )
    assert f"bufsrv.{event}" in run(body, start)


def test_an_exit_is_quiet_while_daemon_threads_wait(run):
    body = """
        global writer
        writer, reader = connect().writer("c", 8, device="cpu"), connect().reader("c")
        for call, *arguments in [(reader.recv,), (writer.wait_readers, 2)]:
            threading.Thread(target=call, args=arguments, daemon=True).start()
        time.sleep(0.1)
    """
    assert run(body) == ""


def test_a_writer_that_fails_to_attach_leaves_the_epochs_apart(serve, spawn):
    server, client = serve(memory_limit="1GiB")
    code = """
        import psutil, resource
        client.writer("warm", 8, device="cpu").close()
        limit = psutil.Process().memory_info().vms + (100 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))  # so that it cannot map its slot
        send(0)
        while True:
            try:
                client.writer("c", 400 << 20, slots=1, device="cpu")
                os._exit(9)
            except bufsrv.OutOfMemory:
                pass
    """
    rng, reader = random.Random(0), None
    failer = spawn(server.address, code)
    failer.receive()
    for epoch in range(100):
        with client.writer("c", 8, device="cpu") as writer:
            reader = reader or client.reader("c")
            writer.send(epoch)
            time.sleep(rng.uniform(0, 0.002))
        assert drain(reader) == [epoch, "end"]
    assert failer.process.poll() is None


def test_an_interrupted_attach_leaves_the_stream_as_it_was(serve):
    server, client = serve()
    with client.writer("c", 8, device="cpu") as writer:
        writer.send(1)
    for attach in (lambda: client.writer("c", 8, device="cpu"), lambda: client.reader("c")):
        with paused(server.pid):
            # The daemon answers before the call next looks for a signal.
            resume = threading.Timer(
                0.11,
                lambda: (os.kill(os.getpid(), signal.SIGINT), os.kill(server.pid, signal.SIGCONT)),
            )
            resume.start()
            with pytest.raises(KeyboardInterrupt):
                attach()
            resume.join()
    assert left_in(client, "c") == [1, "end"]


def test_an_interrupted_copy_keeps_its_loan_until_the_daemon_has_finished(serve, device):
    server, client = serve()
    source = client.put([7] * 1024, device=device)
    writer, reader = client.writer("c", MIB, slots=1, device=device), client.reader("c")
    client.copy(source, source)

    def interrupted_copy(loan):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            client.copy(source, loan)

    with paused(server.pid):
        with (
            pytest.raises(bufsrv.InvalidArgument, match="yet to finish a copy"),
            writer.loan(1024, "int64") as loan,
        ):
            interrupted_copy(loan)
        with pytest.raises(bufsrv.Timeout, match="this writer's views"):
            writer.send([8] * 1024, timeout=0.1)
    writer.send([8] * 1024, timeout=20)
    assert drain(reader) == [[8] * 1024]
