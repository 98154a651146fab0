"""How a program's ending settles its streams and its frames: well only if the program says so."""

import contextlib
import gc
import subprocess
import sys
import textwrap

import pytest
from helpers import drain
from queues import fill_queue, left_in

import bufsrv

SCRIPT = """
import atexit, contextlib, multiprocessing, os, signal, sys, threading, time, bufsrv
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
# How a block ends, and whether that leaves a writer's stream whole and a frame finished.
ENDINGS = {
    "pass": (True, True),
    "raise StopIteration": (True, True),
    "raise bufsrv.EndOfStream": (True, True),
    "sys.exit()": (True, False),
    "terminate(lambda *_: sys.exit(0))": (True, False),
    "terminate(lambda *_: sys.exit(143))": (False, False),
    "sys.exit('fatal')": (False, False),
    "1 / 0": (False, False),
    "raise KeyboardInterrupt": (False, False),
    "raise GeneratorExit": (False, False),
    "raise bufsrv.Timeout": (False, False),
    "os._exit(0)": (False, False),
}
STARTS = ["main()", "in_thread(main)"]
STARTS += [f"in_child({each!r}, main)" for each in ("spawn", "forkserver", "fork")]


@pytest.fixture
def run(client, tmp_path):
    """Runs a program whose main() has this body. Returns what it has printed as errors."""

    def run_program(body, start="main()"):
        script = tmp_path / "program.py"
        body = textwrap.indent(textwrap.dedent(body), "    ")
        script.write_text(SCRIPT.format(body=body, start=start))
        arguments = [sys.executable, "-Wdefault", script, client.address]
        return subprocess.run(arguments, stderr=subprocess.PIPE, text=True, timeout=100).stderr

    return run_program


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_way_to_close_goes_by_the_exception(client, run, ending):
    queues = ["with frame", "finally frame", "with reader", "finally reader", "finally client"]
    streams = ["with", "finally", "closing", "with client", "closed client"]
    for name in queues:
        fill_queue(client, 1, 2, name=name)
    body = f"""
        def writer(client, name):
            opened = client.writer(name, 8, device="cpu")
            opened.send(1)
            return opened
        client, closed = connect(), connect()
        last, kept = writer(client, "finally"), writer(closed, "closed client")
        frame = client.reader("finally frame").recv()
        readers = [client.reader("finally reader"), closed.reader("finally client")]
        for each in readers:
            each.recv()
        try:
            with (
                writer(client, "with"),
                contextlib.closing(writer(client, "closing")),
                connect() as other,
                client.reader("with frame").recv(),
                client.reader("with reader") as reader,
            ):
                reader.recv()
                also = writer(other, "with client")
                {ending}
        finally:
            last.close(), frame.close(), readers[0].close(), closed.close()
    """
    run(body)
    is_whole, is_finished = ENDINGS[ending]
    for name in streams:
        assert left_in(client, name) == [1, "end" if is_whole else "lost"], name
    for name in queues:
        assert left_in(client, name) == ([2, "end"] if is_finished else [2, 1, "end"]), name


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("ending", ["pass", "sys.exit()", "1 / 0"])
def test_what_a_program_never_closes_is_lost_or_returns(client, run, start, ending):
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
    errors = run(body, start)
    assert ending != "pass" or "ResourceWarning: unclosed <bufsrv.Writer of 'local'>" in errors
    assert [left_in(client, name) for name in ("global", "local")] == [[1, "lost"]] * 2
    assert left_in(client, "q") == [2, 1, "end"]


def test_a_dropped_writer_warns_and_a_closed_one_does_not(client, recwarn):
    client.writer("closed", 8, device="cpu").close()
    client.writer("dropped", 8, device="cpu").send(1)
    gc.collect()
    (warning,) = [each for each in recwarn if "'closed'" in str(each) or "'dropped'" in str(each)]
    assert (warning.category, warning.filename) == (ResourceWarning, __file__)
    assert left_in(client, "dropped") == [1, "lost"]


def test_the_library_wraps_none_of_pythons_functions(run):
    body = """
        def functions():
            return sys.exit, os._exit, threading.excepthook, sys.excepthook
        before = functions()
        with connect() as client, client.writer("c", 8, device="cpu"), client.reader("c"):
            assert functions() == before
    """
    assert run(body, "in_child('fork', main); main()") == ""


@pytest.mark.parametrize("failed", [False, True])
@pytest.mark.parametrize("in_handler", [False, True])
def test_close_does_as_it_is_told(client, failed, in_handler):
    fill_queue(client, 1, 2)
    writer, reader = client.writer("c", 8, device="cpu"), client.reader("q")
    writer.send(1)
    frame = reader.recv()
    with contextlib.suppress(RuntimeError):
        try:
            if in_handler:
                raise RuntimeError
        finally:
            writer.close(failed=failed)
            frame.close(failed=failed)
    assert left_in(client, "c") == [1, "lost" if failed else "end"]
    assert drain(reader) == [2, *[1] * failed, "end"]


def test_a_failure_from_before_the_opening_does_not_count(client):
    fill_queue(client, 1, 2)
    reader = client.reader("q")
    try:
        raise OSError
    except OSError:
        try:
            raise RuntimeError
        except RuntimeError:
            writer, frame = client.writer("c", 8, device="cpu"), reader.recv()
        writer.send(1)
        writer.close()
        frame.close()
        with pytest.raises(KeyError), reader.recv():
            raise KeyError from None
    assert left_in(client, "c") == [1, "end"]
    assert drain(reader) == [2, "end"]


@pytest.mark.parametrize("is_own", [False, True])
def test_only_a_readers_own_timeout_is_no_failure(client, is_own):
    with client.writer("q", 8, mode="queue") as jobs, client.writer("idle", 8):
        jobs.send(1), jobs.send(2)
        idle = client.reader("idle")
        with contextlib.suppress(bufsrv.Timeout), client.reader("q") as reader:
            first, second = reader.recv(), reader.recv()
            try:
                (reader if is_own else idle).recv(timeout=0)
            finally:
                first.close()
        del second
    assert left_in(client, "q") == ([] if is_own else [1, 2, "end"])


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


@pytest.mark.parametrize(("ending", "event"), [("pass", "end"), ("1 / 0", "lost")])
def test_clean_up_at_exit_does_not_hide_a_failure(client, run, ending, event):
    body = f"""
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


