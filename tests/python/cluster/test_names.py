"""fetch(ref, name=...), and the followers of that name."""

import sys

import numpy as np
import pytest
import ray
import torch
from helpers import MIB, eventually
from nodes import run
from probes import make, stalled

import bufsrv
from bufsrv.ray import connect, fetch, share


@pytest.fixture(autouse=True)
def delete_names(nodes):
    yield
    for node in nodes.all:
        with node.client() as client:
            for item in client.list():
                client.delete(item.name)


def version(value, name=None, client=None):
    return (client or connect()).put([value], name, device="cpu", readonly=True)


def publish(ref, name="policy"):
    """Returns what fetch gave, and the name's value and version afterwards."""
    fetched, named = fetch(ref, name=name), connect().get(name)
    return fetched.numpy().item(), named.numpy().item(), named.version


def test_workers_that_race_publish_once_and_the_name_outlives_the_ref(nodes):
    workers = [nodes.there.worker(index) for index in range(3)]
    ref = share(connect().put([7], device="cpu", readonly=True, metadata={"step": "7"}))
    [(_, value, number)] = set(ray.get([each.run.remote(publish, ref) for each in workers * 2]))
    del ref
    eventually(lambda: nodes.here.used_bytes() == 0)
    named = nodes.there.client().get("policy")
    assert (value, named.version, named.metadata) == (7, number, {"step": "7"})
    assert nodes.there.client().stats().buffers == 1


@pytest.mark.parametrize("where", ["here", "there"])
def test_an_older_ref_never_replaces_a_newer(nodes, where):
    node = getattr(nodes, where)
    refs = [share(version(value)) for value in range(5)]
    seen = [node.run(publish, refs[index])[:2] for index in (1, 0, 3, 2, 1, 4)]
    assert seen == [(1, 1), (0, 1), (3, 3), (2, 3), (1, 3), (4, 4)]
    assert node.run(publish, share(fetch(refs[0])))[1] == 0  # To go back, share it again.
    node.client().delete("policy")
    assert node.run(publish, refs[2])[1] == 2


def test_the_versions_of_one_name_count_in_their_own_order(nodes):
    old, new = version(1, "weights"), version(2, "weights")
    refs = [share(new), share(old)]
    assert [nodes.there.run(publish, ref)[1] for ref in refs] == [2, 2]


def test_a_newer_ref_that_overtakes_an_older_stays(nodes):
    old = make(readonly=True)
    new = share(connect().put([], device="cpu", readonly=True))  # which has no chunk to stall
    with stalled(nodes.there) as waiting:
        result = nodes.there.worker().run.remote(lambda ref: len(fetch(ref, name="policy")), old)
        eventually(waiting)
        assert nodes.there.client().list() == []
        run(nodes.there.worker(1), lambda ref: len(fetch(ref, name="policy")), new)
    assert ray.get(result) == 16 * MIB
    assert nodes.there.client().get("policy").shape == (0,)


def test_the_source_keeps_a_name_that_its_maker_has_published(nodes):
    first = share(version(1, "policy"))
    newest = version(2, "policy")
    assert nodes.here.run(publish, first) == (1, 2, newest.version)
    assert nodes.here.run(publish, share(newest)) == (2, 2, newest.version)


def test_each_source_has_its_own_order(nodes):
    ours = [share(version(value)) for value in (1, 2)]
    theirs = nodes.there.run(lambda: share(version(9)))
    refs = [ours[1], theirs, ours[0], ours[1], theirs, share(version(3))]
    assert [nodes.there.run(publish, ref)[1] for ref in refs] == [2, 9, 9, 9, 9, 3]


def test_a_buffer_of_another_daemon_gets_the_name_in_the_nodes_own(nodes, client):
    assert publish(share(version(5, "policy", client)))[:2] == (5, 5)
    assert connect().follow("policy").readonly
    assert [item.name for item in client.list()] == ["policy"]


def test_the_name_comes_after_a_timeout_and_a_channels_name_is_refused(nodes):
    ref = nodes.there.run(make, "cpu", MIB, True)
    with pytest.raises(bufsrv.Timeout):
        fetch(ref, name="../é", timeout=0)
    assert connect().follow("../é", timeout=20).nbytes == MIB
    writer = connect().writer("frames", 8, device="cpu")
    with writer, pytest.raises(bufsrv.InvalidArgument, match="channel"):
        fetch(ref, name="frames")


def test_a_packed_model_follows_a_trainer_on_another_node(nodes, device):
    def update(ref):
        assert fetch(ref, name="policy").unpack()["step"] == int(fetch(ref).metadata["step"])
        if not hasattr(sys, "live"):
            sys.live = connect().follow("policy")
            sys.model = sys.live.unpack()["model"]
        sys.live.refresh()
        return sys.model.weight.data_ptr(), sys.model(torch.ones(300, device=device)).tolist()

    model, addresses = torch.nn.Linear(300, 2000, device=device), set()
    for step in range(3):
        torch.nn.init.constant_(model.weight, step)
        packed = bufsrv.pack({"model": model, "step": step})
        ref = share(
            connect().put(packed, device=device, readonly=True, metadata={"step": f"{step}"})
        )
        address, output = nodes.there.run(update, ref)
        addresses.add(address)
        assert np.allclose(output, model(torch.ones(300, device=device)).tolist())
    assert len(addresses) == 1
    nodes.there.run(lambda: (delattr(sys, "live"), delattr(sys, "model")))
