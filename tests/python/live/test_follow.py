"""Followers: the same addresses, from one version to the next."""

import collections
import os
import pickle
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import MIB, SLOW, eventually, paused

import bufsrv


@pytest.fixture
def put(client, device):
    return lambda source, **how: (
        client.put(source, "x", device=device, readonly=True, **how).version
    )


def test_each_follower_moves_when_it_chooses_and_an_old_version_goes_with_its_last(serve, device):
    _, client = serve()

    def put(value):
        source = {"w": np.full(4 * MIB, value, "uint8")}
        client.put(source, "x", device=device, readonly=True, metadata={"step": str(value)})

    put(1)
    first, second = client.follow("x"), client.follow("x")
    entry, tensor, other = first["w"], first.torch()["w"], second.torch()["w"]
    assert (first.refresh(), first.refresh(0.01)) == (False, False)
    put(2), put(3)
    assert (tensor[-1], client.stats().used_bytes) == (1, 8 * MIB)
    assert first.refresh() is True
    assert (tensor[-1], other[-1], tensor.data_ptr()) == (3, 1, first["w"].ptr)
    assert first.metadata == entry.metadata == {"step": "3"}
    assert first.version == entry.version == client.get("x").version > second.version
    assert second.refresh()
    eventually(lambda: client.stats().reserved_bytes == 4 * MIB)
    client.delete("x")
    assert not first.refresh()
    first.close(), second.close()
    assert (tensor[0], first.metadata) == (3, {"step": "3"})
    del entry, tensor, other
    eventually(lambda: client.stats().reserved_bytes == 0)


def test_one_array_and_no_bytes(client, put):
    for shape in (2, 3), (0, 3), ():
        put(np.ones(shape))
        live = client.follow("x")
        tensor = live.torch()
        put(np.zeros(shape))
        assert live.refresh()
        live.sleep(), live.wake()
        assert (tensor.shape, tensor.any()) == (shape, False)


def test_follow_and_refresh_wait(client, put):
    with pytest.raises(bufsrv.NotFound):
        client.follow("x")
    threading.Timer(0.05, put, [[1]]).start()
    live = client.follow("x", timeout=None)
    threading.Timer(0.05, put, [[2]]).start()
    assert (live.refresh(timeout=None), live.numpy().tolist()) == (True, [2])


A, B = np.ones(2, "float32"), np.ones(2, "float32")


@pytest.mark.parametrize(
    ("newer", "cause"),
    [
        ({"a": A, "b": B}, "it has no 'c'"),
        ({"a": A, "b": B, "c": A, "d": B}, "'d' is new"),
        ({"a": A, "b": B.reshape(1, 2), "c": A}, r"'b' is float32\(1, 2\), and was float32\(2,\)"),
        ({"a": A, "b": B.astype("int32"), "c": A}, r"'b' is int32\(2,\), and was float32"),
        ({"a": A, "b": B, "c": A.copy()}, "'c' is no longer tied to 'a'"),
        ({"a": A, "b": A, "c": A}, "'b' is tied to 'a'"),
        (A, "it is one array, and was a bundle"),
    ],
)
def test_a_version_that_differs_is_named_and_changes_nothing(client, put, newer, cause):
    version = put({"a": A, "b": B * 2, "c": A})
    live, sleeper = client.follow("x"), client.follow("x")
    sleeper.sleep()
    put(newer)
    for move in live.refresh, sleeper.wake:
        with pytest.raises(bufsrv.InvalidArgument, match=cause):
            move()
    assert (live.version, live["b"].numpy().tolist()) == (version, [2, 2])
    assert client.list()[0].holders == ()
    put({"a": A, "b": B * 3, "c": A})
    live.refresh(), sleeper.wake()
    assert live["b"].numpy()[0] == sleeper["b"].numpy()[0] == 3


def test_only_a_read_only_name_can_be_followed(client, put, device):
    put([1])
    live = client.follow("x")
    client.put([2], "x", device=device)
    for call in live.refresh, lambda: client.follow("x"):
        with pytest.raises(bufsrv.InvalidArgument, match="'x' is not read-only"):
            call()
    for method in "refresh", "sleep", "wake":
        with pytest.raises(bufsrv.InvalidArgument, match="not a follower"):
            getattr(client.get("x"), method)()
    for call in live.refresh, live.wake:
        with pytest.raises(bufsrv.InvalidArgument, match="timeout"):
            call(-1)
    live.close()
    with pytest.raises(bufsrv.InvalidArgument, match="closed"):
        live.refresh()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("wrap", [dict, bufsrv.pack])
