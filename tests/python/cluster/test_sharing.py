"""share() and fetch(), within a node and between two."""

import multiprocessing
import os
import pickle
import random
import signal
import sys
import time

import numpy as np
import psutil
import pytest
import ray
from helpers import DTYPES, MIB, assert_same_bits, eventually, is_running, noise, write_slowly
from nodes import run
from probes import arrival, check_pattern, count_transfers, pattern

import bufsrv
from bufsrv.ray import connect, fetch, share


def test_each_node_has_one_daemon_which_outlives_the_task_that_started_it(nodes):
    node = nodes.add()
    starters = [node.new_worker() for _ in range(2)]

    def start(name):
        with connect() as client:
            client.put([1], name, device="cpu")
            return client.address

    addresses = ray.get([each.run.remote(start, str(i)) for i, each in enumerate(starters)])
    assert addresses[0] == addresses[1] != connect().address
    for each in starters:
        ray.kill(each)
    assert node.run(lambda: [item.name for item in connect().list()]) == ["0", "1"]

    pid = node.daemon_pid()
    next(each for each in node.host.processes() if each.name() == "raylet").kill()
    eventually(lambda: not is_running(pid))
    nodes.kill(node)


@pytest.mark.parametrize(("given", "kept"), [("MIG-1a,MIG-2b", "MIG-1a,MIG-2b"), ("0", None)])
def test_the_agent_and_its_daemon_see_every_gpu_or_the_named_mig_instances(nodes, given, kept):
    # With the second variable, Ray hides the GPUs from an actor that has reserved none.
    node = nodes.add(CUDA_VISIBLE_DEVICES=given, RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="1")
    try:
        assert node.in_agent(lambda _: os.environ.get("CUDA_VISIBLE_DEVICES")) == kept
        assert psutil.Process(node.daemon_pid()).environ().get("CUDA_VISIBLE_DEVICES") == kept
    finally:
        nodes.kill(node)


def test_on_one_node_all_have_the_same_memory(nodes, device):
    buf, sent = connect().zeros(64 * MIB, "uint8", device), count_transfers(nodes.here)
    ref = share(buf)
    assert fetch(ref).ptr == buf.ptr
    nodes.here.run(lambda ref: bufsrv.copy(np.uint8(7), fetch(ref)), ref)
    assert (buf.numpy() == 7).all()
    assert (nodes.here.used_bytes(), sent()) == (64 * MIB, 0)
    assert len(pickle.dumps(ref)) < 1000


def test_workers_that_ask_together_share_one_transfer_and_one_copy(nodes, device):
    workers, sent = [nodes.there.worker(i) for i in range(3)], count_transfers(nodes.here)
    ray.get([each.run.remote(lambda: connect().address) for each in workers])
    ref = share(connect().put(pattern(99 * MIB + 4), device=device))
    assert ray.get([each.run.remote(check_pattern, ref) for each in workers]) == [device] * 3
    assert sent() == 1
    assert nodes.there.client().stats().buffers == 1
    run(workers[0], lambda ref: bufsrv.copy(np.uint32(7), fetch(ref)[:1]), ref)
    assert run(workers[1], lambda ref: fetch(ref)[:2].numpy().tolist(), ref) == [7, 1]


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "other"), [("cpu", "cuda:0"), ("cuda:0", "cpu")])
def test_another_device_gets_its_copy_from_within_the_node(nodes, source, other):
    ref, sent = share(connect().put(pattern(20 * MIB), device=source)), count_transfers(nodes.here)
    for node in (nodes.here, nodes.there):
        assert [node.run(check_pattern, ref, each) for each in (other, None)] == [other, source]
        assert node.client().stats().buffers == 2
    assert sent() == 1


@pytest.mark.gpu
def test_a_worker_that_sees_no_gpu_gets_a_host_copy(nodes):
    ref = share(connect().put(pattern(MIB), device="cuda"))
    worker = nodes.here.new_worker()
    run(worker, lambda: os.environ.update(CUDA_VISIBLE_DEVICES=""))
    assert run(worker, check_pattern, ref) == "cpu"
    with pytest.raises(bufsrv.Unavailable):
        run(worker, check_pattern, ref, "cuda")


