"""Each limit refuses with its cause, and loses nothing."""

import contextlib
import os
import pickle
import resource
import threading

import grpc
import psutil
import pytest
from helpers import GPU_COUNT, MIB, command, eventually, report

import bufsrv


def limits(client):
    return {name: each["limit_bytes"] for name, each in report(client, "stat")["devices"].items()}


@pytest.mark.parametrize(
    "flag", ["8G", "8GiB", "8 gb", " 8192 M ", 8 << 30, "CPU = 8g", "cpu=8G, 1G", ["cuda=1G", "8G"]]
)
def test_sizes_are_read_as_people_type_them(serve, flag):
    assert limits(serve(memory_limit=flag)[1])["cpu"] == 8 << 30


def test_a_share_is_of_the_devices_memory(serve):
    whole, quarter = (limits(serve(memory_limit=share)[1]) for share in ("100%", "25 %"))
    assert quarter == {name: total // 4 for name, total in whole.items()}
    assert limits(serve()[1])["cpu"] == whole["cpu"] // 2 <= psutil.virtual_memory().total // 2


@pytest.mark.gpu
def test_the_most_specific_limit_applies_to_a_gpu(serve):
    assert limits(serve(memory_limit="cuda:0=3G,cuda=2G,1G")[1])["cuda:0"] == 3 << 30
    assert limits(serve(memory_limit="cuda=2G,1G")[1])["cuda:0"] == 2 << 30


@pytest.mark.gpu
def test_only_the_listed_gpus_are_served(serve):
    _, client = serve(devices="cpu")
    assert list(client.stats().devices) == ["cpu"]
    with pytest.raises(bufsrv.Unavailable, match="--devices"):
        client.put([1], device="cuda:0")
    uuid = serve(devices=[0])[1].put([1]).ipc_handle().device_uuid
    assert list(serve(devices=uuid)[1].stats().devices) == ["cpu", "cuda:0"]


@pytest.mark.parametrize(
    "flags", [{"devices": GPU_COUNT}, {"devices": "tpu"}, {"memory_limit": f"cuda:{GPU_COUNT}=1G"}]
)
def test_a_device_that_is_not_there_stops_the_start(flags):
    with pytest.raises(bufsrv.Unavailable, match=f"no GPU {GPU_COUNT}|'tpu' is unknown"):
        bufsrv.Server(**flags)


def test_pooled_memory_goes_before_a_refusal(serve, device):
    _, client = serve(memory_limit="8MiB", pool_ttl="1h")
    client.put([7], "kept", device=device)
    [client.empty(2 * MIB, "uint8", device) for _ in range(3)].clear()
    assert client.stats().reserved_bytes == 8 * MIB
    held = client.empty(6 * MIB, "uint8", device)
    with pytest.raises(bufsrv.OutOfMemory, match=rf"'kept'.*pid {os.getpid()} \(6"):
        client.empty(2 * MIB, "uint8", device)
    assert (client.get("kept").numpy(), held.nbytes) == (7, 6 * MIB)


def test_a_client_is_limited_in_what_it_makes_and_not_in_what_it_gets(serve, device):
    server, client = serve(client_limit="4MiB")
    other = bufsrv.connect(server.address)
    other.zeros(4 * MIB, "uint8", device).publish("theirs")
    client.zeros(3 * MIB, "uint8", device).publish("ours")
    theirs = client.get("theirs")
    for make in (
        lambda: client.empty(2 * MIB, "uint8", device),
        lambda: client.empty({"a": (2 * MIB, "uint8")}, device=device),
        lambda: client.convert(theirs, device=device),
        lambda: client.writer("c", MIB // 2, slots=2, device=device),
        lambda: client.empty(5 * MIB, "uint8", device, timeout=None),
    ):
        with pytest.raises(bufsrv.OutOfMemory, match=r"--client-limit.*Largest names: 'theirs'"):
            make()
    with pytest.raises(bufsrv.Timeout, match="have 3"):
        client.empty(2 * MIB, "uint8", device, timeout=0.05)
    assert client.empty(MIB, "uint8", device).nbytes == MIB
    threading.Timer(0.1, other.delete, ["ours"]).start()
    assert client.empty(4 * MIB, "uint8", device, timeout=20).nbytes == 4 * MIB


def test_the_limit_on_names(serve):
    _, client = serve(max_names=2)
    client.put([1], "a")
    with client.writer("c", 8):
        for make in (lambda: client.put([2], "b"), lambda: client.writer("d", 8)):
            with pytest.raises(bufsrv.InvalidArgument, match=r"2 names \(see --max-names"):
                make()
        client.put([3], "a")
        client.writer("c", 8).close()
    client.put([4], "b")
    assert [client.get(name).numpy() for name in "ab"] == [3, 4]


def test_the_limit_on_references(serve):
    _, client = serve(max_references=2)
    references = [pickle.dumps(client.put([value])) for value in range(2)]
    with pytest.raises(bufsrv.InvalidArgument, match="--max-references"):
        pickle.dumps(client.put([2]))
    assert [pickle.loads(each).numpy() for each in references] == [0, 1]
    assert pickle.loads(pickle.dumps(client.put([2]))).numpy() == 2


def test_at_the_limit_on_clients_the_commands_still_work(serve, raw_example):
    server, client = serve(max_clients=2)
    client.put([1], "x", device="cpu")
    with bufsrv.connect(server.address), raw_example.Daemon(server.address) as raw:
        with pytest.raises(
            bufsrv.InvalidArgument, match=rf"--max-clients.*pid {os.getpid()} has 2"
        ):
            bufsrv.connect(server.address)
        with pytest.raises(grpc.RpcError, match="--max-clients"):
            next(raw.call("Hold", name="x"))
        assert report(client, "stat")["clients"] == 2
    assert bufsrv.connect(server.address).get("x").numpy() == 1


def test_a_daemon_that_runs_out_of_descriptors_refuses_and_recovers(serve):
    server, client = serve(pool_ttl="10ms")
    client.put([1], "x", device="cpu")
    pid = server.pid
    daemon = psutil.Process(pid)
    before, most = daemon.num_fds(), resource.prlimit(pid, resource.RLIMIT_NOFILE)[1]
    makers = [
        lambda: client.empty(2 * MIB, "uint8", "cpu"),
        lambda: client.put([1], "durable", device="cpu", durable=True),
        lambda: client.writer("c", 8, slots=1, device="cpu"),
        lambda: client.reader("c", timeout=0),
        lambda: (other := bufsrv.connect(server.address), other.list(), other.get("x")),
    ]
    for spare in range(12):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (before + spare, most))
        made, refused = [], 0
        for make in (makers[spare % 5 :] + makers) * 3:
            try:
                made.append(make())
            except bufsrv.Error:
                refused += 1
        assert refused > 0
        assert command("stat", "--address", server.address).returncode in (0, 1)
        made.clear()
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (most, most))
        for name in ("durable", "c"):
            with contextlib.suppress(bufsrv.NotFound):
                client.delete(name)
        eventually(lambda: daemon.num_fds() <= before + 1)  # the session's board stays
    assert [item.name for item in bufsrv.connect(server.address).list()] == ["x"]
    assert server.pid == pid


