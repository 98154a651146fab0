"""The public interface changes only together with its checked-in list."""

import importlib.util
import os

import interface
import pytest


@pytest.mark.parametrize("part", interface.PARTS)
def test_the_interface_is_as_listed(part):
    if part == "bufsrv.ray" and importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray")
    listed = {
        line for line in interface.LIST.read_text().splitlines() if line.startswith(f"{part}: ")
    }
    found = set(interface.describe(part))
    assert listed
    assert {"gone": sorted(listed - found), "new": sorted(found - listed)} == {
        "gone": [],
        "new": [],
    }, (
        "A line that is gone may break programs, and then needs an upgrade step in CHANGELOG.md."
        " To rewrite the list: python tests/python/release/interface.py"
    )


def test_the_daemon_takes_the_documented_values_of_its_flags(serve):
    _, client = serve(
        memory_limit="cpu=64MiB,cuda=50%",
        client_limit="cpu=32M",
        max_clients=5,
        max_names=5,
        max_references=5,
        devices="cpu",
        group=os.getgid(),
        metrics_port=0,
        log_level="warning",
        ticket_ttl="1m",
        pool_ttl=0.5,
        idle_exit="1h",
    )
    assert client.put([1], device="cpu").numpy().tolist() == [1]