@pytest.mark.gpu
def test_share_waits_for_queued_writes(nodes, side):
    buf = connect().zeros(1024, "int32", "cuda")
    write_slowly(buf.torch(), side)
    ref = share(buf, stream=side)
    assert nodes.there.run(lambda ref: fetch(ref).numpy().tolist(), ref) == [7] * 1024


def test_every_dtype_and_any_view_arrive_intact(nodes, device):
    rng, choose, client = np.random.default_rng(0), random.Random(0), connect()
    shapes = [(), (0,), (3, 0, 2), (7,), (5, 6, 7), (2, 1500, 1100), (2, 3 * MIB + 1)]
    for index, dtype in enumerate(DTYPES):
        for shape in (shapes[index % 5], shapes[5 + index % 2] if index < 6 else (9, 4)):
            array = noise(rng, shape, dtype)
            key = (*(slice(None, None, choose.choice([1, 1, -1, 2])) for _ in shape), ...)
            axes = choose.sample(range(len(shape)), len(shape))
            view = client.put(array, device=device)[key].permute(axes)
            assert_same_bits(nodes.there.run(arrival, share(view))[0], array[key].transpose(axes))


def test_a_bundle_keeps_its_ties_its_order_and_its_label(nodes, device):
    rng, client = np.random.default_rng(1), connect()
    arrays = {dtype: noise(rng, (300, 301), dtype) for dtype in reversed(DTYPES)}
    arrays |= {"tied ☃": arrays["int8"], "empty": np.zeros((0, 2)), "scalar": np.array(2.5)}
    bundle = client.put(arrays, "model", device=device, metadata={"step": "1"})
    ref = share(bundle)
    client.delete("model")
    values, *label = nodes.there.run(arrival, ref)
    assert (list(values), label) == (list(arrays), ["model", bundle.version, {"step": "1"}])
    for key, array in arrays.items():
        assert_same_bits(values[key], array)
    assert nodes.there.run(lambda ref: (b := fetch(ref))["int8"].ptr == b["tied ☃"].ptr, ref)
    assert nodes.there.used_bytes() == nodes.here.used_bytes()
    assert nodes.there.run(arrival, share(client.put({}, device=device)))[0] == {}


def test_a_ref_outlives_the_actor_that_made_it_and_kept_it(nodes):
    def make():
        sys.kept = [share(connect().put(pattern(MIB), device="cpu")) for _ in range(2)]
        return sys.kept

    maker = nodes.there.new_worker()
    pid = run(maker, os.getpid)
    unopened = maker.run.remote(lambda: make()[0])
    opened = run(maker, lambda: sys.kept[1])
    nodes.there.run(lambda: None)
    os.kill(pid, signal.SIGKILL)
    # Until the home node has given up on the maker, its tokens still count.
    key = opened._where.key
    eventually(lambda: nodes.there.in_agent(lambda agent: agent._items[key].tokens) <= 2, 60)
    assert check_pattern(opened) == nodes.here.run(check_pattern, unopened) == "cpu"


def test_a_ref_that_is_only_an_argument_lives_as_long_as_the_call(nodes):
    def value(ref):
        time.sleep(0.3)
        return fetch(ref).numpy().item()

    def pass_on(ref, worker):
        return [worker.run.remote(value, ref)]

    def new(number):
        return share(connect().put([number], device="cpu"))

    worker, task = nodes.there.worker(), ray.remote(value).options(**nodes.there.placed)
    worker.run.remote(time.sleep, 0.3)  # so that the arguments wait
    results = [
        worker.run.remote(value, new(0)),
        worker.run.remote(lambda refs: value(*refs), [new(1)]),
        task.remote(ref=new(2)),
        task.remote(nodes.here.run(new, 3)),
        *nodes.here.run(pass_on, new(4), worker),
    ]
    assert ray.get(results, timeout=60) == [0, 1, 2, 3, 4]


