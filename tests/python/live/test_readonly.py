"""Buffers that nobody can write to."""

import copy
import os
import pickle
import signal

import numpy as np
import pytest
import torch
from helpers import command, need, report

import bufsrv


def published(stored):
    stored.publish("x")
    return stored


def saved(folder):
    np.save(folder / "x.npy", np.zeros(3, "float32"))
    return folder / "x.npy"


MAKERS = {
    "put": lambda client, _, **how: client.put(np.zeros(3, "float32"), "x", **how),
    "load": lambda client, folder, **how: client.load(saved(folder), "x", **how),
    "zeros": lambda client, _, **how: published(client.zeros(3, "float32", **how)),
    "convert": lambda client, _, **how: client.convert(client.put([0.0]), name="x", **how),
    "stack": lambda client, _, **how: client.stack([client.put([0.0])], name="x", **how),
    "get_or_put": lambda client, _, **how: client.get_or_put("x", lambda: [0.0], **how),
}


@pytest.mark.parametrize("maker", MAKERS)
def test_no_call_of_ours_writes_to_one(client, device, tmp_path, maker):
    made = MAKERS[maker](client, tmp_path, device=device, readonly=True, evictable=True)
    one = client.put(1.0, device=device)
    for buffer in made, client.get("x"), client.follow("x"), pickle.loads(pickle.dumps(made[:1])):
        assert buffer.readonly
        assert "read-only" in repr(buffer)
        for write in bufsrv.copy, client.copy:
            with pytest.raises(bufsrv.InvalidArgument, match="read-only"):
                write(one, buffer)
        with pytest.raises(bufsrv.InvalidArgument, match="read-only"):
            buffer.ipc_handle()
    with pytest.raises(bufsrv.InvalidArgument, match="read-only"):
        client.copy(one, "x")
    assert not client.get("x").numpy().any()
    (listed,) = client.list()
    assert (listed.readonly, listed.evictable, listed.resident) == (True, True, True)


@pytest.mark.parametrize("maker", MAKERS)
def test_evictable_needs_readonly(client, tmp_path, maker):
    with pytest.raises(bufsrv.InvalidArgument, match="evictable needs readonly"):
        MAKERS[maker](client, tmp_path, readonly=False, evictable=True)
    assert client.list() == []


def test_its_maker_fills_it_until_publish(client, device):
    bundle = client.zeros({"b": (2, "float32"), "a": (2, "float32")}, device=device, readonly=True)
    entry = bundle["a"]
    assert (bundle.readonly, entry.readonly, list(bundle)) == (False, False, ["b", "a"])
    entry.torch().fill_(3)
    client.copy(entry, bundle["b"], scale=2)
    bundle.publish("x")
    assert (bundle.readonly, entry.readonly) == (True, True)
    values = {key: each.tolist() for key, each in client.get("x").numpy().items()}
    assert values == {"a": [3, 3], "b": [6, 6]}


ROUTES = {
    "get": "target = client.get('x')",
    "follow": "target = client.follow('x')",
    "reference": "target = receive()",
    "put": "target = client.put([0.0], 'x', device=device, readonly=True)",
    "put with no name": "target = client.put([0.0], device=device, readonly=True)",
    "zeros": "target = client.zeros(1, 'float32', device, readonly=True); target.publish('x')",
    "convert": "target = client.convert('x', device=device, name='x', readonly=True)",
}


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, pytest.mark.whole_gpu])]
)
def test_a_write_fails_in_its_own_process_and_nobody_else_notices(client, spawn, device):
    original = client.put([0.0], "x", device=device, readonly=True)
    write = """
if device == "cpu":
    import ctypes, resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.memset(target.ptr, 1, 4)
import torch
try:
    target.torch().add_(1)
    torch.cuda.synchronize()
except RuntimeError:
    os.kill(os.getpid(), 11)
"""
    children = [
        spawn(client.address, f"device = {device!r}\n{route}{write}") for route in ROUTES.values()
    ]
    children[list(ROUTES).index("reference")].send(original)
    endings = {
        route: child.process.wait(120) for route, child in zip(ROUTES, children, strict=True)
    }
    assert endings == dict.fromkeys(ROUTES, -signal.SIGSEGV)
    assert original.numpy().tolist() == client.convert("x").numpy().tolist() == [0]


def test_exports_say_read_only_where_they_can_and_work_everywhere(client, device):
    buffer = client.put(np.arange(4, dtype="float32"), device=device, readonly=True)
    for tensor in buffer.torch(), torch.as_tensor(buffer, device=device), torch.from_dlpack(buffer):
        assert (tensor.data_ptr(), tensor.sum()) == (buffer.ptr, 6)
    assert bufsrv.view(buffer.__dlpack__(max_version=(1, 1))).readonly
    assert need("jax").dlpack.from_dlpack(buffer).sum() == buffer.jax().sum() == 6
    if device == "cpu":
        assert memoryview(buffer).readonly
        for array in buffer.numpy(), np.asarray(buffer), np.from_dlpack(buffer):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 1
    else:
        assert buffer.__cuda_array_interface__["data"] == (buffer.ptr, True)
        assert need("cupy").asarray(buffer).sum() == buffer.cupy().sum() == 6
        assert buffer.numba().copy_to_host().sum() == 6


def test_copies_of_one_are_writable(client, device):
    buffer = client.put([1], "x", device=device, readonly=True)
    for other in copy.deepcopy(buffer), client.put(buffer), client.convert("x"):
        other.torch().add_(1)
        assert (other.readonly, other.numpy()[0], buffer.numpy()[0]) == (False, 2, 1)


def test_a_small_one_protects_none_of_its_neighbours(client, device):
    before = client.put([1], device=device)
    client.put([2], "x", device=device, readonly=True)
    client.delete("x")
    for buffer in before, client.put([1], device=device):
        assert buffer.torch().add_(1).item() == 2


def test_load_reads_again_only_for_what_the_name_lacks(client, device, tmp_path):
    path = saved(tmp_path)
    plain = client.load(path, "x", device=device, readonly=False)
    plain.torch().fill_(7)
    safe = client.load(path, "x", device=device, readonly=True)
    assert (safe.version > plain.version, safe.numpy().any()) == (True, False)
    assert client.load(path, "x", device=device).version == safe.version
    evictable = client.load(path, "x", device=device, readonly=True, evictable=True)
    assert evictable.version > safe.version


def test_get_or_put_gives_nothing_writable_in_place_of_one(client):
    version = client.put([1], "x").version
    with pytest.raises(bufsrv.InvalidArgument, match="'x' exists, and is writable"):
        client.get_or_put("x", lambda: [2], readonly=True)
    assert client.get("x").version == version


def test_it_is_still_read_only_after_a_restart(serve, device):
    server, client = serve()
    client.put({"w": [1]}, "x", device=device, durable=True, readonly=True, evictable=True)
    os.kill(server.pid, signal.SIGKILL)
    with bufsrv.connect(server.address) as client:
        entry = client.get("x")["w"]
        entry.publish("entry")
        assert (entry.readonly, client.list("x")[0].evictable) == (True, True)
        with pytest.raises(bufsrv.InvalidArgument, match="read-only"):
            client.copy(entry, "entry")


def test_the_command_makes_one(client, tmp_path):
    arguments = "put", "x", saved(tmp_path), "--address", client.address, "--evictable"
    assert "--writable" in command(*arguments, "--writable").stderr
    assert command(*arguments).returncode == 0
    described = report(client, "stat", "x")
    assert [described[key] for key in ("readonly", "evictable", "resident")] == [True] * 3
