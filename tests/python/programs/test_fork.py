"""A forked child uses bufsrv, whatever its parent did."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest
from helpers import EFFORT, MIB, drain, eventually, is_running, need

import bufsrv

FORKING = """
import faulthandler, numpy, signal, threading, traceback, warnings
warnings.simplefilter("ignore", DeprecationWarning)

def start(function, *arguments):
    if pid := os.fork():
        return pid
    signal.alarm(60)
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def join(pid):
    assert os.waitpid(pid, 0)[1] == 0

def failure_of(use):
    try:
        use()
    except bufsrv.Error as error:
        return f"{type(error).__name__}: {error}"

def use_everything(client, tag):
    name = f"{tag} {os.getpid()}"
    buf = client.put(numpy.arange(6), name, device="cpu")
    assert client.get(name).numpy().tolist() == list(range(6))
    assert client.convert(buf[::-1], "float32", device="cpu").numpy()[0] == 5
    assert client.stack([buf, name], device="cpu").shape == (2, 6)
    client.copy(client.zeros(6, "int64", "cpu"), name)
    assert not pickle.loads(pickle.dumps(buf)).numpy().any()
    assert client.put({"a": [1], "b": [2]}, device="cpu")["b"].numpy() == 2
    assert [item.name for item in client.list(name)] == [name]
    client.delete(name)
    with client.writer(name, 8, device="cpu") as writer, client.reader(name) as reader:
        writer.send(7)
        assert bufsrv.wait([reader], 20) and reader.recv().numpy() == 7
"""


@pytest.fixture
def forking(spawn):
    return lambda address, code: spawn(address, FORKING + textwrap.dedent(code))


def test_children_and_grandchildren_use_an_inherited_client_and_a_new_one(client, forking):
    code = """
        def descend(depth):
            use_everything(client, "inherited")
            use_everything(bufsrv.connect(client.address), "new")
            if depth:
                join(start(descend, depth - 1))
                use_everything(client, "after")
        descend(3)
        send("done")
    """
    assert forking(client.address, code).result() == "done"


def test_forks_while_other_threads_are_in_the_middle_of_calls(serve, forking):
    code = f"""
        import itertools, random
        stop, failures = threading.Event(), []
        threading.excepthook = lambda raised: failures.append(repr(raised.exc_value))
        def keep_calling(tag):
            while not stop.is_set():
                use_everything(client, tag)
        def keep_connecting():
            while not stop.is_set():
                with bufsrv.connect(client.address) as other:
                    failure_of(lambda: other.get("never", timeout=0.002))
        threads = [threading.Thread(target=keep_calling, args=(tag,)) for tag in "abc"]
        threads.append(threading.Thread(target=keep_connecting))
        for thread in threads:
            thread.start()
        rng = random.Random(5)
        for _ in range({int(100 * EFFORT)}):
            time.sleep(rng.uniform(0, 0.003))
            join(start(use_everything, client, "child"))
        stop.set()
        for thread in threads:
            thread.join()
        send(failures)
    """
    server, client = serve()
    assert forking(server.address, code).result() == []
    eventually(lambda: client.stats().buffers == 0)


def test_large_requests_and_replies_waits_and_errors_in_a_child(client, forking, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    code = f"""
        def child():
            table = {{f"{{key:0100}}": numpy.int32(key) for key in range(20_000)}}
            client.put(table, "many", device="cpu")
            found = client.get("many")
            assert list(found) == list(table) and found[f"{{19_999:0100}}"].numpy() == 19_999
            assert client.load({str(tmp_path / "a.npy")!r}, "a", device="cpu").shape == (3,)
            send(failure_of(lambda: client.get("none")))
            send(failure_of(lambda: client.get("none", timeout=0.05)))
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                client.get("none", timeout=None)
            except KeyboardInterrupt:
                send("interrupted")
            send(client.get("later", timeout=60).numpy().tolist())
        join(start(child))
    """
    child = forking(client.address, code)
    assert child.receive().startswith("NotFound: get")
    assert child.receive().startswith("Timeout: get")
    assert child.receive() == "interrupted"
    client.put([4], "later", device="cpu")
    assert child.result() == [4]


def test_a_pool_takes_and_returns_buffers(client, forking):
    code = """
        import multiprocessing
        base = client.put(numpy.arange(4), "base", device="cpu").numpy()
        def work(buf):
            return client.put(buf.numpy() + base + client.get("base").numpy(), device="cpu")
        with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=2) as pool:
            made = pool.map(work, [client.put([n], device="cpu") for n in range(12)], 1)
        send([each.numpy().tolist() for each in made])
    """
    assert forking(client.address, code).result() == [[n, n + 2, n + 4, n + 6] for n in range(12)]


@pytest.mark.parametrize("size", [1000, MIB])
@pytest.mark.parametrize("kind", ["buffer", "frame", "loan"])
@pytest.mark.parametrize("parent", ["drops", "exits", "is killed"])
def test_an_inherited_view_goes_on_showing_its_own_data(serve, forking, size, kind, parent):
    server, client = serve()
    code = f"""
        ones = numpy.full({size}, 1, "uint8")
        writer = client.writer("c", {size}, slots=1, device="cpu")
        reader = client.reader("c")
        if {kind!r} == "buffer":
            view = client.put(ones, device="cpu").numpy()
        elif {kind!r} == "frame":
            writer.send(ones)
            view = reader.recv().numpy()
        else:
            with writer.loan({size}, "uint8") as frame:
                view = frame.numpy()
                view[:] = 1
            reader.recv()
        start(lambda: (receive(), send(set(view.tolist()))))
        if {parent!r} == "drops":
            del view
            for _ in range(3):
                writer.send(2 * ones)
                reader.recv()
        send("forked")
        if {parent!r} == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
    """
    child = forking(server.address, code)
    assert child.receive() == "forked"
    child.process.wait()
    # The child lives on, and its parent's buffers have gone.
    eventually(lambda: (client.stats().clients, client.stats().used_bytes) == (1, 0))
    others = [client.put(np.full(size, 2, "uint8"), device="cpu") for _ in range(8)]
    child.send()
    assert child.receive() == {1}
    assert all(each.numpy().min() == 2 for each in others)


def test_memory_that_a_child_had_comes_back(serve, forking):
    server, client = serve(memory_limit="64MiB")
    code = """
        for value in range(40):
            view = client.put(numpy.full(8 << 20, value, "uint8"), device="cpu", timeout=20).numpy()
            small = client.put([value], device="cpu")
            join(start(view.sum))
        send("done")
    """
    assert forking(server.address, code).result() == "done"
    eventually(lambda: client.stats().used_bytes == 0)


MAPPED = """
        def mapped_mib():
            lines = [line for line in open("/proc/self/maps") if "memfd:bufsrv " in line]
            spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
            return sum(end - start for start, end in spans) >> 20