@pytest.mark.parametrize("spare", [0, 1, 3, 6, 13, 20])
def test_a_client_that_runs_out_of_descriptors_gets_errors(client, spawn, spare):
    client.put([1], "x", device="cpu")
    code = f"""
        import resource
        before = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = len(os.listdir("/proc/self/fd")) + {spare}
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, before[1]))
        made = []
        try:
            while True:
                made.append(bufsrv.connect("{client.address}"))
                made += [made[-1].get("x"), made[-1].writer("c", 8, device="cpu")]
        except bufsrv.Error as error:
            send(str(error))
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
        send(bufsrv.connect("{client.address}").get("x").shape)
    """
    child = spawn(None, code)
    assert "descriptors" in child.receive()
    assert child.result() == (1,)


def test_gets_that_wait_take_no_threads(serve, raw_example):
    server, client = serve()
    client.stats()
    daemon = psutil.Process(server.pid)
    before = daemon.num_threads()
    with raw_example.Daemon(server.address) as raw:
        calls = [raw.call("Hold", name="x", timeout_seconds=60) for _ in range(1000)]
        raw.call("Stats")  # on the same connection, and so after them
        assert daemon.num_threads() < before + 20
        version = client.put([1], "x", device="cpu").version
        assert {next(call).version for call in calls} == {version}
