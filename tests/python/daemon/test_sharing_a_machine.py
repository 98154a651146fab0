"""Who made what and when, removal in bulk, `ls` and `top` on a terminal, and the scheduling."""

import json
import os
import re
import signal
import subprocess
import sys
import termios
import time

import numpy as np
import psutil
import pytest
from helpers import PROGRAM, command, eventually, report
from terminal import Terminal

import bufsrv

TRAIN = """
import multiprocessing, sys
import bufsrv

def publish(name):
    client = bufsrv.connect(sys.argv[1])
    client.convert(client.put([1], name, device="cpu"), name=f"{name}/converted")

if __name__ == "__main__":
    publish("parent")
    with bufsrv.connect(sys.argv[1]).writer("jobs", 8, mode="queue", device="cpu") as writer:
        writer.send(1)
    child = multiprocessing.get_context("spawn").Process(target=publish, args=["child"])
    child.start()
    child.join()
"""


def names(client):
    return [each.name for each in (*client.list(), *client.channels())]


def remove(client, *flags):
    result = command("rm", *flags, "--address", client.address)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_a_maker_is_known_after_it_has_exited(client, tmp_path):
    script, started = tmp_path / "train.py", time.monotonic()
    script.write_text(TRAIN)
    words = [sys.executable, "-X", "utf8", script, client.address, b"\x1b[2J \xff"]
    with subprocess.Popen(words) as process:
        assert process.wait(60) == 0
    listed = {each.name: each for each in (*client.list(), *client.channels())}
    assert {each.maker.program for each in listed.values()} == {"train.py"}
    assert all(0 < each.age < time.monotonic() - started for each in listed.values())
    line = f"{sys.executable} -X utf8 {script} {client.address} '\\u001b[2J \\xff'"
    maker = bufsrv.ProcessInfo(process.pid, os.geteuid(), "train.py", line)
    assert [listed[name].maker for name in ("parent", "parent/converted", "jobs")] == [maker] * 3
    assert listed["child"].maker.pid != process.pid
    assert report(client, "stat", "jobs")["maker"] == vars(maker)
    assert line in command("stat", "parent", "--address", client.address).stdout
    table = command("ls", "--address", client.address).stdout
    assert re.search(rf"\nparent +int64\[1\] +cpu +8 B +\d+s +train.py {process.pid}\n", table)

    client.get("parent").publish("parent")
    newer = client.list("parent")[0]
    assert (newer.maker.pid, newer.age < listed["parent"].age) == (os.getpid(), True)


def test_a_durable_name_keeps_its_age_and_maker_across_a_crash(serve):
    server, client = serve()
    client.put([1], "x", device="cpu", durable=True)
    pid, (before,), since = server.pid, client.list(), time.monotonic()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: server.pid != pid)
    client = bufsrv.connect(server.address)
    passed, (after,) = time.monotonic() - since, client.list()
    assert (after.maker, before.maker.pid) == (before.maker, os.getpid())
    assert before.age + passed <= after.age < 60


@pytest.mark.parametrize("durable", [False, True])
def test_loading_the_same_file_again_makes_its_name_new(serve, tmp_path, durable):
    server, client = serve()
    np.save(path := tmp_path / "x.npy", [1.0])
    first = {name: client.load(path, name, device="cpu", durable=durable) for name in "ab"}
    time.sleep(2)
    assert client.load(path, "a", device="cpu", durable=durable).version == first["a"].version
    if durable:
        os.kill(pid := server.pid, signal.SIGKILL)
        eventually(lambda: server.pid != pid)
        client = bufsrv.connect(server.address)
    renewed, old = client.list()
    assert old.age - renewed.age > 1.9
    assert remove(client, "--older-than", f"{old.age}s") == ["b"]


def test_python_lists_channels(client, device):
    client.put([1], "cam/buffer", device="cpu")
    with client.writer("cam/1", 8, device=device) as writer, client.writer("other", 8):
        with client.reader("cam/1") as reader:
            writer.send(1), writer.send(2), reader.recv()
            (found,) = client.channels("cam/")
        assert [each.name for each in client.channels()] == ["cam/1", "other"]
    assert (found.name, found.mode, found.device) == ("cam/1", "broadcast", device)
    assert (found.frames, found.depth, found.nbytes >= 64) == (2, 1, True)
    assert found.writers == found.readers == (found.maker.pid,) == (os.getpid(),)
    with pytest.raises(bufsrv.InvalidArgument, match="prefix"):
        client.channels(1)


def test_rm_by_prefix(client):
    many = [f"a/{index:03}" for index in range(600)]  # more than a page
    buffer = client.put([1], "a", device="cpu")
    for name in (*many, "a/\u202e", "b"):
        buffer.publish(name)
    with client.writer("a/open", 8) as writer, client.writer("b/open", 8):
        assert remove(client, "--prefix", "a/") == [*many, "a/\\u202e", "a/open"]
        assert (remove(client, "--prefix", "a/"), names(client)) == ([], ["a", "b", "b/open"])
        with pytest.raises(bufsrv.NotFound):
            writer.send(1)


def test_rm_by_age_spares_what_is_new_or_in_use(client):
    for name in ("a/old", "a/republished", "b/old"):
        client.put([1], name, device="cpu")
    writers = {name: client.writer(name, 8, mode="queue") for name in ("left", "read", "w", "z")}
    for writer in writers.values():
        writer.send(1)
    reader = client.reader("read")
    writers["left"].close(), writers["read"].close()
    assert remove(client, "--older-than", "7d") == []
    time.sleep(2)
    client.put([2], "a/republished", device="cpu")
    writers["z"].close()
    assert remove(client, "--older-than", "2s", "--prefix", "a/") == ["a/old"]
    assert remove(client, "--older-than", "2s") == ["b/old", "left"]
    assert names(client) == ["a/republished", "read", "w", "z"]
    reader.close()