"""


def test_short_lived_children_leave_nothing_retired(serve, forking):
    server, client = serve(memory_limit="8MiB")
    code = """
        for job in range(100):
            inputs = [client.empty(50_000, "uint8", "cpu") for _ in range(20)]
            client.put(numpy.zeros(15_000, "uint8"), f"result/{job}", device="cpu")
            child = start(time.sleep, job % 2 * 0.005)
            del inputs
            join(child)
        send(client.stats().retired_bytes)
    """
    assert forking(server.address, code).result() == 0
    assert len(client.list()) == 100


@pytest.mark.parametrize("ending", ["drops", "exits", "execs"])
def test_what_a_child_has_counts_against_the_limit_until_it_lets_go(serve, forking, ending):
    server, client = serve(memory_limit="32MiB")
    code = f"""
        views = [client.put(numpy.full(20 << 20, 1, "uint8"), device="cpu").numpy()]
        def child():
            receive(), send(int(views[0].min()))
            if {ending!r} == "execs":
                os.execlp("sleep", "sleep", "20")
            if {ending!r} == "drops":
                views.clear(), time.sleep(20)
        pid = start(child)
        views.clear()
        client.stats()
        send(pid), os.wait()
    """
    parent = forking(server.address, code)
    child = parent.receive()
    assert (client.stats().used_bytes, client.stats().retired_bytes) == (0, 20 * MIB)
    with pytest.raises(bufsrv.OutOfMemory, match=r"20\.0 MiB is retired for .* forked children"):
        client.zeros(20 * MIB, "uint8", "cpu")
    parent.send()
    assert parent.receive() == 1
    assert client.zeros(20 * MIB, "uint8", "cpu", timeout=10).nbytes == 20 * MIB
    if ending != "exits":
        os.kill(child, signal.SIGKILL)


def test_a_grandchild_keeps_what_the_child_drops(serve, forking):
    server, client = serve()
    code = """
        views = [client.put(numpy.full(1000, 1, "uint8"), device="cpu").numpy()]
        def child():
            grandchild = start(lambda: (receive(), send(int(views[0].max()))))
            views.clear(), send("dropped"), join(grandchild)
        pid = start(child)
        views.clear(), client.stats(), send("dropped"), join(pid)
    """
    parent = forking(server.address, code)
    assert [parent.receive(), parent.receive()] == ["dropped"] * 2
    assert client.stats().retired_bytes == 1024
    with client.put(np.full(1000, 2, "uint8"), device="cpu"):
        parent.send()
        assert parent.result() == 1
    assert client.stats().retired_bytes == 0


def test_a_child_maps_nothing_that_it_has_no_view_of(serve, forking):
    server, _ = serve(memory_limit="256MiB")
    code = (
        MAPPED
        + """
        weights = numpy.ones(20 << 20, "uint8")
        client.put(weights, device="cpu")  # stays mapped, in the pool
        writer = client.writer("c", 20 << 20, slots=2, device="cpu")
        client.put(weights, "policy", device="cpu", readonly=True)
        live = client.follow("policy")
        def worker():
            before = mapped_mib()
            for _ in range(12):
                assert live.refresh(20)
                client.put(0, "refreshed", device="cpu")
            send((before, mapped_mib()))
        pid = start(worker)
        live.sleep(), writer.close()
        seen = 0
        for _ in range(12):
            client.put(weights, "policy", device="cpu", readonly=True)
            seen = client.get("refreshed", timeout=20, newer_than=seen).version
        join(pid)
    """
    )
    assert forking(server.address, code).result() == (20, 22)


def test_a_child_is_safe_when_its_parent_has_no_descriptor_left(serve, forking):
    server, client = serve()
    code = """
        import resource
        view = client.put(numpy.full(1000, 1, "uint8"), device="cpu").numpy()
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        pid = start(lambda: (receive(), send(int(view.max()))))
        del view
        client.stats(), send("dropped"), join(pid)
    """
    parent = forking(server.address, code)
    assert parent.receive() == "dropped"
    with client.put(np.full(1000, 2, "uint8"), device="cpu"):
        parent.send()
        assert parent.result() == 1


def test_a_childs_exit_releases_nothing_of_its_parents(serve, device, forking):
    code = f"""
        buf = client.put([1, 2], device="{device}")
        if os.fork() == 0:
            buf.close()
            client.close()
            sys.exit()
        assert os.wait()[1] == 0
        send((client.stats().buffers, buf.numpy().tolist()))
    """
    assert forking(serve()[0].address, code).result() == (1, [1, 2])


def test_inherited_endpoints_say_that_they_are_the_parents(client, forking):
    code = """
        import asyncio
        writer = client.writer("c", 8, device="cpu")
        reader = client.reader("c")
        reader.fileno()
        uses = [
            lambda: writer.send(1), lambda: writer.loan(1, "int8"), lambda: writer.wait_readers(1),
            reader.recv, reader.wait, reader.fileno, lambda: bufsrv.wait([reader])[0].recv(),
            lambda: asyncio.run(reader.arecv()), lambda: asyncio.run(writer.asend(1)),
        ]
        join(start(lambda: send([failure_of(use) for use in uses])))
    """
    for message in forking(client.address, code).result():
        assert message.startswith("Unavailable")
        assert "parent" in message


@pytest.mark.parametrize(("status", "event"), [(0, "end"), (1, "lost")])
def test_a_childs_own_writer_ends_as_the_child_does(client, forking, status, event):
    code = f"""
        unused = client.writer("other", 8, device="cpu")
        if os.fork() == 0:
            writer = client.writer("c", 8, device="cpu")
            writer.wait_readers(1)
            writer.send(1)
            with writer:
                sys.exit({status})
        os.wait()
    """
    child = forking(client.address, code)
    reader = client.reader("c")
    child.finish()
    assert reader.recv().numpy() == 1
    assert reader.wait(20)
    assert drain(reader) == [event]


def test_a_child_outlives_a_restart_of_the_daemon(serve, folder, forking):
    server, _ = serve(folder)
    code = """
        def child():
            send(os.getpid())
            send(failure_of(lambda: client.get("never", timeout=None)))
            receive()
            use_everything(client, "again")
        join(start(child))
    """
    child = forking(folder, code)
    child.receive()
    server.close()
    assert child.receive().startswith("Unavailable")
    serve(folder)
    child.send()
    child.finish()


@pytest.mark.gpu
def test_a_child_uses_the_gpu_if_its_parent_has_kept_to_the_host(client, forking):
    client.put([1, 2], "on the GPU", device="cuda")
    code = """
        import torch
        use_everything(client, "parent")
        client.put(bufsrv.pack({"x": torch.ones(1 << 20)}), device="cpu").unpack()
        def child():
            doubled = client.get("on the GPU").torch() * 2
            send((doubled.device.type, client.put(doubled).numpy().tolist()))
        join(start(child))
    """
    assert forking(client.address, code).result() == ("cuda", [2, 4])


@pytest.mark.gpu
@pytest.mark.parametrize("starter", ["bufsrv", "torch"])
def test_a_child_of_a_parent_with_cuda_has_the_host_and_is_told_to_spawn(client, forking, starter):
    client.put([1], "on the GPU", device="cuda")
    client.writer("frames", 8, device="cuda").send(1)
    code = f"""
        import torch
        uses = [
            lambda: client.get("on the GPU"), lambda: client.put([1], device="cuda"),
            lambda: client.empty(1, "int8", "cuda:0"), lambda: client.reader("frames"),
            lambda: client.writer("new", 8, device="cuda"),
        ]
        if {starter!r} == "torch":
            torch.ones(1, device="cuda")
        else:
            buf = client.get("on the GPU")
            reference = pickle.dumps(buf)
            uses += [buf.numpy, buf.torch, lambda: buf.publish("x")]
            uses += [lambda: pickle.loads(reference).numpy()]
        def child():
            use_everything(client, "child")
            assert client.put([1]).device == "cpu"
            send([failure_of(use) for use in uses])
        join(start(child))
    """
    for message in forking(client.address, code).result():
        assert message.startswith("Unavailable")
        assert "'spawn' or 'forkserver'" in message


@pytest.mark.gpu
def test_a_child_inherits_a_view_that_has_been_pinned(client, forking):
    code = """
        import torch
        buf = client.put(numpy.full(8 << 20, 3, "uint8"), device="cpu")
        out = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
        for _ in range(3):
            bufsrv.copy(buf, out)
        assert buf.torch().is_pinned()
        view = buf.numpy()
        join(start(lambda: send(set(view[::4096].tolist()))))
    """
    assert forking(client.address, code).result() == {3}


APP = """
import json, os
import bufsrv, numpy

