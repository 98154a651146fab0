"""Where a program that names no address finds its daemon."""

import fcntl
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from helpers import command, eventually, is_running

import bufsrv


@pytest.mark.parametrize("parent", [None, ""])
def test_it_is_in_tmp(default_folder, monkeypatch, parent):
    # The id makes the path too long, so the error shows it, and no daemon is reached or started.
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_JOB_ID", "7" * 90)
        patch.delenv("BUFSRV_TMPDIR") if parent is None else patch.setenv("BUFSRV_TMPDIR", parent)
        with pytest.raises(bufsrv.InvalidArgument, match=f"'/tmp/bufsrv-{os.geteuid()}-job-777"):
            bufsrv.connect()


def test_it_is_the_same_with_or_without_a_login(default_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    bufsrv.connect().put([1], "x", device="cpu")
    assert list(tmp_path.iterdir()) == []
    monkeypatch.delenv("XDG_RUNTIME_DIR")
    client = bufsrv.connect()
    assert (client.address, client.get("x").numpy().tolist()) == (default_folder, [1])


def test_each_slurm_job_has_a_daemon_and_leaves_no_folder(default_folder, monkeypatch):
    jobs = {"1": "1", "2": "2", "../3": "___3"}
    try:
        for job, name in jobs.items():
            monkeypatch.setenv("SLURM_JOB_ID", job)
            client = bufsrv.connect()
            assert (client.address, client.list()) == (f"{default_folder}-job-{name}", [])
            client.put([1], "x", device="cpu")
    finally:
        for name in jobs.values():
            command("stop", "--address", f"{default_folder}-job-{name}")
    eventually(lambda: os.listdir(os.path.dirname(default_folder)) == [])


@pytest.mark.parametrize("job", ["", "5"])
def test_an_idle_exit_removes_only_a_jobs_folder(default_folder, monkeypatch, job):
    monkeypatch.setenv("SLURM_JOB_ID", job)
    address = default_folder + (job and f"-job-{job}")
    with bufsrv.Server(address, idle_exit="2s") as server:
        keeper = psutil.Process(server.pid).ppid()
        eventually(lambda: not is_running(keeper))
    assert os.path.exists(address) == (not job)


@pytest.mark.parametrize("planted", ["link", "open"])
def test_a_planted_folder_gets_no_daemon(default_folder, tmp_path, planted):
    if planted == "link":
        os.symlink(tmp_path, default_folder)
    else:
        os.mkdir(default_folder)
        os.chmod(default_folder, 0o777)
    with pytest.raises(bufsrv.Unavailable, match=r"symbolic link|others can write"):
        bufsrv.connect()
    assert os.listdir(default_folder) == []


def test_the_daemon_holds_the_lock_that_tmpfiles_heeds(serve, folder):
    server, _ = serve(folder)
    opened = os.open(folder, os.O_RDONLY)
    try:
        with pytest.raises(BlockingIOError):
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
        server.close()
        fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.close(opened)


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd-tmpfiles")
def test_it_outlives_a_sweep(default_folder, tmp_path):
    parent = Path(default_folder).parent
    bufsrv.connect().put([1], "x", device="cpu")
    files = sorted(os.listdir(default_folder))
    (parent / "litter").touch()
    time.sleep(0.05)
    (tmp_path / "sweep.conf").write_text(f"e {parent} - - - 1ms\n")
    subprocess.run(["systemd-tmpfiles", "--clean", tmp_path / "sweep.conf"], check=True)
    assert not (parent / "litter").exists()
    assert sorted(os.listdir(default_folder)) == files
    assert bufsrv.connect().get("x").numpy().tolist() == [1]
