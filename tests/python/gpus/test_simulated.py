"""Runs other tests on two simulated GPUs. There `device` is cuda:1, and the default is cuda:0."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT

ACROSS = ["gpus/test_two_gpus.py"]
BUFFERS = ["buffers/test_buffers.py", "buffers/test_conversions.py", "buffers/test_views.py"]
VALUES = ["buffers/test_values.py", "programs/test_get_or_put.py"]
DAEMON = ["daemon/test_stalls.py"]
CHANNELS = ["channels/test_channels.py"]
CALLS = [  # those that need no framework on the GPU
    "calls/test_call_values.py::test_sizes_may_change_from_call_to_call",
    "calls/test_call_values.py::test_buffers_bundles_and_memory_maps_count_as_their_arrays",
    "calls/test_call_deaths.py::test_a_killed_caller_costs_nothing_and_leaves_nothing",
    "calls/test_call_deaths.py::test_stubs_and_replicas_go_on_after_a_restart",
]
WEIGHTS = [
    "weights/test_bundles.py",
    "weights/test_load.py",
    "live/test_evict.py",
    "live/test_numpy_follows.py",
]
# The simulated GPUs are small and slow, and their memory counts as the process's.
TOO_LARGE = "2_to_the_32 or host_memory_does_not_grow"


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("host", "files", "at_least"),
    [
        ("peers", ACROSS + BUFFERS + VALUES + DAEMON + CHANNELS + CALLS + WEIGHTS, 140),
        ("old", ACROSS + CHANNELS, 60),  # with no peer access
    ],
)
def test_on_two_simulated_gpus(simulate, host, files, at_least):
    simulate(host)
    chosen = f"(cuda:1 or test_two_gpus) and not ({TOO_LARGE})"
    words = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    result = subprocess.run(words, cwd=ROOT / "tests/python", stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    assert result.returncode == 0
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= at_least