client = bufsrv.connect()
table = client.get_or_put("table", lambda: numpy.arange(1000), device="cpu").numpy()

def app(environ, start_response):
    asked = client.get(environ["PATH_INFO"][1:])
    client.put(table[asked.numpy()] * 2, f"{asked.name} doubled", device="cpu")
    start_response("200 OK", [])
    return [json.dumps(os.getpid()).encode()]
"""


def test_gunicorn_with_preload(serve, folder):
    need("gunicorn")
    server, client = serve()
    with open(f"{folder}/web.py", "w") as file:
        file.write(APP)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = ["--preload", "--workers=2", "--max-requests=3", f"--bind=fd://{listener.fileno()}"]
        web = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *flags, "web:app"],
            cwd=folder,
            env=os.environ | {"BUFSRV_ADDRESS": server.address, "HOME": folder},
            pass_fds=[listener.fileno()],
        )
        try:
            pids = set()
            for number in range(10):
                client.put([number], f"n{number}", device="cpu")
                connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
                connection.request("GET", f"/n{number}")
                pids.add(json.load(connection.getresponse()))
                assert client.get(f"n{number} doubled").numpy() == 2 * number
            workers = psutil.Process(web.pid).children()
        finally:
            web.terminate()
            status = web.wait(60)
    assert status == 0
    assert len(pids) >= 4
    assert not any(is_running(worker.pid) for worker in workers)
    eventually(lambda: client.stats().clients == 1)
