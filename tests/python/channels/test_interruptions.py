"""A call that a signal interrupts, or that fails half way, leaves its channel as it was."""

import os
import random
import signal
import threading
import time

import pytest
from helpers import MIB, channels, drain, eventually, paused
from queues import left_in

import bufsrv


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
