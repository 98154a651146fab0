"""A library or a command meets a daemon that has another protocol number."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from google.protobuf import empty_pb2, unknown_fields
from helpers import command, eventually, is_running
from safetensors.torch import load_file

import bufsrv

AUTOSTARTED = ["--detach", "--idle-exit=60"]
GREETINGS = {99: "c80163", 0: "0a0909" + "01" * 8}  # protocol = 99; a welcome with no number


@pytest.fixture
def other(default_folder, serve, tmp_path):
    """Starts other_daemon.py at the default folder. Returns the real daemon behind it."""
    fronts = []

    def start(flags=AUTOSTARTED, protocol=99):
        server, client = serve()
        client.close()
        shutil.copy(Path(__file__).with_name("other_daemon.py"), tmp_path / "serve")
        front = subprocess.Popen(
            [sys.executable, "serve", *flags, "--address", default_folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=tmp_path,
            env=os.environ | {"BEHIND": server.address, "GREETING": GREETINGS[protocol]},
        )
        fronts.append(front)
        assert front.stdout.readline() == b"ready\n"
        return server

    yield start
    for front in fronts:
        front.communicate()


def assert_refused(address, protocol=99):
    before = os.stat(f"{address}/session.sock").st_ino
    with pytest.raises(bufsrv.Unavailable) as failure:
        bufsrv.connect(address)
    message = str(failure.value)
    assert f"is bufsrv {bufsrv.__version__} (protocol {protocol}), and this library" in message
    assert f"this library is bufsrv {bufsrv.__version__} (protocol " in message
    assert all(words in message for words in ("bufsrv get", "bufsrv stop", f"--address {address}"))
    assert os.stat(f"{address}/session.sock").st_ino == before


@pytest.mark.parametrize("protocol", GREETINGS)
def test_an_idle_daemon_that_a_library_started_is_replaced_and_not_stopped(other, protocol):
    old = other(protocol=protocol)
    with bufsrv.connect() as client:
        client.put([1], "x", device="cpu")
    # So a client that had got in at the last moment would have lost nothing.
    assert bufsrv.connect(old.address).list() == []


def test_racing_forked_children_replace_it_once(other, spawn):
    other()
    code = """
        import multiprocessing
        fork = multiprocessing.get_context("fork")
        barrier = fork.Barrier(4)
        def put():
            barrier.wait(60)
            bufsrv.connect().put([1], str(os.getpid()), device="cpu")
        children = [fork.Process(target=put) for _ in range(4)]
        for child in children:
            child.start()
        send([child.join() or child.exitcode for child in children])
    """
    assert spawn(None, code).result() == [0] * 4
    assert len(bufsrv.connect().list()) == 4


@pytest.mark.parametrize("has", ["client", "name", "channel", "reference"])
def test_a_daemon_in_use_stays(other, default_folder, has):
    client = bufsrv.connect(other().address)
    if has == "name":
        client.put([1], "x", device="cpu")
    if has == "channel":
        with client.writer("c", 8, mode="queue", device="cpu") as writer:
            writer.send(1)
        del writer
    if has == "reference":
        pickle.dumps(client.put([1], device="cpu"))
    if has != "client":
        client.close()
        eventually(lambda: json.loads(command("stat", "--json").stdout)["clients"] == 0)
    assert_refused(default_folder)


@pytest.mark.parametrize("flags", [[], [*AUTOSTARTED, "--gpu-memory=vmm"]])
def test_a_daemon_that_somebody_started_stays(other, default_folder, flags):
    other(flags, protocol=0)
    assert_refused(default_folder, protocol=0)


def test_a_daemon_at_another_address_stays(other, default_folder, monkeypatch):
    other()
    with monkeypatch.context() as patch:
        patch.setenv("BUFSRV_TMPDIR", f"{default_folder}-elsewhere")
        assert_refused(default_folder)


def test_doctor_reports_the_mismatch(other):
    other()
    result = command("doctor", "--json")
    (failed,) = [each for each in json.loads(result.stdout) if each["result"] == "failed"]
    assert (result.returncode, failed["check"]) == (1, "daemon")
    assert f"protocol 99; this is version {bufsrv.__version__}" in failed["detail"]
    assert "bufsrv stop" in failed["remedy"]


def test_the_commands_save_its_data_and_stop_it(other, tmp_path):
    def run(*words):
        result = command(*words, cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    server = other()
    with bufsrv.connect(server.address) as client:
        client.put(np.arange(6), "array", device="cpu", readonly=True)
        client.put({"w": torch.ones(3).to(torch.float8_e5m2fnuz)}, "bundle", device="cpu")
    assert [item["name"] for item in json.loads(run("ls", "--json"))] == ["array", "bundle"]
    assert "float8_e5m2fnuz" in run("stat", "bundle")
    run("get", "array", "a.npy")
    run("get", "bundle", "b.safetensors")
    assert np.load(tmp_path / "a.npy").tolist() == list(range(6))
    assert load_file(tmp_path / "b.safetensors")["w"].float().tolist() == [1] * 3
    run("rm", "array")
    assert json.loads(run("stat", "--json"))["names"] == 1
    run("stop")
    assert not is_running(server.pid)


def test_the_daemons_first_message_has_what_any_version_reads(client):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
        peer.settimeout(20)
        peer.connect(f"{client.address}/session.sock")
        message = empty_pb2.Empty.FromString(peer.recv(4096))
    fields = {each.field_number: each.data for each in unknown_fields.UnknownFieldSet(message)}
    assert fields[25] >= 1
    assert f"the daemon is bufsrv {bufsrv.__version__}".encode() in fields[2]
    assert 1 not in fields
