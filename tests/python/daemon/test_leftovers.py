"""However a daemon or a command ends, its files do not pile up."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import MIB, PROGRAM, command, eventually, is_running, pause
from mounts import with_mounts

import bufsrv


@pytest.fixture
def temporary(folder, monkeypatch):
    """The folder in which each Server of the test makes its own."""
    monkeypatch.setenv("TMPDIR", folder)
    monkeypatch.setattr(tempfile, "tempdir", folder)
    return folder


def kill(server):
    pid = server.pid
    keeper = psutil.Process(pid).parent()
    keeper.kill()
    eventually(lambda: not is_running(keeper.pid) and not is_running(pid))


@pytest.mark.parametrize("ending", ["closed", "dropped", "stopped", "idle", "killed and closed"])
def test_a_server_leaves_no_folder(temporary, ending):
    server = bufsrv.Server(idle_exit="100ms" if ending == "idle" else None)
    if ending == "stopped":
        assert command("stop", "--address", server.address).returncode == 0
    if "killed" in ending:
        kill(server)
    if "closed" in ending:
        server.close()
    if ending == "dropped":
        del server
    eventually(lambda: os.listdir(temporary) == [])


def test_a_server_whose_owner_is_killed_leaves_no_folder(temporary, spawn):
    owner = spawn(None, "server = bufsrv.Server(); send(server.address); receive()")
    assert Path(owner.receive()).parent == Path(temporary)
    owner.kill()
    eventually(lambda: os.listdir(temporary) == [])


@pytest.mark.parametrize("flags", [{"devices": "tpu"}, {"memory_limit": "lots"}, {"group": "\0"}])
def test_a_server_that_does_not_start_leaves_no_folder(temporary, flags):
    with pytest.raises((bufsrv.Unavailable, ValueError)):
        bufsrv.Server(**flags)
    assert os.listdir(temporary) == []


@pytest.mark.parametrize("kind", ["tmp", "job", "orphan"])
def test_a_later_daemon_removes_the_temporary_folder_of_a_killed_one(temporary, serve, kind):
    prefix = f"{temporary}/bufsrv-{os.geteuid()}-{kind}"
    old, recent, running, mixed = (f"{prefix}-{index}" for index in range(4))
    named = f"{temporary}/named"
    for address in (old, recent, mixed, named):
        kill(serve(address)[0])
    serve(running)[1].put([1], "x", device="cpu")
    Path(mixed, "saved.npy").touch()
    for address in (old, running, mixed, named):
        os.utime(address, (0, 0))
    bufsrv.Server().close()
    assert set(map(str, Path(temporary).iterdir())) == {recent, running, mixed, named}
    assert os.listdir(mixed) == ["saved.npy"]
    assert bufsrv.connect(running).get("x").numpy() == 1


@pytest.mark.parametrize(
    ("has_name", "how"),
    [(False, signal.SIGKILL), (True, signal.SIGINT), (True, signal.SIGTERM), (True, signal.SIGHUP)],
)
def test_an_interrupted_get_leaves_no_file(client, tmp_path, has_name, how):
    client.put(np.zeros(256 * MIB, "uint8"), "x", device="cpu")
    # Without /proc, as on a file system without O_TMPFILE, the unfinished file has a name.
    # A wheel's program finds its libraries through /proc/self/exe.
    hide = f"mount -t tmpfs none /proc && mkdir /proc/self && ln -s '{PROGRAM}' /proc/self/exe"
    wrapper = with_mounts(hide) if has_name else []
    words = [PROGRAM, "get", "x", tmp_path / "x.npy", "--address", client.address]
    with subprocess.Popen(["env", "--default-signal", *wrapper, *words]) as get:

        def is_writing():
            # An open file is not enough: `get` tries an unnamed one before it makes a named one.
            try:
                return any(
                    each.readlink().parent == tmp_path and each.stat().st_size > 0
                    for each in Path(f"/proc/{get.pid}/fd").iterdir()
                )
            except FileNotFoundError:  # It has closed one meanwhile.
                return False

        eventually(is_writing)
        pause(get.pid)
        drafts = os.listdir(tmp_path)
        get.send_signal(how)
        get.send_signal(signal.SIGCONT)
    assert (get.returncode, len(drafts), os.listdir(tmp_path)) == (-how, has_name, [])
