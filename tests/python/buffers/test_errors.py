"""Every refusal: its class, and that its message names the cause."""

import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import GPU_COUNT, MIB, assert_buffers_left, pause

import bufsrv


@pytest.mark.parametrize(
    ("error", "builtin"),
    [
        (bufsrv.NotFound, KeyError),
        (bufsrv.InvalidArgument, ValueError),
        (bufsrv.OutOfMemory, MemoryError),
        (bufsrv.Timeout, TimeoutError),
        (bufsrv.Unavailable, ConnectionError),
        (bufsrv.PermissionDenied, PermissionError),
        (bufsrv.EndOfStream, EOFError),
        (bufsrv.WriterLost, ConnectionError),
    ],
)
def test_errors_are_also_builtin_ones_and_pickle(error, builtin):
    copy = pickle.loads(pickle.dumps(error("why")))
    assert (type(copy), str(copy)) == (error, "why")
    assert isinstance(copy, bufsrv.Error)
    assert isinstance(copy, builtin)


@pytest.mark.parametrize("call", ["get", "delete", "convert"])
def test_an_absent_name_is_not_found(client, call):
    with pytest.raises(bufsrv.NotFound, match=f"^{call}: nothing is named 'absent'"):
        getattr(client, call)("absent")


def test_waits_time_out(client):
    version = client.put([1], "x", device="cpu").version
    with pytest.raises(bufsrv.Timeout, match=r"'absent' .* within 20ms"):
        client.get("absent", timeout=0.02)
    with pytest.raises(bufsrv.Timeout, match=f"above {version}"):
        client.get("x", newer_than=version)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda c: c.empty((-1, 2), "uint8"), r"\(-1, 2\) has a negative size"),
        (lambda c: c.empty((1,) * 17, "uint8"), "17 dimensions and the limit is 16"),
        (lambda c: c.empty((2**40, 2**40), "uint8"), "overflows"),
        (lambda c: c.empty((0, 2**62, 2**62), "uint8"), "overflows"),
        (lambda c: c.empty(2**70, "uint8"), "at most 64 bits"),
        (lambda c: c.empty((1.5,), "uint8"), "a size must be an integer"),
        (lambda c: c.empty(None, "uint8"), "a size must be an integer"),
        (lambda c: c.empty(1, "float31"), "'float31' is not supported; use one of bool"),
        (lambda c: c.empty(1, None), "a shape and a dtype"),
        (lambda c: c.empty(1, np.dtype(">f4")), "big-endian"),
        (lambda c: c.empty(1, np.floating), "not a dtype"),
        (lambda c: c.empty(1, np.longdouble), "not supported"),
        (lambda c: c.empty(1, "uint8", "tpu"), "'tpu' is unknown"),
        (lambda c: c.empty(1, "uint8", "cuda:-1"), "is unknown"),
        (lambda c: c.empty(1, "uint8", timeout=-1), "0 or more"),
        (lambda c: c.get("x", timeout=float("nan")), "timeout must be a number"),
        (lambda c: c.get("x", timeout="1"), "timeout must be a number"),
        (lambda c: c.get("x", newer_than="1"), "newer_than"),
        (lambda c: c.put([1], metadata={"k": 1}), "a metadata value must be a str"),
        (lambda c: c.put([1], metadata=["k"]), "a dict"),
        (lambda c: c.put([1], "x", metadata={"k": "v" * (4 << 20)}), "4194305 bytes"),
        (lambda c: c.put([1], stream="default"), "must be a CUDA stream"),
        (lambda c: c.put([1], stream=-1), "must be a CUDA stream"),
        (lambda c: c.put([[1], [2, 3]]), "ragged"),
        (lambda c: c.put([1, [2]]), "ragged"),
        (lambda c: c.put(["a"]), "holds a str"),
        (lambda c: c.put([2**64]), "does not fit"),
        (lambda c: c.put("text"), "not an array"),
        (lambda c: c.put(np.array(["a"])), "not supported"),
        (lambda c: c.put(np.array([None])), "not supported"),
        (lambda c: c.put([1j], dtype="float32"), "imaginary"),
        (lambda c: c.put([1], device="cpu").ipc_handle(), "only GPU memory"),
        (lambda c: pickle.dumps(c), "send its address"),
        (lambda c: pickle.dumps(bufsrv.view(b"1")), "only a Buffer"),
        (lambda c: bufsrv.connect("/" + "x" * 200), "too long for a Unix socket"),
        (lambda c: bufsrv.connect("unix:///run/x"), "name the daemon's folder"),
        (lambda c: bufsrv.connect(5), "must be a path"),
    ],
)
def test_a_bad_argument_is_named(client, action, message):
    with pytest.raises(bufsrv.InvalidArgument, match=message):
        action(client)
    assert client.list() == []


