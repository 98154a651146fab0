"""Out of descriptors, disk or mappings, a daemon or a client goes on, or names the cause."""

import contextlib
import os
import resource
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import MIB, PROGRAM, command, eventually, report
from mounts import with_mounts

import bufsrv


@pytest.fixture
def serve_under(folder):
    """Starts a daemon through a command, such as prlimit. Returns its address, and its output."""
    daemons = []

    def start(*wrapper, flags=(), address=f"{folder}/run"):
        words = [*wrapper, PROGRAM, "serve", "--supervised", "--address", address, *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        daemons.append(subprocess.Popen(words, **pipes))
        return address, daemons[-1].stdout.read().decode()

    yield start
    for daemon in daemons:
        daemon.communicate()


def serving(address):
    return psutil.Process(int(Path(address, "daemon.pid").read_text()))


@contextlib.contextmanager
def connections(path, kind, count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            each = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
            each.connect(path)
            each.recv(4096)  # The daemon has accepted or refused it.
        yield


@pytest.fixture
def exhausted(serve_under):
    """A client of a daemon that has no descriptor left. The daemon has the name "x"."""
    address, _ = serve_under("prlimit", "--nofile=100", flags=["--metrics-port=0", "--pool-ttl=1h"])
    with bufsrv.connect(address) as client:
        client.put([1, 2], "x", device="cpu")
        with pytest.raises(bufsrv.OutOfMemory, match="descriptors"):
            [client.empty(2 * MIB, "uint8", "cpu").publish(f"f{i}") for i in range(100)]
        with connections(f"{address}/session.sock", socket.SOCK_SEQPACKET, 5):
            yield client


def test_without_descriptors_the_commands_work(exhausted, tmp_path):
    saved = tmp_path / "x.npy"
    # More views than the daemon reserves descriptors, and each makes a connection.
    top = ["top", "-n", "40", "--interval=10ms"]
    for words in (["ls"], ["stat"], top, ["get", "x", saved], ["rm", "x"], ["stop"]):
        result = command(*words, "--address", exhausted.address)
        assert (result.returncode, result.stderr) == (0, "")
    assert np.load(saved).tolist() == [1, 2]


def test_without_descriptors_a_new_client_and_the_doctor_say_so(exhausted):
    with pytest.raises(bufsrv.InvalidArgument, match="daemon has run out of file descriptors"):
        bufsrv.connect(exhausted.address)
    failed = [each for each in report(exhausted, "doctor") if each["result"] == "failed"]
    assert failed
    assert all("descriptors" in each["detail"] for each in failed)


def test_without_even_the_reserved_descriptors_the_commands_say_so(exhausted):
    with connections(f"{exhausted.address}/grpc.sock", socket.SOCK_STREAM, 20):
        for name in ("ls", "top", "doctor", "stop"):
            result = command(name, "--address", exhausted.address)
            assert result.returncode == 1
            assert "daemon has run out of file descriptors" in result.stdout + result.stderr
    eventually(lambda: command("ls", "--address", exhausted.address).returncode == 0)


def test_without_descriptors_the_metrics_are_served(exhausted):
    (port,) = [each.laddr.port for each in serving(exhausted.address).net_connections("tcp")]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=5) as reply:
        assert b"bufsrv_names" in reply.read()
    # A peer that sends nothing only delays the others.
    with socket.create_connection(("127.0.0.1", port)), pytest.raises(OSError, match="404"):
        direct.open(f"http://127.0.0.1:{port}/other", timeout=10)


def test_without_descriptors_an_orphan_can_be_reached(exhausted):
    shutil.rmtree(exhausted.address)

    def is_reached():
        links = Path("/tmp").glob(f"bufsrv-{os.geteuid()}-orphan-*/home")
        ours = [link.parent for link in links if os.path.realpath(link) == exhausted.address]
        return ours and command("stat", "x", "--address", ours[0]).returncode == 0

    eventually(is_reached)


def test_a_keeper_without_descriptors_restarts_with_every_name(serve_under):
    address, _ = serve_under("prlimit", "--nofile=300")
    client = bufsrv.connect(address)
    with pytest.raises(bufsrv.OutOfMemory, match="descriptor"):
        [client.put([i], f"{i:03}", device="cpu", durable=True).close() for i in range(300)]
    count = len(client.list())
    old = serving(address)
    old.kill()
    eventually(lambda: Path(address, "daemon.pid").read_text().strip() not in ("", str(old.pid)))
    assert [client.get(item.name).numpy()[0] for item in client.list()] == list(range(count))
    assert command("rm", "000", "--address", address).returncode == 0
    client.put([1], "another", device="cpu", durable=True)


@pytest.mark.parametrize("size", [0, 5])
def test_it_does_not_start_if_it_cannot_write(serve_under, size):
    address, printed = serve_under("prlimit", f"--fsize={size}")
    assert "writing daemon.lock: File too large" in printed
    assert os.listdir(address) == ["daemon.lock"]


def test_connect_says_why_its_daemon_cannot_write(default_folder, spawn):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        try:
            bufsrv.connect()
        except bufsrv.Unavailable as error:
            send(str(error))
    """
    assert "ulimit -f" in spawn(None, code).result()


@pytest.mark.parametrize("room", ["size=4k", "nr_inodes=2", "nr_inodes=5", "nr_inodes=6"])
def test_it_does_not_start_on_a_full_disk(serve_under, folder, room):
    _, printed = serve_under(*with_mounts(f"mount -t tmpfs -o {room} none {folder}"))
    assert "No space left on device" in printed


def test_it_serves_and_restarts_after_the_disk_has_filled(serve_under, folder):
    os.mkdir(f"{folder}/disk")
    mount = f"mount -t tmpfs -o size=64k none {folder}/disk && echo $$ > {folder}/keeper"
    inside, _ = serve_under(*with_mounts(mount), address=f"{folder}/disk/run")
    keeper = psutil.Process(int(Path(folder, "keeper").read_text()))
    address = f"/proc/{keeper.pid}/root{inside}"
    client = bufsrv.connect(address)
    client.put([1], "x", device="cpu", durable=True)
    with pytest.raises(OSError, match="No space"):
        Path(address, "filler").write_bytes(bytes(MIB))
    for _ in range(30):  # enough to fill the log's last page
        (old,) = keeper.children()
        old.kill()
        eventually(lambda old=old: not old.is_running())
        assert bufsrv.connect(address).get("x").numpy() == 1
        assert [serving(address)] == keeper.children()


def test_failing_writes_cause_no_crash_no_stale_pid_and_no_repeated_version(serve, folder):
    Path(folder, "daemon.lock").write_text(f"{2**52}\n")  # as if the clock had been set back
    server, client = serve(folder)
    versions = [client.put([1], "x", device="cpu", durable=True).version]
    keeper = psutil.Process(server.pid).parent()
    keeper.rlimit(resource.RLIMIT_FSIZE, (0, 0))
    for _ in range(3):
        (old,) = keeper.children()
        old.kill()
        eventually(lambda old=old: not old.is_running())
        client = bufsrv.connect(folder)
        with pytest.raises(bufsrv.OutOfMemory, match="ulimit -f"):  # which limits a memfd too
            client.put([1], device="cpu")
        client.get("x").publish("x")
        versions.append(client.get("x").version)
    assert versions == sorted(set(versions))
    assert not list(Path(folder).glob("daemon.pid*"))


def test_get_to_a_full_disk_says_so_and_keeps_the_old_file(client, tmp_path):
    client.put(np.ones(MIB), "x", device="cpu")
    (tmp_path / "x.npy").write_text("old")
    words = [PROGRAM, "get", "x", tmp_path / "x.npy", "--address", client.address]
    result = subprocess.run(["prlimit", "--fsize=4096", *words], capture_output=True, text=True)
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_command_that_prints_to_a_full_disk_says_so(client):
    with open("/dev/full", "w") as full:
        words = [PROGRAM, "stat", "--address", client.address]
        result = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert "No space left" in result.stderr


@pytest.mark.skipif(
    int(Path("/proc/sys/vm/max_map_count").read_text()) > 2**17, reason="too many to use up"
)
def test_a_client_is_refused_while_it_can_still_start_threads(serve, spawn):
    code = """
        import mmap, threading
        most = int(open("/proc/sys/vm/max_map_count").read())
        own = [mmap.mmap(-1, 1) for _ in range(most - 2500 - len(list(open("/proc/self/maps"))))]
        held = []
        try:
            while True:
                held.append(client.empty(1, "uint8", "cpu", readonly=True))  # a mapping each
        except bufsrv.OutOfMemory as error:
            send((len(held), str(error)))
        meeting = threading.Barrier(51)
        for _ in range(50):
            threading.Thread(target=meeting.wait).start()
        meeting.wait()
        del own[:1000]
        send(client.empty(4 << 20, "uint8", "cpu").nbytes)
    """
    child = spawn(serve(memory_limit="8GiB")[0].address, code)
    count, message = child.receive()
    assert count > 200
    assert f"pid {child.pid} has" in message
    assert "vm.max_map_count" in message
    assert child.result() == 4 * MIB


def test_a_daemon_refuses_before_it_runs_out_of_mappings(serve_under, tmp_path):
    (tmp_path / "limit").write_text("3000\n")
    mount = f"mount --bind {tmp_path}/limit /proc/sys/vm/max_map_count"
    address, _ = serve_under(*with_mounts(mount), flags=["--memory-limit=8G", "--pool-ttl=10ms"])
    client, held = bufsrv.connect(address), []
    with pytest.raises(bufsrv.OutOfMemory, match=r"vm.max_map_count \(3000\)"):
        held.extend(client.empty(1, "uint8", "cpu", readonly=True) for _ in range(1000))
    held.clear()
    eventually(lambda: client.stats().reserved_bytes == 0)
    assert client.empty(4 * MIB, "uint8", "cpu").nbytes == 4 * MIB
