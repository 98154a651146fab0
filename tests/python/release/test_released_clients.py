"""Clients of the released commit work with today's daemon, and beside today's clients."""

import os
import pickle
import subprocess
import textwrap

import numpy as np
import pytest
from helpers import drain, eventually
from released import ENVIRONMENT, PROGRAM, RELEASED, needs_release

import bufsrv

pytestmark = needs_release

MODES = ["broadcast", "queue", "latest"]


@pytest.fixture
def client(serve):
    """Of a daemon of the test's own, since some tests count its buffers."""
    return serve()[1]


@pytest.fixture
def old(client, spawn, device):
    """Runs code in a process with the released package, where `device` is the test's."""

    def start(code):
        prelude = f"import numpy as np; send(bufsrv.__file__); device = {device!r}\n"
        child = spawn(client.address, prelude + textwrap.dedent(code), env=ENVIRONMENT)
        assert child.receive().startswith(str(RELEASED))
        return child

    return start


def test_buffers_pass_each_way(client, old, device):
    client.put([[1, 2], [3, 4]], "new", device=device, metadata={"by": "new"})
    child = old("""
        new = client.get("new")
        client.convert(new.permute(1, 0), "float32", scale=2, name="converted")
        client.stack([new, "new"], name="stacked")
        client.copy(new[0], new[1])
        client.zeros(3, "int16", device).publish("zeros", {"by": "old"})
        client.put([5], "durable", device=device, durable=True)
        send((new.metadata, [item.name for item in client.list()], client.stats().buffers))
        send(client.get("later", timeout=60).numpy().tolist())
        client.delete("later")
    """)
    assert child.receive() == (
        {"by": "new"},
        ["converted", "durable", "new", "stacked", "zeros"],
        5,
    )
    client.put([6], "later", device=device)
    assert child.result() == [6]
    assert {item.name: client.get(item.name).numpy().tolist() for item in client.list()} == {
        "converted": [[2, 6], [4, 8]],
        "durable": [5],
        "new": [[1, 2], [1, 2]],
        "stacked": [[[1, 2], [3, 4]]] * 2,
        "zeros": [0, 0, 0],
    }
    assert client.get("zeros").metadata == {"by": "old"}
    assert client.get("durable").durable


def test_an_old_client_is_refused_what_it_would_map_writable(client, old, device):
    buffer = client.put([1], "x", device=device, readonly=True)
    child = old("""
        uses = lambda: client.get("x"), lambda: receive().numpy(), lambda: client.copy("x", "x")
        for use in uses:
            try:
                use()
            except bufsrv.InvalidArgument as error:
                send(str(error))
        send(client.convert("x").numpy().tolist())
    """)
    child.send(buffer)
    for _ in range(3):
        assert "read-only" in child.receive()
    assert child.result() == [1]


def test_an_old_client_lists_a_dtype_that_it_does_not_know_as_bytes(client, old, device):
    client.zeros(3, "float8_e8m0fnu", device).publish("x")
    assert client.list()[0].dtype == "float8_e8m0fnu"
    assert old("send(client.list()[0].dtype)").result() == "uint8"


def test_an_old_daemon_is_not_asked_for_what_it_would_ignore(serve, monkeypatch):
    monkeypatch.setattr("bufsrv._server.PROGRAM", PROGRAM)
    _, client = serve()
    client.put([1], "x", device="cpu")
    for call in (
        lambda: client.put([1], "y", device="cpu", readonly=True),
        lambda: client.convert("x", name="y", readonly=True),
        lambda: client.evict("x"),
    ):
        with pytest.raises(bufsrv.Unavailable, match="too old"):
            call()
    assert [item.name for item in client.list()] == ["x"]


def test_an_old_client_gets_the_same_errors_and_gives_memory_back(client, old):
    child = old("""
        def failure(call):
            try:
                call()
            except bufsrv.Error as error:
                return type(error).__name__
        client.empty(1 << 20, "uint8", device)
        send([
            failure(lambda: client.get("absent")),
            failure(lambda: client.get("absent", timeout=0.01)),
            failure(lambda: client.empty(1 << 50, "uint8", device)),
            failure(lambda: client.reader("absent", timeout=0)),
        ])
        receive()
    """)
    assert child.receive() == ["NotFound", "Timeout", "OutOfMemory", "Timeout"]
    # It is still running, so it has answered the daemon's request to unmap.
    eventually(lambda: client.stats().reserved_bytes == 0)
    child.send()
    child.finish()


