"""The line that explains a write to read-only host memory, or a use of sleeping memory."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import bufsrv, ctypes, faulthandler, mmap, os, signal, sys
client = bufsrv.connect(sys.argv[1])
{before}
client.put([1], "w", device="cpu", readonly=True)
held, live = client.get("w"), client.follow("w")
{after}
{fault}
"""
FAULTS = {
    "ctypes.memset(held.ptr, 0, 1)": "wrote to read-only memory",
    "ctypes.memset(live.ptr, 0, 1)": "wrote to read-only memory",
    "at = live.ptr; live.sleep(); ctypes.string_at(at, 1)": "a follower that is asleep",
    "ctypes.memset(8, 0, 1)": None,
    "own = mmap.mmap(-1, 1, prot=mmap.PROT_READ); ctypes.memset(bufsrv.view(own).ptr, 0, 1)": None,
    "os.kill(os.getpid(), signal.SIGSEGV)": None,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("handler", ["none", "before", "after"])
def test_a_fault_ends_the_process_and_only_ours_are_explained(client, fault, handler):
    steps = {"before": "", "after": "", handler: "faulthandler.enable()"}
    arguments = [sys.executable, "-c", PROGRAM.format(fault=fault, **steps), client.address]
    ended = subprocess.run(arguments, stderr=subprocess.PIPE, text=True, timeout=60)
    ours = [line for line in ended.stderr.splitlines() if line.startswith("bufsrv:")]
    assert ended.returncode == -signal.SIGSEGV
    assert [FAULTS[fault] in line for line in ours] == ([True] if FAULTS[fault] else [])
    assert ("Fatal Python error" in ended.stderr) == (handler != "none")
