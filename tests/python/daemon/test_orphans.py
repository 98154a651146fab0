"""A daemon touches only what is its own, and a client talks to one daemon."""

import os
import pickle
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from helpers import command, eventually, is_running, report

import bufsrv


@pytest.fixture
def home(folder):
    return f"{folder}/bufsrv"


def refuges(home):
    found = Path("/tmp").glob(f"bufsrv-{os.geteuid()}-orphan-*")
    return [path for path in found if os.path.realpath(path / "home") == home]


def await_refuge(home):
    eventually(lambda: any((path / "daemon.pid").exists() for path in refuges(home)))
    return refuges(home)[0]


LOSSES = {
    "deleted": shutil.rmtree,
    "moved": lambda home: os.rename(home, home + ".old"),
    "a socket deleted": lambda home: os.unlink(f"{home}/session.sock"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_doctor_finds_an_orphan_and_its_data_can_be_saved(serve, home, loss):
    server, client = serve(home)
    client.put([1, 2], "x", device="cpu")
    pid = server.pid
    client.close()
    LOSSES[loss](home)
    await_refuge(home)
    _, successor = serve(home)
    assert (successor.list(), server.pid) == ([], pid)
    (finding,) = [each for each in report(successor, "doctor") if each["check"] == "orphan"]
    assert finding["result"] == "failed"
    assert f"pid {pid}, names: 1" in finding["detail"]
    refuge = re.search(r"--address (\S+)`", finding["remedy"])[1]
    assert bufsrv.connect(refuge).get("x").numpy().tolist() == [1, 2]
    assert command("stop", "--address", refuge).returncode == 0
    eventually(lambda: not is_running(pid) and refuges(home) == [])
    assert bufsrv.connect(home).list() == []


def test_each_client_keeps_to_its_own_daemon(serve, home):
    _, early = serve(home)
    shutil.rmtree(home)
    _, late = serve(home)
    theirs = late.put([2], "late", device="cpu", durable=True)
    ours = early.zeros(1, "int64", "cpu", durable=True)
    ours.publish("early")
    assert [[item.name for item in each.list()] for each in (early, late)] == [["early"], ["late"]]
    assert [pickle.loads(pickle.dumps(each)).numpy() for each in (ours, theirs)] == [0, 2]
    with pytest.raises(bufsrv.InvalidArgument, match="from another daemon"):
        late.convert(ours)


@pytest.mark.parametrize("ending", ["idle", "stop", "crash"])
def test_an_orphan_leaves_its_successors_files_alone(serve, home, ending):
    orphan, client = serve(home)
    pid = orphan.pid
    if ending != "idle":
        client.put([1], "x", device="cpu", durable=True)
    shutil.rmtree(home)
    successor, other = serve(home)
    refuge = await_refuge(home)
    other.put([2], "y", device="cpu")

    def files():
        return {
            path.name: (path.stat().st_ino, path.is_file() and path.read_bytes())
            for path in Path(home).iterdir()
            if path.name != "daemon.log"
        }

    before = files()
    client.close()
    if ending == "crash":
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: int((refuge / "daemon.pid").read_text()) != pid)
        assert bufsrv.connect(refuge).get("x").numpy() == 1
    if ending != "idle":
        orphan.close()
    eventually(lambda: not is_running(pid) and refuges(home) == [])
    assert files() == before
    assert is_running(successor.pid)
    assert bufsrv.connect(home).get("y").numpy() == 2


def test_threads_that_reconnect_at_once_share_one_session(serve):
    server, client = serve(max_clients=1)
    pid = server.pid
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: server.pid != pid)
    barrier = threading.Barrier(8)

    def reopen(index):
        barrier.wait(20)
        return client.writer(f"c{index}", 8, device="cpu")

    with ThreadPoolExecutor(8) as pool:
        writers = list(pool.map(reopen, range(8)))
    client.close()
    for writer in writers:
        with pytest.raises(bufsrv.InvalidArgument, match="closed"):
            writer.send(1)


def test_a_server_ends_with_its_owner_though_a_forked_child_lives(spawn, home):
    code = f"""
        server = bufsrv.Server("{home}")
        if child := os.fork():
            send((server.pid, child))
        time.sleep(100)
    """
    owner = spawn(None, code)
    daemon, forked = owner.receive()
    try:
        owner.kill()
        eventually(lambda: not is_running(daemon))
    finally:
        psutil.Process(forked).kill()