def test_references_pass_each_way(client, old, device):
    child = old("""
        view, bundle = pickle.loads(receive())
        seen = view.numpy().tolist(), bundle["a"].numpy().tolist()
        made = client.put([7, 8, 9], device=device)[::2], client.put({"b": [4]}, device=device)
        send((seen, pickle.dumps(made)))
    """)
    made = client.put([1, 2, 3], device=device)[1:], client.put({"a": [5]}, device=device)
    child.send(pickle.dumps(made))
    del made
    seen, references = child.result()
    view, bundle = pickle.loads(references)
    assert seen == ([2, 3], [5])
    assert (view.numpy().tolist(), bundle["b"].numpy().tolist()) == ([7, 9], [4])


@pytest.mark.parametrize("count", [3, 3000], ids=["table in the reply", "table in pages"])
def test_bundles_pass_each_way(client, old, device, count):
    arrays = {f"key {index}": np.full(2, index) for index in range(count)}
    client.put(arrays | {"tied": arrays["key 0"]}, "new", device=device)
    child = old("""
        new = client.get("new")
        client.put(dict(new.items()), "old")
        send(new["tied"].ptr == new["key 0"].ptr)
    """)
    assert child.result()
    back = client.get("old")
    assert back["tied"].ptr == back["key 0"].ptr
    np.testing.assert_equal(back.numpy(), arrays | {"tied": arrays["key 0"]})


@pytest.mark.parametrize("mode", MODES)
def test_an_old_writer_feeds_a_new_reader(client, old, mode):
    child = old(f"""
        with client.writer("c", 64, slots=2, mode={mode!r}, device=device) as writer:
            for value in range(10):
                writer.send({{"x": [value]}}, metadata={{"n": str(value)}})
                receive()
    """)
    with client.reader("c", timeout=60) as reader:
        for value in range(10):
            with reader.recv(timeout=60) as frame:
                assert (frame.sequence, frame.metadata) == (value, {"n": str(value)})
                assert frame["x"].numpy().tolist() == [value]
            child.send()
        child.finish()
        assert drain(reader) == ["end"]


@pytest.mark.parametrize("mode", MODES)
def test_a_new_writer_feeds_an_old_reader(client, old, device, mode):
    child = old("""
        for frame in client.reader("c"):
            send((frame.sequence, frame.numpy().tolist()))
            del frame
        send("end")
    """)
    with client.writer("c", 64, slots=2, mode=mode, device=device) as writer:
        for value in range(10):
            writer.send([value], timeout=60)
            assert child.receive() == (value, [value])
    assert child.result() == "end"


def test_the_death_of_an_old_endpoint_is_repaired(client, old, device):
    child = old("""
        writer = client.writer("c", 8, mode="queue", device=device)
        writer.send([1])
        reader = client.reader("c")
        held = reader.recv()
        send(None)
        receive()
    """)
    child.receive()
    with client.reader("c") as reader:
        child.kill()
        with reader.recv(timeout=60) as frame:
            assert (frame.redelivered, frame.numpy().tolist()) == (True, [1])
        with pytest.raises(bufsrv.WriterLost):
            reader.recv(timeout=60)


def test_the_old_cpp_examples_run(client):
    environment = os.environ | {"BUFSRV_ADDRESS": client.address}
    subprocess.run([RELEASED / "bin/hello"], env=environment, check=True, timeout=60)
    assert client.get("scaled").numpy()[1, 2] == pytest.approx(1)
    with subprocess.Popen([RELEASED / "bin/camera"], env=environment) as camera:
        with client.reader("camera", timeout=60) as reader:
            assert [int(frame.metadata["number"]) for frame in reader] == list(range(300))
        assert camera.wait(60) == 0


def test_the_old_commands_run(client, tmp_path):
    def old_command(*arguments):
        words = [PROGRAM, *arguments, "--address", client.address]
        return subprocess.check_output(words, text=True, timeout=60)

    np.save(tmp_path / "in.npy", np.arange(4))
    old_command("put", "my-array", tmp_path / "in.npy")
    old_command("get", "my-array", tmp_path / "out.npy")
    assert np.load(tmp_path / "out.npy").tolist() == [0, 1, 2, 3]
    for arguments in (["ls"], ["stat", "my-array"], ["top"]):
        assert "my-array" in old_command(*arguments)
    old_command("rm", "my-array")
    assert client.list() == []
    old_command("stop")
    with pytest.raises(bufsrv.Unavailable):
        client.list()