def test_the_order_of_the_keys_makes_no_difference(client, put, seed, wrap):
    rng = random.Random(seed)
    sizes = {f"k{index}": rng.choice([0, 1, 64, 64, 300]) for index in range(12)}

    def version(base):
        arrays = {key: torch.full([size], base + int(key[1:])) for key, size in sizes.items()}
        arrays["tied"] = arrays["k3"]
        return dict(rng.sample(list(arrays.items()), len(arrays)))

    put(wrap(version(0)))
    live = client.follow("x")
    tensors = live.torch() if wrap is dict else live.unpack()
    put(wrap(newer := version(100)))
    assert live.refresh()
    assert {k: v.tolist() for k, v in tensors.items()} == {k: v.tolist() for k, v in newer.items()}


def test_a_packed_object_is_keyed_by_path_and_its_pickle_may_change(client, put):
    def version(value, note):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
        torch.nn.init.constant_(model[0].weight, value)
        odd = collections.OrderedDict({"a\nb": [np.ones(1)], "x" * 2000: np.ones(1)})
        by_object = {(1, 2): torch.ones(1), (3, 4): torch.ones(1)}
        return bufsrv.pack({"model": model, "note": note, "odd": odd, "by": by_object})

    put(version(1, "short"))
    live = client.follow("x")
    assert {"model.0.weight", r"odd.a\nb.0"} < set(live)
    assert len(live) == 6
    first = live.unpack()
    for value, note in (2, "long" * MIB), (3, ""):
        put(version(value, note))
        assert live.refresh()
        assert (first["model"][0].weight[0, 0], first["note"]) == (value, "short")
        assert live.unpack()["note"] == note
    put(bufsrv.pack({"other": torch.ones(2, 2)}))
    with pytest.raises(bufsrv.InvalidArgument, match=r"it has no '.*', and has 'other'"):
        live.refresh()


@pytest.mark.parametrize("square", [torch.arange(4).view(2, 2), np.arange(4).reshape(2, 2)])
def test_the_same_values_stored_in_another_order_are_refused(client, put, square):
    put(bufsrv.pack({"w": square}))
    live = client.follow("x")
    put(bufsrv.pack({"w": (square.T * 1).T}))  # which is laid out as the first
    assert live.refresh()
    put(bufsrv.pack({"w": square.T}))
    with pytest.raises(bufsrv.InvalidArgument, match=r"no 'w', and has 'w \(with its axes"):
        live.refresh()
    assert client.follow("x").unpack()["w"].tolist() == square.T.tolist()
    put({"w": square})
    with pytest.raises(bufsrv.InvalidArgument, match="not a packed object"):
        live.refresh()


def test_a_wait_keeps_no_other_call_out_and_ends_when_the_client_closes(client, put):
    put([1])
    own = bufsrv.connect(client.address)
    live = own.follow("x")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(live.refresh, None)
        time.sleep(0.2)
        assert not live.refresh(0.01)
        live.sleep()
        assert client.list()[0].holders == ()
        live.wake(10)
        own.close()
        with pytest.raises(bufsrv.InvalidArgument, match="closed"):
            waiting.result()
    put([2])
    assert (live.refresh(1), live.numpy()[0]) == (True, 2)


def test_asleep_it_holds_nothing_and_refuses_to_be_used(client, put):
    put({"w": [1]})
    live = client.follow("x")
    entry, tensor = live["w"], live["w"].torch()
    live.sleep(), live.sleep()
    assert client.list()[0].holders == ()
    assert "asleep" in repr(live)
    uses = live.refresh, live.torch, live.unpack, entry.numpy, lambda: pickle.dumps(live)
    for use in *uses, lambda: client.convert(entry), lambda: entry.publish("y"):
        with pytest.raises(bufsrv.InvalidArgument, match="asleep"):
            use()
    client.delete("x")
    with pytest.raises(bufsrv.NotFound):
        live.wake()
    for value in 2, 3:  # The second time, it is awake.
        version = put({"w": [value]})
        live.wake()
        assert (tensor.item(), live.version) == (value, version)