@pytest.mark.parametrize(
    ("ending", "left"), [("pass", []), ("sys.exit(1)", []), ("1 / 0", [1, 2, "end"])]
)
@pytest.mark.parametrize(
    "take",
    [
        "frames = list(connect().reader('q'))",
        "with connect().reader('q') as reader: frames = [reader.recv(), reader.recv()]",
    ],
)
def test_frames_kept_past_the_end_are_acknowledged_unless_the_program_crashes(
    client, run, take, ending, left
):
    fill_queue(client, 1, 2)
    run(f"global frames\n{take}\n{ending}")
    assert left_in(client, "q") == left


def test_frames_that_an_exception_drops_return_even_past_the_end(client, run):
    fill_queue(client, 1, 2)
    assert "TypeError" in run("sum(list(connect().reader('q')))")
    assert sorted(left_in(client, "q")[:-1]) == [1, 2]


@pytest.mark.parametrize("ending", ["pass", "1 / 0"])
def test_an_exit_does_not_wait_for_a_child_that_waits_for_it(client, run, ending):
    fill_queue(client, 1)
    body = f"""
        global writer, frame
        def read():
            with connect().reader("q") as reader:
                print([each.deliveries for each in reader], file=sys.stderr)
            list(connect().reader("c"))
        writer, frame = connect().writer("c", 8, device="cpu"), connect().reader("q").recv()
        writer.send(1)
        multiprocessing.get_context("fork").Process(target=read).start()
        {ending}
    """
    errors = run(body)
    assert "[2]" in errors
    assert "bufsrv.WriterLost" in errors
    assert "unclosed <bufsrv.Writer of 'c'>" in errors


def test_an_exit_is_quiet_while_daemon_threads_wait(run):
    body = """
        global writer
        writer, reader = connect().writer("c", 8, device="cpu"), connect().reader("c")
        for call, *arguments in [(reader.recv,), (writer.wait_readers, 2)]:
            threading.Thread(target=call, args=arguments, daemon=True).start()
        time.sleep(0.1)
    """
    assert all("ResourceWarning" in line for line in run(body).splitlines())