@pytest.mark.parametrize(
    "flags",
    [
        ["--prefix", ""],
        ["--prefix="],
        ["--prefix", "", "--older-than=1ms"],
        ["--older-than", ""],
        ["--older-than=0s"],
        ["--older-than=7"],
        ["--older-than=-1d"],
        ["--prefix=x", "x"],
    ],
)
def test_rm_refuses_what_could_delete_too_much(client, flags):
    client.put([1], "x", device="cpu")
    assert command("rm", "--address", client.address, *flags).returncode == 2
    assert names(client) == ["x"]


def test_ls_fits_a_terminal_and_cuts_no_name(client):
    long = [f"experiments/{'x' * 40}/{end}" for end in "12"]
    for name in ("policy/weights", *long):
        client.empty((3, 224, 224), "float32", "cpu").publish(name)
    words = [PROGRAM, "ls", "--address", client.address]
    with client.writer("z", 8), Terminal(*words) as terminal:
        lines = terminal.expect("1w,0r").splitlines()
    assert max(map(len, lines)) <= 80
    assert (lines[1], lines[3]) == (*long,)
    assert lines[5].startswith("policy/weights  float32[3,224,224]  cpu")
    assert {lines[row].index("float32") for row in (2, 4, 5)} == {lines[0].index("ARRAY")}
    piped = command(*words[1:]).stdout.splitlines()
    assert [line.split()[0] for line in piped] == ["NAME", *long, "policy/weights"]


@pytest.mark.parametrize(
    ("how", "status"), [("q", 0), ("\x03", -signal.SIGINT), ("term", -signal.SIGTERM), ("stop", 1)]
)
def test_top_restores_the_terminal_however_it_ends(serve, how, status):
    server, client = serve()
    client.put([1], "x" * 100, device="cpu")
    interval = "50ms" if how == "stop" else "1h"
    with Terminal(PROGRAM, "top", "--interval", interval, "--address", server.address) as terminal:
        assert "xxx...\r\n" in terminal.expect("\x1b[J")
        assert not terminal.modes()[3] & termios.ECHO
        actions = {"term": terminal.process.terminate, "stop": server.close}
        actions.get(how, lambda: terminal.type(f"other keys {how}"))()
        assert terminal.process.wait(20) == status
        assert terminal.modes() == terminal.first_modes


def test_top_gives_the_terminal_back_while_it_is_stopped(client):
    script = f"{PROGRAM} top --interval=1h --address {client.address}; echo paused; read; fg"
    with Terminal("bash", "-mc", script) as terminal:
        terminal.expect("\x1b[J")
        terminal.type("\x1a")
        terminal.expect("paused")
        assert terminal.modes() == terminal.first_modes
        terminal.type("\n")
        eventually(lambda: terminal.modes() != terminal.first_modes)
        terminal.type("q")
        assert terminal.process.wait(20) == 0


def test_top_shows_command_lines(client, spawn):
    child = spawn(client.address, "held = client.put([1], device='cpu'); send(0); receive()")
    child.receive()
    text = command("top", "--interval=1ms", "--address", client.address).stdout
    assert re.search(rf" {child.pid} +{os.path.basename(sys.executable)} -c '\\u000aimport", text)


def findings():
    return {each["check"]: each for each in json.loads(command("doctor", "--json").stdout)}


def may_lower_nice():
    return subprocess.check_output(["nice", "-n5", "nice", "-n-5", "nice"]) == b"0\n"


@pytest.mark.parametrize("privileged", [True, False])
def test_a_daemon_that_starts_by_itself_drops_its_callers_scheduling(default_folder, privileged):
    if privileged and not may_lower_nice():
        pytest.skip("needs CAP_SYS_NICE")
    words = ["nice", "-n7", "chrt", "--batch", "0", "taskset", "-c", min(os.sched_getaffinity(0))]
    if not privileged:
        words += ["prlimit", "--nice=0"]
        words += ["setpriv", "--bounding-set=-sys_nice"] if os.geteuid() == 0 else []
    code = "import bufsrv; bufsrv.connect()"
    subprocess.run([*map(str, words), sys.executable, "-c", code], check=True)
    serving = psutil.Process(json.loads(command("stat", "--json").stdout)["pid"])
    nice = 0 if privileged else min(os.nice(0) + 7, 19)
    for process in (serving, serving.parent()):
        assert (process.nice(), os.sched_getscheduler(process.pid)) == (nice, os.SCHED_OTHER)
        assert os.sched_getaffinity(process.pid) >= os.sched_getaffinity(0)
    finding = findings()["scheduling"]
    assert f"at nice {nice}," in finding["detail"]
    assert ("low priority" in (finding["remedy"] or "")) == (not privileged)


def test_doctor_reports_the_limits_that_a_daemon_was_started_with(default_folder):
    core = str(min(os.sched_getaffinity(0)))
    words = ["prlimit", "--nofile=999", "chrt", "--idle", "0", "taskset", "-c", core]
    subprocess.run([*words, PROGRAM, "serve", "--detach"], check=True)
    found = findings()
    assert found["descriptors"]["detail"] == "the daemon may open 999"
    assert "under SCHED_IDLE, on 1 of" in found["scheduling"]["detail"]
    assert found["descriptors"]["result"] == found["scheduling"]["result"] == "note"
