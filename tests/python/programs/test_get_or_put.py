"""Of callers that race, one makes the name."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bufsrv

MAKER = """
    def make():
        send("making")
        receive()
        raise RuntimeError("no luck")
    try:
        client.get_or_put("x", make)
    except RuntimeError:
        time.sleep(600)
"""


def test_it_puts_with_the_options_and_then_gets(client, device):
    options = {"device": device, "dtype": "float16", "metadata": {"a": "b"}}
    first = client.get_or_put("x", lambda: [1, 2], **options)
    second = client.get_or_put("x", pytest.fail)
    assert (second.ptr, second.version) == (first.ptr, first.version)
    assert (second.device, second.dtype, second.metadata) == (device, "float16", {"a": "b"})


SOURCES = {
    "array": lambda: np.ones(2),
    "dict": lambda: {"w": np.ones(2), "ids": np.arange(2), "w.weight_scale": np.ones(1)},
    "packed": lambda: bufsrv.pack({"w": np.ones(2), "ids": np.arange(2)}),
}


@pytest.mark.parametrize("source", SOURCES)
def test_it_refuses_a_name_that_lacks_what_is_asked_for(client, device, source):
    plain = {"dtype": "float16", "device": device}
    every = plain | {"durable": True, "readonly": True, "evictable": True}
    for options in (plain, every):
        made = client.get_or_put(str(options), SOURCES[source], **options)
        assert client.get_or_put(str(options), pytest.fail, **options).version == made.version
    assert client.get_or_put(str(every), pytest.fail, **plain).version == made.version

    version = client.get_or_put("x", SOURCES[source], readonly=True, **plain).version
    unmet = {
        "is float16, not float32": {"dtype": "float32"},
        "is not durable": {"durable": True},
        "is not evictable": {"readonly": True, "evictable": True},
    }
    if device != "cpu":
        unmet[f"is on {device}, not cpu"] = {"device": "cpu"}
    for message, options in unmet.items():
        with pytest.raises(bufsrv.InvalidArgument, match=f"'x' exists, .*{message}; delete it"):
            client.get_or_put("x", pytest.fail, **options)
    assert client.get("x").version == version


def test_one_of_many_callers_runs_make(client):
    calls = []

    def make():
        calls.append(1)
        time.sleep(0.1)
        return bufsrv.pack({"text": "made"})

    def call(index):
        own = client if index % 2 else bufsrv.connect(client.address)
        return own.get_or_put("x", make)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(call, range(8)))
    assert calls == [1]
    assert len({each.version for each in results}) == 1
    assert results[-1].unpack() == {"text": "made"}


@pytest.mark.parametrize("ending", ["raises", "is killed"])
def test_the_next_caller_takes_over(client, spawn, ending):
    maker = spawn(client.address, MAKER)
    assert maker.receive() == "making"
    with pytest.raises(bufsrv.Timeout, match="another caller is making 'x'"):
        client.get_or_put("x", pytest.fail, timeout=0.05)
    threading.Timer(0.1, maker.send if ending == "raises" else maker.process.kill).start()
    assert client.get_or_put("x", lambda: [2], timeout=20).numpy() == 2


def test_a_plain_put_ends_the_wait(client, spawn):
    assert spawn(client.address, MAKER).receive() == "making"
    threading.Timer(0.1, client.put, ([3], "x")).start()
    assert client.get_or_put("x", pytest.fail, timeout=20).numpy() == 3


def test_misuse_is_named_before_make_runs(client):
    with pytest.raises(bufsrv.InvalidArgument, match="takes a function"):
        client.get_or_put("x", [1])
    with pytest.raises(bufsrv.Unavailable, match="GPU 63"):
        client.get_or_put("x", pytest.fail, device="cuda:63")
    assert client.get_or_put("y", lambda: [1], dtype="int8", device="cpu", durable=True).durable
    client.delete("y")
    with pytest.raises(TypeError, match="'devise'"):
        client.get_or_put("x", pytest.fail, devise="cpu")
    with pytest.raises(bufsrv.InvalidArgument, match="name"):
        client.get_or_put("", pytest.fail)
    with pytest.raises(bufsrv.InvalidArgument, match="needs that name itself"):
        client.get_or_put("x", lambda: client.get_or_put("x", pytest.fail))
    assert client.get_or_put("x", lambda: client.get_or_put("y", lambda: 1), timeout=5).numpy() == 1


@pytest.mark.parametrize("inner", ["get_or_put", "load"])
@pytest.mark.parametrize("same_client", [True, False])
def test_no_call_waits_for_its_own_threads_claim(client, tmp_path, inner, same_client):
    np.save(tmp_path / "a.npy", np.arange(3))
    own = client if same_client else bufsrv.connect(client.address)

    def make(name):
        if inner == "load":
            return own.load(tmp_path / "a.npy", name, device="cpu")
        return own.get_or_put(name, lambda: np.arange(3), device="cpu")

    with pytest.raises(bufsrv.InvalidArgument, match="making 'x' needs that name itself"):
        client.get_or_put("x", lambda: make("x"))
    assert client.get_or_put("x", lambda: make("y"), timeout=5).shape == (3,)


def test_another_daemons_name_is_another_claim(client, serve):
    _, other = serve()
    assert client.get_or_put("x", lambda: other.get_or_put("x", lambda: 4)).numpy() == 4


def test_a_program_may_exit_while_a_daemon_thread_is_in_make(client, spawn):
    code = """
        import threading
        started = threading.Event()
        def make():
            started.set()
            while True:
                time.sleep(0)
        threading.Thread(target=client.get_or_put, args=("x", make), daemon=True).start()
        started.wait()
    """
    assert spawn(client.address, code).process.wait(60) == 0