def test_what_is_made_from_a_follower_keeps_that_version(client, put):
    put([1])
    live = client.follow("x")
    others = pickle.loads(pickle.dumps(live)), client.convert(live)
    live.publish("best")
    put([2])
    assert (live.refresh(), live.name) == (True, "x")
    assert [each.numpy()[0] for each in (live, *others, client.get("best"))] == [2, 1, 1, 1]


def test_threads_may_refresh_and_look_at_once(client, put):
    put([0])
    live = client.follow("x")

    def follow():
        moves = 0
        while live.metadata.get("step") != "50":
            moves += live.refresh()
        return moves

    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(follow) for _ in range(3)]
        for step in range(1, 51):
            put([step], metadata={"step": str(step)})
        assert 1 <= sum(result.result() for result in results) <= 50
    assert live.numpy()[0] == 50


def test_ctrl_c_ends_a_wait_and_leaves_it_usable(client, put, spawn):
    put([1])
    child = spawn(
        client.address,
        """
        live = client.follow("x")
        try:
            send("waiting")
            live.refresh(timeout=None)
        except KeyboardInterrupt:
            send(live.numpy().tolist())
        send((live.refresh(timeout=None), live.numpy().tolist()))
        """,
    )
    child.receive()
    time.sleep(0.1)
    os.kill(child.pid, signal.SIGINT)
    assert child.receive() == [1]
    put([2])
    assert child.result() == (True, [2])


def test_a_timeout_holds_while_the_daemon_is_paused(serve):
    server, client = serve()
    client.put([1], "x", device="cpu", readonly=True)
    live = client.follow("x")
    with paused(server.pid):
        with pytest.raises(bufsrv.Timeout):
            live.refresh(0.1)
        live.sleep()
        with pytest.raises(bufsrv.Timeout):
            live.wake(0.1)
    live.wake()
    assert live.numpy()[0] == 1


def test_a_forked_child_follows_by_itself(client, spawn):
    client.put([1], "x", device="cpu", readonly=True)
    child = spawn(
        client.address,
        """
        live = client.follow("x")
        array = live.numpy()
        client.put([2], "x", device="cpu", readonly=True)
        if os.fork() == 0:
            seen = [int(array[0]), live.refresh(), int(array[0])]
            live.sleep(), live.wake()
            send([*seen, int(array[0])])
            sys.exit()
        status = os.wait()[1]
        send([status, int(array[0]), live.refresh(), int(array[0])])
        """,
    )
    assert (child.receive(), child.result()) == ([1, True, 2, 2], [0, 1, True, 2])


def test_it_goes_on_after_the_daemon_restarts(serve, device):
    server, client = serve()
    client.put([1], "x", device=device, readonly=True)
    live, pid = client.follow("x"), server.pid
    tensor = live.torch()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: server.pid != pid)
    assert (live.refresh(), tensor.item()) == (False, 1)
    client.put([2], "x", device=device, readonly=True)
    assert (live.refresh(), tensor.item()) == (True, 2)
    assert client.list()[0].holders == (os.getpid(),)


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["refresh", "sleep", "close"])
def test_queued_work_reads_the_version_that_it_was_queued_on(client, side, change):
    client.put(torch.ones(MIB), "x", device="cuda", readonly=True)
    live = client.follow("x")
    tensor, result = live.torch(), torch.zeros(MIB, device="cuda")
    client.put(torch.zeros(MIB), "x", device="cuda", readonly=True)
    torch.add(tensor, 0, out=result)  # which loads the kernel
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW)
        torch.add(tensor, 1, out=result)
    del tensor
    getattr(live, change)()
    side.synchronize()
    assert (result == 2).all()


@pytest.mark.gpu
def test_a_refresh_during_a_capture_is_refused_and_breaks_nothing(client):
    client.put(torch.ones(4), "x", device="cuda", readonly=True)
    live = client.follow("x")
    tensor, graph = live.torch(), torch.cuda.CUDAGraph()
    client.put(torch.zeros(4), "x", device="cuda", readonly=True)
    with torch.cuda.graph(graph):
        result = tensor + 1
        for change in live.refresh, live.sleep:
            with pytest.raises(bufsrv.InvalidArgument, match="captur"):
                change()
    for expected in 2, 1:
        graph.replay()
        assert result[0] == expected
        live.refresh()
