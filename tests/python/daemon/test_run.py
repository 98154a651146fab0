"""`bufsrv run`: a command with a daemon of its own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import PROGRAM, command, eventually, is_running
from terminal import Terminal

import bufsrv

# Prints its address, and then the name of each signal. At SIGTERM it asks the daemon, and exits.
REPORTS_SIGNALS = f"""
import os, signal, subprocess
watched = [signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGTERM]
signal.pthread_sigmask(signal.SIG_BLOCK, watched)
print(os.environ["BUFSRV_ADDRESS"], "is ready", flush=True)
while (number := signal.sigwait(watched)) != signal.SIGTERM:
    print(number.name, flush=True)
print("ls gave", subprocess.run([{PROGRAM!r}, "ls"], capture_output=True).returncode, flush=True)
"""


@pytest.fixture
def start():
    """Starts a run that lasts until its input closes. Returns it, and its daemon's address."""
    runs = []

    def start_one():
        words = [PROGRAM, "run", "--", "sh", "-c", "echo $BUFSRV_ADDRESS; exec cat"]
        runs.append(subprocess.Popen(words, stdin=-1, stdout=-1, text=True))
        return runs[-1], runs[-1].stdout.readline().strip()

    yield start_one
    for run in runs:
        with run:
            run.kill()


def test_the_command_gets_its_words_input_and_daemon_and_nothing_is_left():
    script = 'cat; echo "$BUFSRV_ADDRESS" "$@" >&2; "$0" stat --json >&2; exit 7'
    words = ["sh", "-c", script, PROGRAM, "--", "[a,b]", "--help"]
    result = command("run", "--memory-limit", "cpu=8M", "--", *words, input="typed")
    first, stats = result.stderr.split("\n", 1)
    address, *passed = first.split()
    assert (result.returncode, result.stdout, passed) == (7, "typed", words[4:])
    assert json.loads(stats)["devices"]["cpu"]["limit_bytes"] == 8 << 20
    assert (os.path.exists(address), is_running(json.loads(stats)["pid"])) == (False, False)


def test_concurrent_and_nested_runs_are_apart(start):
    (_, first), (_, second) = start(), start()
    bufsrv.connect(first).put([1], "model", device="cpu")
    assert bufsrv.connect(second).list() == []
    nested = command("run", "--", PROGRAM, "ls", "--json", env={"BUFSRV_ADDRESS": first})
    assert json.loads(nested.stdout) == []
    assert [each.name for each in bufsrv.connect(first).list()] == ["model"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGPIPE])
def test_death_by_a_signal_is_passed_on(number):
    words = [sys.executable, "-m", "bufsrv", "run", "--", "sh", "-c", f"kill -{int(number)} $$"]
    assert subprocess.run(words).returncode == -number


def test_a_crash_of_the_daemon_is_reported_though_its_log_is_removed():
    script = (
        'cd "$BUFSRV_ADDRESS"; kill -9 $(cat daemon.pid);'
        "until grep -q again daemon.log; do sleep 0.01; done"
    )
    result = command("run", "--", "sh", "-c", script)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "[bufsrv]" in line, "killed by signal 9" in line) == (0, True, True)


def test_failures_to_start(tmp_path):
    (tmp_path / "plain").touch()
    for program, status in (("no-such-program", 127), (tmp_path / "plain", 126), (tmp_path, 126)):
        result = command("run", "--", program)
        assert (result.returncode, f"cannot run '{program}'" in result.stderr) == (status, True)
    result = command("run", "--devices=99", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert "the daemon did not start: --devices" in result.stderr


@pytest.mark.parametrize("flag", ["--detach", "--supervised", "--idle-exit=5", "--address=x"])
def test_flags_that_make_no_sense_are_refused(flag):
    result = command("run", flag, "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (2, "")
    assert f"does not take '{flag}'" in result.stderr


@pytest.mark.parametrize("words", [[], ["--"], ["echo", "-n"], ["echo", "--", "echo"]])
def test_the_command_must_follow_two_dashes(words):
    result = command("run", *words)
    assert (result.returncode, "after --" in result.stderr) == (2, True)


def test_a_killed_run_takes_its_command_daemon_and_folder_along(start):
    run, address = start()
    children = [each.pid for each in psutil.Process(run.pid).children(recursive=True)]
    assert len(children) == 3
    run.kill()
    eventually(lambda: not any(map(is_running, children)) and not os.path.exists(address))


def test_the_folder_of_a_killed_daemon_is_removed(start):
    run, address = start()
    psutil.Process(int(Path(address, "daemon.pid").read_text())).parent().kill()
    run.stdin.close()
    assert (run.wait(20), os.path.exists(address)) == (0, False)


def test_each_signal_arrives_once_and_the_daemon_outlasts_ctrl_c():
    with Terminal(PROGRAM, "run", "--", sys.executable, "-c", REPORTS_SIGNALS) as terminal:
        address = terminal.expect(" is ready").split()[0]
        # While `run` is stopped, a second SIGINT cannot merge with the terminal's.
        terminal.process.send_signal(signal.SIGSTOP)
        terminal.type("\x03")
        shown = terminal.expect("SIGINT")
        terminal.process.send_signal(signal.SIGCONT)
        for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
            terminal.process.send_signal(number)
            shown += terminal.expect(number.name)
        terminal.process.terminate()
        shown += terminal.expect("ls gave 0")
        assert (terminal.process.wait(20), os.path.exists(address)) == (0, False)
    assert [shown.count(name) for name in ("SIGINT", "SIGUSR1", "SIGHUP")] == [2, 1, 1]


def test_a_hangup_reaches_the_command_of_a_session_leader():
    with Terminal(PROGRAM, "run", "--", "sh", "-c", "echo ready; exec sleep 60") as terminal:
        terminal.expect("ready")
        terminal.hang_up()
        assert terminal.process.wait(20) == -signal.SIGHUP


def test_a_shell_can_stop_and_continue_a_run_that_reads_the_terminal():
    script = f"""{PROGRAM} run -- sh -c 'echo ready; read x; echo "got $x"'; echo paused; fg"""
    with Terminal("bash", "-mc", script) as terminal:
        terminal.expect("ready\r\n")
        terminal.type("\x1a")
        terminal.expect("paused\r\n")
        terminal.type("this\n")
        terminal.expect("got this")
        assert terminal.process.wait(20) == 0


def test_a_replica_and_a_caller_that_outlive_their_run_do_not_wait_for_ever(start, spawn):
    run, address = start()
    code = """
        try:
            send("ready")
            {}
        except bufsrv.Unavailable as error:
            send(str(error))
    """
    waits = ["client.serve('f', abs, framework='numpy')", "client.stub('g')(1)"]
    children = [spawn(address, code.format(wait)) for wait in waits]
    assert [child.receive() for child in children] == ["ready", "ready"]
    run.stdin.close()
    for child in children:
        assert "its `bufsrv run` or Server has ended" in child.result()


def test_the_folder_is_in_bufsrv_tmpdir(folder):
    printed = command("run", "--", "printenv", "BUFSRV_ADDRESS", env={"BUFSRV_TMPDIR": folder})
    assert (os.path.dirname(printed.stdout), os.listdir(folder)) == (folder, [])
