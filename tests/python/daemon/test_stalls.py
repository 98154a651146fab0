"""A call that has returned keeps no buffer, however long the thread that has replied is stalled."""

import psutil
import pytest
from helpers import MIB, built

SIZE = 4 * MIB
ROUNDS = 10


@pytest.fixture
def client(serve, monkeypatch):
    """Its daemon has room for SIZE on each device."""
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", built("slow_sender"))
        server, client = serve(memory_limit=SIZE)
    assert any("slow_sender" in each.path for each in psutil.Process(server.pid).memory_maps())
    return client


def test_a_closed_buffer_makes_room_for_the_next(client, device):
    for _ in range(ROUNDS):
        client.zeros(SIZE, "uint8", device).close()
    assert client.stats().used_bytes == 0


def test_a_name_that_came_back_can_be_evicted_again(client, device):
    client.put([1], "x", device=device, readonly=True, evictable=True).close()
    for _ in range(ROUNDS):
        client.follow("x").close()
        client.evict("x")
    assert client.list()[0].resident == (device == "cpu")
