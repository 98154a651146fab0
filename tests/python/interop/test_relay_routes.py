"""Which node of a Ray cluster takes a read-only buffer from which."""

import random
from collections import Counter

import pytest
from helpers import MIB

from bufsrv._ray.relays import Link, Relays


def join(relays, count):
    return {str(index): relays.route(str(index), f"node {index}") for index in range(count)}


def route_of(sources, transfer):
    route = []
    while transfer is not None:
        assert transfer not in route
        route.append(transfer)
        transfer = sources[transfer]
    return route


@pytest.mark.parametrize(
    ("nbytes", "widest", "deepest"), [(16 << 30, 1, 100), (64 * MIB, 4, 52), (4096, 100, 1)]
)
def test_a_large_buffer_goes_down_a_chain_and_a_small_one_straight(nbytes, widest, deepest):
    sources = join(Relays(nbytes, Link()), 100)
    assert max(Counter(sources.values()).values()) <= widest
    assert max(len(route_of(sources, each)) for each in sources) <= deepest


def test_a_link_that_has_been_quick_makes_the_routes_shorter():
    def deepest(nbytes):
        sources = join(Relays(nbytes, link), 100)
        return max(len(route_of(sources, each)) for each in sources)

    link = Link()
    link.note(MIB, 1e-6)
    assert deepest(256 * MIB) > 50
    link.note(1 << 30, 1)
    assert deepest(256 * MIB) < 12
    assert deepest(16 << 30) == 100


def test_only_a_whole_transfer_from_the_home_node_shows_the_links_speed():
    link = Link()
    relays, unknown = Relays(1 << 30, link), link.hop_bytes
    join(relays, 3)
    relays.end("2", is_whole=True)
    relays.end("0", is_whole=False)
    assert relays.route("1", "node 1") is None
    relays.end("1", is_whole=True)
    assert link.hop_bytes == unknown
    assert relays.route("3", "node 3") is None
    relays.end("3", is_whole=True)
    assert link.hop_bytes > unknown


def test_the_node_below_a_failed_relay_takes_its_place():
    relays = Relays(1 << 30, Link())
    assert list(join(relays, 4).values()) == [None, "0", "1", "2"]
    assert relays.route("2", "node 2") == "0"
    # Its link is back, and it wrongly blames its source.
    assert relays.route("1", "node 1") == "3"
    assert relays.route("late", "node 9") == "1"


def test_nodes_that_come_late_share_the_whole_copies_out():
    relays = Relays(1 << 30, Link())
    for transfer in join(relays, 3):
        relays.end(transfer, is_whole=transfer != "1")
    assert [relays.route(late, late) for late in "abc"] == [None, "0", "2"]


def test_a_restarted_node_is_not_sent_to_itself_or_below_it():
    relays = Relays(1 << 30, Link())
    join(relays, 3)
    assert relays.route("again", "node 1") == "0"


@pytest.mark.parametrize("seed", range(20))
def test_no_route_runs_in_a_circle_and_all_get_past_the_dead(seed):
    choose = random.Random(seed)
    relays = Relays(choose.choice([MIB, 16 * MIB, 1 << 30]), Link())
    sources, dead, whole = join(relays, 30), set(), set()
    for _ in range(100):
        transfer, luck = choose.choice(sorted(sources.keys() - dead - whole)), choose.random()
        if luck < 0.08:
            dead.add(transfer)
        elif luck < 0.16:
            whole.add(transfer)
            sources[transfer] = None
            relays.end(transfer, is_whole=True)
        else:  # whether or not its source is at fault
            sources[transfer] = relays.route(transfer, f"node {transfer}")
            route_of(sources, transfer)
    for _ in range(2 * len(dead) + 1):
        for transfer in sorted(sources.keys() - dead):
            if sources[transfer] in dead:
                sources[transfer] = relays.route(transfer, f"node {transfer}")
    assert not any(dead & {*route_of(sources, each)} for each in sources.keys() - dead)
