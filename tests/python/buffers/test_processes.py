"""References between processes, and forks."""

import io
import multiprocessing
import pickle
import time

import numpy as np
import pytest
import torch
from helpers import assert_buffers_left, command, eventually, report

import bufsrv


def test_a_slice_pickles_to_another_process(client, device, spawn):
    child = spawn(None, "buf = receive(); send((buf.numpy().tolist(), buf.name, buf.metadata))")
    child.send(client.put(np.arange(8), "x", device=device, metadata={"k": "v"})[3:5])
    assert child.result() == ([3, 4], "x", {"k": "v"})


def test_a_reference_is_small(client):
    assert len(pickle.dumps(client.empty(1 << 26, "uint8", "cpu"))) < 300


def test_a_reference_outlives_its_maker_and_can_be_forwarded(client, device, spawn):
    reference = spawn(
        client.address, f"send(pickle.dumps(client.put([4], device='{device}')))"
    ).result()
    relay = spawn(None, "send(pickle.dumps(pickle.loads(receive())))")
    relay.send(reference)
    assert pickle.loads(relay.result()).numpy().tolist() == [4]


def test_a_reference_holds_until_it_is_first_opened(serve):
    _, client = serve()
    reference = pickle.dumps(client.put([4], device="cpu"))
    assert client.stats().buffers == 1
    first = pickle.loads(reference)
    assert pickle.loads(reference).ptr == first.ptr
    del first
    assert_buffers_left(client, 0)
    late = pickle.loads(reference)
    with pytest.raises(bufsrv.NotFound, match="opened before, or has expired"):
        late.numpy()


def test_an_unopened_reference_lasts_as_long_as_its_sender(serve, spawn):
    server, client = serve(ticket_ttl=0.1, memory_limit="4MiB")
    code = """
        with client:
            references = [pickle.dumps(client.put([4], name, device="cpu")) for name in ("a", None)]
            references.append(pickle.dumps(client.zeros(1 << 20, "uint8", "cpu")))
        send(references)
        receive()
    """
    sender = spawn(server.address, code)
    references = sender.receive()
    eventually(lambda: client.stats().clients == 1)  # The sender has no session left.
    time.sleep(0.6)
    assert pickle.loads(references[1]).numpy().tolist() == [4]

    assert report(client, "stat", "a")["senders"] == [sender.pid]
    assert f"from pid {sender.pid}" in command("stat", "a", "--address", client.address).stdout
    (shown,) = report(client, "top", "--interval=10ms")["senders"]
    assert shown == {"pid": sender.pid, "device": "cpu", "buffers": 2, "nbytes": (1 << 20) + 256}
    assert report(client, "stat")["senders"] == [shown]
    assert f" {sender.pid} " in command("stat", "--address", client.address).stdout
    with pytest.raises(bufsrv.OutOfMemory, match=f"unopened references: pid {sender.pid} "):
        client.empty(4 << 20, "uint8", "cpu")

    sender.send()
    eventually(lambda: client.stats().buffers == 1)  # though the sender is a zombie
    with pytest.raises(bufsrv.NotFound, match="ticket-ttl"):
        pickle.loads(references[2]).torch()


@pytest.mark.parametrize("value", [[1.0], {"w": [1.0]}])
def test_a_checkpoint_refuses_a_reference(serve, value):
    _, client = serve()
    with client.put(value, device="cpu") as stored:
        with pytest.raises(bufsrv.InvalidArgument, match=r"save its torch\(\)"):
            torch.save({"model": stored}, io.BytesIO())
        for protocol in range(4):
            with pytest.raises(bufsrv.InvalidArgument, match="protocols below 4"):
                pickle.dumps(stored, protocol)
    assert_buffers_left(client, 0)


def test_unpickling_never_raises(serve, folder):
    server, client = serve(folder)
    reference = pickle.dumps(client.put([4], device="cpu"))
    server.close()
    time.sleep(0.05)
    with pickle.loads(reference) as buf:
        assert "did not open" in repr(buf)
        assert pickle.dumps(buf) == reference
        with pytest.raises(bufsrv.Unavailable):
            assert buf.shape
    serve(folder)
    with pytest.raises(bufsrv.NotFound, match="restarted"):
        pickle.loads(reference).numpy()
    with pytest.raises(bufsrv.InvalidArgument, match="not a reference"):
        buf.__reduce__()[0](b"\xff garbage").numpy()


def double(buf):
    bufsrv.copy(buf, buf, scale=2)
    return buf


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_buffers_pass_through_a_pool(client, device, method):
    rows = client.put(np.arange(12).reshape(4, 3), device=device)
    with multiprocessing.get_context(method).Pool(2) as pool:
        returned = pool.map(double, list(rows))
    assert [row.ptr for row in returned] == [row.ptr for row in rows]
    assert rows.numpy().ravel().tolist() == list(range(0, 24, 2))


def test_a_forking_data_loader_leaves_the_parent_whole(device, spawn):
    code = f"""
        from torch.utils.data import DataLoader
        with bufsrv.Server() as server:
            client = bufsrv.connect(server.address)
            tensor = client.put([1, 2], device="{device}").torch()
            loader = DataLoader(range(8), num_workers=2, multiprocessing_context="fork")
            total = sum(int(batch) for _ in range(2) for batch in loader)
            send((total, client.stats().buffers, client.stats().clients, tensor.tolist()))
    """
    assert spawn(None, code).result() == (56, 1, 1, [1, 2])


def test_import_loads_no_framework_and_lists_need_none(client, spawn):
    code = """
        client.put([[1.5]], "x", device="cpu")
        with open("/proc/self/maps") as maps:
            send([name for name in ("numpy", "torch", "cupy", "jax", "numba", "pycuda", "grpc")
                  if name in sys.modules] + ["gpu" for line in maps if "/dev/nvidia" in line])
    """
    assert spawn(client.address, code).result() == []
    assert client.get("x").numpy().tolist() == [[1.5]]