def test_a_forked_child_opens_what_is_here_and_is_refused_the_rest(nodes):
    def in_child(fetched, other):
        assert fetch(fetched).numpy() == 1
        for call in connect, lambda: fetch(other), lambda: fetch(fetched, name="x"):
            with pytest.raises(bufsrv.Unavailable, match="forked child"):
                call()

    def fork(*refs):
        fetch(refs[0])
        child = multiprocessing.get_context("fork").Process(target=in_child, args=refs)
        child.start()
        child.join(30)
        child.kill()
        return child.exitcode, fetch(refs[1]).numpy().item()

    refs = [share(connect().put([value], device="cpu")) for value in (1, 2)]
    assert nodes.there.run(fork, *refs) == (0, 2)


def test_sharing_ends_the_makers_writes_to_a_read_only_buffer(nodes, device):
    buf = connect().zeros(4, "int64", device, readonly=True)
    bufsrv.copy(np.arange(4), buf)
    ref = share(buf[1:])
    with pytest.raises(bufsrv.InvalidArgument, match="read-only"):
        bufsrv.copy(np.ones(4, np.int64), buf)
    assert nodes.there.run(arrival, ref)[0].tolist() == [1, 2, 3]


def test_the_last_reference_frees_every_copy_but_not_a_view(nodes):
    ref = nodes.there.run(lambda: share(connect().put(pattern(MIB), device="cpu")))
    view, result = fetch(ref).numpy(), nodes.here.worker().run.remote(check_pattern, ref)
    stale, boxed = pickle.dumps(ref), ray.put({"nested": [ref]})
    ray.get(result)
    del ref
    time.sleep(0.3)
    assert nodes.there.used_bytes() == MIB
    del boxed
    eventually(lambda: nodes.there.used_bytes() == 0)
    eventually(lambda: not nodes.here.in_agent(lambda agent: [*agent._items]))
    assert np.array_equal(view, pattern(MIB))
    del view
    eventually(lambda: nodes.here.used_bytes() == 0)
    for node in (nodes.here, nodes.there):
        with pytest.raises(bufsrv.NotFound, match="fetch: the data is gone"):
            node.run(lambda: fetch(pickle.loads(stale)))


def test_a_node_relays_its_copy_by_sharing_it(nodes):
    first = share(connect().put(pattern(MIB), device="cpu"))
    second = nodes.there.run(lambda ref: share(fetch(ref)), first)
    del first
    eventually(lambda: nodes.here.used_bytes() == 0)
    assert (check_pattern(second), nodes.there.used_bytes()) == ("cpu", MIB)


def test_a_buffer_of_another_daemon_on_the_node_is_shared_where_it_lies(nodes, client):
    buf = client.put(pattern(MIB), device="cpu")
    ref = share(buf)
    assert fetch(ref).ptr == buf.ptr
    assert (nodes.there.run(check_pattern, ref), nodes.here.used_bytes()) == ("cpu", 0)


def test_bad_arguments_are_refused(nodes):
    client = connect()
    buf = client.put([1], device="cpu")
    ref = share(buf)
    with client.writer("c", 8, device="cpu") as writer, client.reader("c") as reader:
        writer.send(1)
        with pytest.raises(bufsrv.InvalidArgument, match="a frame's memory"):
            share(reader.recv())
    buf.close()
    for call, complaint in [
        (lambda: share(np.zeros(1)), "not ndarray; make one with"),
        (lambda: share(buf), "closed"),
        (lambda: fetch(ray.put(ref)), r"ray.get\(\) it first"),
        (lambda: fetch(ref, "tpu"), "'tpu' is unknown"),
        (lambda: fetch(ref, name=""), "fetch: .*name"),
        (lambda: fetch(ref, name="a\nb"), "control character"),
        (lambda: fetch(ref, name=7), "a name must be"),
        (lambda: fetch(ref, timeout=-1), "not -1"),
        (lambda: fetch(ref, timeout=float("nan")), "not nan"),
    ]:
        with pytest.raises(bufsrv.InvalidArgument, match=complaint):
            call()
    with pytest.raises(bufsrv.Unavailable, match="fetch: there is no GPU 99"):
        fetch(ref, "cuda:99")


def test_without_a_cluster_none_is_started(spawn):
    code = """
        from bufsrv._ray.refs import connect
        try:
            connect()
        except bufsrv.Unavailable as error:
            send(str(error))
    """
    assert "call ray.init() first" in spawn(None, code).result()