@pytest.mark.parametrize(
    "name", ["", "x" * 1025, "é" * 513, "a\nb", "a\0b", "\x1b[2J", "\x9b", "\ud800", b"x", 5]
)
def test_a_bad_name_is_refused_by_every_call(client, name):
    buf = client.put([1], device="cpu")
    for call in (client.get, client.delete, client.convert, buf.publish):
        with pytest.raises(bufsrv.InvalidArgument, match="name") as caught:
            call(name)
        assert str(caught.value).isprintable()
    with pytest.raises(bufsrv.InvalidArgument, match="name"):
        client.put([1], name)
    with pytest.raises(bufsrv.InvalidArgument, match="name"):
        client.convert(buf, name=name)
    assert client.list() == []


def test_the_limits_themselves_are_allowed(client):
    name, metadata = "é" * 512, {"k": "\0" * 65535}
    client.zeros((1,) * 16, "uint8", "cpu").publish(name, metadata)
    assert (client.get(name).shape, client.get(name).metadata) == ((1,) * 16, metadata)


def test_a_closed_buffer_is_refused(client, device):
    with client.put([1, 2], device=device) as buf:
        pass
    buf.close()
    assert buf.shape == (2,)
    for use in (
        buf.torch, buf.numpy, buf.__dlpack__, buf.ipc_handle, lambda: buf.ptr, lambda: buf[0],
        lambda: buf.reshape(2), lambda: buf.publish("x"), lambda: pickle.dumps(buf),
        lambda: client.put(buf), lambda: client.convert(buf), lambda: bufsrv.view(buf),
        lambda: bufsrv.copy(buf, np.zeros(2)), lambda: np.asarray(buf),
    ):  # fmt: skip
        with pytest.raises(bufsrv.InvalidArgument):
            use()


def test_a_buffer_of_another_daemon_is_refused(client, serve):
    _, other = serve()
    with pytest.raises(bufsrv.InvalidArgument, match="use put to copy it"):
        client.convert(other.put([1], device="cpu"))


def test_out_of_memory_says_who_has_it(serve, device):
    _, client = serve(memory_limit="16MiB")
    client.empty(10 * MIB, "uint8", device).publish("hog")
    held = client.empty(4 * MIB, "uint8", device)
    with pytest.raises(bufsrv.OutOfMemory) as caught:
        client.empty(6 * MIB, "uint8", device)
    for part in ("6.0 MiB", "2.0 MiB is free", "'hog' (10.0 MiB)", f"pid {os.getpid()} (4.0 MiB)"):
        assert part in str(caught.value)
    with pytest.raises(bufsrv.OutOfMemory):
        client.convert("hog", device=device)
    with pytest.raises(bufsrv.OutOfMemory):  # No wait could help.
        client.empty(17 * MIB, "uint8", device, timeout=None)
    with pytest.raises(bufsrv.Timeout, match=r"after 50ms.*'hog'"):
        client.empty(6 * MIB, "uint8", device, timeout=0.05)
    assert client.stats().used_bytes == client.get("hog").nbytes + held.nbytes


def test_more_than_the_device_has_is_out_of_memory(client, device):
    with pytest.raises(bufsrv.OutOfMemory, match=r"1\.0 PiB"):
        client.empty(1 << 50, "uint8", device)


def test_a_missing_gpu_is_an_error_and_not_a_fallback(client):
    for device in [f"cuda:{GPU_COUNT}"] + ([] if GPU_COUNT else ["cuda"]):
        with pytest.raises(bufsrv.Unavailable, match=f"no GPU {GPU_COUNT}"):
            client.put([1], device=device)


def test_no_daemon_is_unavailable(folder):
    with pytest.raises(bufsrv.Unavailable, match="bufsrv serve"):
        bufsrv.connect(folder)
    assert os.listdir(folder) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
@pytest.mark.parametrize("opened", [False, True])
def test_another_user_is_denied(serve, spawn, opened):
    server, _ = serve()
    if opened:  # Even then, the daemon looks at who connects.
        os.chmod(server.address, 0o755)
        os.chmod(f"{server.address}/session.sock", 0o666)
    code = f"""
        os.setuid(54321)
        try:
            bufsrv.connect({server.address!r})
        except bufsrv.PermissionDenied as error:
            send(str(error))
    """
    assert "uid 54321" in spawn(None, code).result()


def test_closing_a_client_ends_its_waits(serve):
    _, client = serve(memory_limit="2MiB")
    held = client.put([1], device="cpu")
    with ThreadPoolExecutor() as pool:
        waits = [
            pool.submit(client.get, "never", timeout=None),
            pool.submit(client.empty, 2 * MIB, "uint8", "cpu", timeout=None),
        ]
        time.sleep(0.1)
        client.close()
        for wait in [*waits, pool.submit(client.list)]:
            with pytest.raises(bufsrv.InvalidArgument, match="the client is closed"):
                wait.result()
    assert held.numpy().tolist() == [1]


@pytest.mark.parametrize("paused", [False, True])
def test_ctrl_c_ends_a_wait_and_leaks_nothing(serve, paused):
    server, client = serve()
    if paused:  # The daemon will grant the request after the client has given it up.
        client.put([1], "x", device="cpu")
        pause(server.pid)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        client.get("x", timeout=None)
    os.kill(server.pid, signal.SIGCONT)
    client.put([1], "x", device="cpu")
    client.delete("x")
    assert_buffers_left(client, 0)
