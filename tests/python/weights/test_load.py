"""Files in and out: load, `bufsrv put` and `bufsrv get`."""

import copy
import json
import os
import pickle
import pty
import signal
import subprocess
import threading

import numpy as np
import psutil
import pytest
import torch
from checkpoints import sparse_npy, write_sharded
from helpers import (
    DTYPES,
    MIB,
    NUMPY_DTYPES,
    PROGRAM,
    assert_same_bits,
    command,
    eventually,
    noise,
    pause,
)  # fmt: skip
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import bufsrv


def every_kind():
    rng = np.random.default_rng(0)
    shapes = [(), (0, 2), (3, 5), (7,)]
    arrays = {f'{d} é"{s}': noise(rng, s, d) for d in DTYPES if d != "complex128" for s in shapes}
    return arrays | {"large": noise(rng, (3, 1_200_001), "float16")}


def as_tensors(arrays):
    return {key: bufsrv.view(array).torch() for key, array in arrays.items()}


def assert_same_arrays(actual, expected):
    assert set(actual) == set(expected)
    for key, array in expected.items():
        assert_same_bits(bufsrv.view(actual[key]).numpy(), array)


def test_it_reads_what_the_safetensors_library_writes(client, device, tmp_path):
    arrays = every_kind()
    metadata = {"format": "pt", "big": "x" * 70_000}
    save_file(as_tensors(arrays), tmp_path / "m.safetensors", metadata)
    bundle = client.load(tmp_path / "m.safetensors", "m", device=device)
    assert (bundle.name, bundle.device, bundle.metadata) == ("m", device, metadata)
    assert_same_arrays(client.get("m"), arrays)


def test_long_metadata_is_kept_whole(serve, tmp_path):
    server, client = serve()
    metadata = {"big": "x" * 3 * MIB} | {str(number): "" for number in range(70_000)}
    save_file({"w": torch.ones(1)}, tmp_path / "in.safetensors", metadata)
    bundle = client.load(tmp_path, "m", device="cpu", durable=True)
    assert pickle.loads(pickle.dumps(bundle)).metadata == copy.deepcopy(bundle).metadata == metadata
    bundle.publish("again", bundle.metadata)
    os.kill(server.pid, signal.SIGKILL)
    with bufsrv.connect(server.address) as client:
        assert client.get("m").metadata == client.follow("m").metadata == metadata
    out = tmp_path / "out.safetensors"
    assert command("get", "m", out, "--address", server.address).returncode == 0
    assert safe_open(out, "pt").metadata() == metadata


@pytest.mark.parametrize("shards", [1, 2])
def test_metadata_past_the_limit_is_refused(client, tmp_path, shards):
    homes = {f"w{number}": f"{number}.safetensors" for number in range(shards)}
    for key, file in homes.items():
        save_file({key: torch.ones(1)}, tmp_path / file, {key: "x" * (4 * MIB // shards)})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(bufsrv.InvalidArgument, match="metadata has over 4194304 bytes; save"):
        client.load(tmp_path, "m")


def test_a_dtype_casts_the_floats_alone(client, device, tmp_path):
    tensors = {"f": torch.randn(3, 700_001), "h": torch.randn(5).half(), "i": torch.arange(999)}
    save_file(tensors, tmp_path / "m.safetensors")
    loaded = client.load(tmp_path, "m", dtype=torch.bfloat16, device=device).torch()
    for key, tensor in tensors.items():
        expected = tensor if key == "i" else tensor.bfloat16()
        torch.testing.assert_close(loaded[key].cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("byte_order", "<>")
def test_it_reads_every_kind_of_npy(client, device, tmp_path, order, byte_order):
    rng = np.random.default_rng(0)
    cases = [(dtype, shape) for dtype in NUMPY_DTYPES for shape in [(), (2, 0), (2, 3, 4)]]
    cases += [("int32", (2, 3, 700_001)), ("complex64", (300_001, 3))]
    for index, (dtype, shape) in enumerate(cases):
        array = noise(rng, shape, dtype)
        saved = array.byteswap(inplace=False) if byte_order == ">" else array
        saved = np.array(saved.view(array.dtype.newbyteorder(byte_order)), order=order)
        with open(tmp_path / f"{index}.npy", "wb") as file:
            np.lib.format.write_array(file, saved, version=(1 + index % 3, 0))
    for index, (dtype, shape) in enumerate(cases):
        loaded = client.load(tmp_path / f"{index}.npy", "x", device=device)
        expected = np.load(tmp_path / f"{index}.npy")
        expected = (expected.byteswap() if byte_order == ">" else expected).view(dtype)
        assert (type(loaded), loaded.shape) == (bufsrv.Buffer, shape)
        assert_same_bits(loaded.numpy(), expected)


def test_an_npy_is_cast_whatever_its_dtype(client, device, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6, dtype=">i2").reshape(2, 3).T)
    loaded = client.load(tmp_path / "x.npy", "x", dtype="float32", device=device)
    assert (loaded.dtype, loaded.numpy().tolist()) == ("float32", [[0, 3], [1, 4], [2, 5]])


SHARDED = {"a": [0], "b": [1], "c": [2]}


def values(bundle):
    return {key: array.tolist() for key, array in bundle.numpy().items()}


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_an_index_loads_however_it_was_saved(client, tmp_path, start, line_end):
    index = write_sharded(tmp_path)
    index.write_bytes((start + index.read_text().replace("\n", line_end)).encode())
    assert values(client.load(index, "index")) == values(client.load(tmp_path, "folder")) == SHARDED


def test_the_index_decides_between_shards(client, tmp_path):
    write_sharded(tmp_path)
    stale = {"a": torch.tensor([9]), "c": torch.tensor([2]), "unlisted": torch.tensor([3])}
    save_file(stale, tmp_path / "model-00002-of-00002.safetensors")
    assert values(client.load(tmp_path, "m")) == SHARDED | {"unlisted": [3]}


def test_the_hugging_face_caches_layout_loads(client, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/0abc"
    for folder in (blobs, snapshot, tmp_path / "refs"):
        folder.mkdir(parents=True)
    write_sharded(blobs)
    for number, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(blobs / str(number))
    (tmp_path / "refs/main").write_text("0abc")
    paths = snapshot, snapshot / "model.safetensors.index.json", tmp_path
    bundles = [client.load(path, "m") for path in paths]
    assert values(bundles[0]) == SHARDED
    assert len({bundle.version for bundle in bundles}) == 1


def test_only_the_same_unchanged_files_are_not_loaded_again(client, device, tmp_path):
    path = tmp_path / "x.npy"

    def load(**options):
        return client.load(path, "x", **{"device": device} | options)

    for value in range(5):
        np.save(path, [float(value)])  # in place, with the same size, at once
        assert load().numpy() == value
    first = load()
    assert (load().ptr, load(dtype="float64").version) == (first.ptr, first.version)
    before = path.stat()
    np.save(path, [7.0])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load().numpy() == 7
    assert (load(dtype="float16").dtype, load().dtype) == ("float16", "float64")
    assert (load(device="cpu").device, load().device) == ("cpu", device)
    assert (load(durable=True).durable, load().durable) == (True, True)
    client.put([1.0], "x")
    assert load().numpy() == 7


def test_it_gives_the_files_values_whatever_was_done_to_an_earlier_result(client, device, tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, [1.0])
    versions = set()
    for options in ({}, {"readonly": False}, {"readonly": False}, {}):
        loaded = client.load(path, "x", device=device, **options)
        assert (loaded.readonly, loaded.numpy().tolist()) == (not options, [1])
        versions.add(loaded.version)
        if options:
            bufsrv.copy(np.array(5), loaded)
    assert len(versions) == 4
    assert client.load(path, "x", device=device).version == max(versions)


def test_the_command_loads_read_only_unless_told(client, tmp_path):
    np.save(tmp_path / "x.npy", [1.0])
    arguments = "put", "x", tmp_path / "x.npy", "--address", client.address
    for flags in ([], ["--writable"], ["--readonly"], ["--evictable"]):
        assert command(*arguments, *flags).returncode == 0
        assert client.get("x").readonly == (flags != ["--writable"])
    for flag in ("--readonly", "--evictable"):
        assert command(*arguments, "--writable", flag).returncode == 2


def test_racing_callers_share_one_load(serve, device, spawn, tmp_path):
    server, _ = serve(memory_limit="200MiB")  # room for one
    path = sparse_npy(tmp_path, 128 * MIB)
    code = f"send(0); receive(); send(client.load('{path}', 'x', device='{device}').version)"
    racers = [spawn(server.address, code) for _ in range(4)]
    for step in ("receive", "send"):
        for racer in racers:
            getattr(racer, step)()
    assert len({racer.result() for racer in racers}) == 1


def start_slow_load(client, spawn, path):
    """Returns the child, which is paused in the middle of its load."""
    code = f"""
        try:
            client.load('{path}', 'x', dtype='int8', device='cpu')
        except bufsrv.Error as error:
            send(str(error))
    """
    child = spawn(client.address, code)
    eventually(lambda: client.stats().used_bytes > MIB)
    pause(child.pid)
    return child


def test_a_killed_loader_leaves_the_name_and_frees_the_next(serve, spawn, tmp_path):
    _, client = serve()
    client.put([1], "x", device="cpu")
    child = start_slow_load(client, spawn, sparse_npy(tmp_path, 4096 * MIB))
    assert client.get("x").numpy() == 1
    np.save(tmp_path / "small.npy", [2])
    threading.Timer(0.2, child.kill).start()
    assert client.load(tmp_path / "small.npy", "x").numpy() == 2
    eventually(lambda: client.stats().buffers == 1)


@pytest.mark.parametrize("change", ["shrinks", "is written"])
def test_a_file_that_changes_meanwhile_is_refused(serve, spawn, tmp_path, change):
    server, client = serve()
    client.put([1], "x", device="cpu")
    path = sparse_npy(tmp_path, 64 * MIB)
    code = f"""
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: send("waiting"))
        send(0), receive()
        try:
            client.load('{path}', 'x', dtype='int8', device='cpu')
        except bufsrv.Error as error:
            send(str(error))
    """
    child = spawn(server.address, code)
    child.receive()
    # The load stops between the header and the data. Only in a wait does it run a signal's handler.
    pause(server.pid)
    child.send()
    eventually(lambda: str(path) in [each.path for each in psutil.Process(child.pid).open_files()])
    os.kill(child.pid, signal.SIGUSR1)
    assert child.receive() == "waiting"
    with open(path, "r+b") as file:
        file.truncate(1000) if change == "shrinks" else os.pwrite(file.fileno(), b"1", 1000)
    os.kill(server.pid, signal.SIGCONT)
    assert f"'{path}': the file changed while it was read" in child.result()
    assert client.get("x").numpy() == 1


def test_ctrl_c_ends_a_load(serve, tmp_path):
    _, client = serve()
    path = sparse_npy(tmp_path, 16384 * MIB)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        client.load(path, "x", dtype="int8", device="cpu")
    assert client.stats().buffers == 0


def test_host_memory_does_not_grow_with_the_file(serve, device, spawn, tmp_path):
    path = sparse_npy(tmp_path, 2048 * MIB)
    code = f"""
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
        client.put([1], device="{device}")
        before = peak()
        loaded = client.load("{path}", "x", dtype="int8", device="{device}")
        send(peak() - before - loaded.nbytes * (loaded.device == "cpu"))
    """
    assert spawn(serve()[0].address, code).result() < 200 * MIB


def test_progress_shows_on_a_terminal_only(client, tmp_path):
    path = sparse_npy(tmp_path, 128 * MIB)
    assert command("put", "quiet", path, "--address", client.address).stderr == ""
    ours, theirs = pty.openpty()
    arguments = [PROGRAM, "put", "a\u202eb", path, "--address", client.address]
    subprocess.run(arguments, stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "0% of 128" in shown
    assert "'a\\u202eb'" in shown
    assert shown.endswith("\r\x1b[K")


def test_the_commands_write_what_the_libraries_read(client, device, tmp_path):
    def run(*arguments):
        result = command(*arguments, "--address", client.address, cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, "")

    arrays = every_kind()
    arrays["tied"] = arrays["large"]
    client.put(arrays, "m", device=device, metadata={"k": 'é\n"'})
    run("get", "m", "m.safetensors")
    assert_same_arrays(load_file(tmp_path / "m.safetensors"), arrays)
    assert safe_open(tmp_path / "m.safetensors", "pt").metadata() == {"k": 'é\n"'}
    run("put", "back", "m.safetensors", "--device", device, "--durable")
    back = client.get("back")
    assert (list(back), back.durable, back.device) == (list(arrays), True, device)
    assert_same_arrays(back, arrays)

    rng = np.random.default_rng(0)
    for dtype, shape in [
        *((d, (2, 3)) for d in NUMPY_DTYPES),
        ("int8", (0, 1)),
        ("int64", (3, 3_000_000)),
    ]:
        array = noise(rng, shape, dtype)
        client.put(array, device=device).permute(1, 0)[::-1].publish("x")
        run("get", "x", "x.npy")
        assert_same_bits(
            np.load(tmp_path / "x.npy", mmap_mode="r" if array.size else None), array.T[::-1]
        )
    client.put(2.5, "x", device=device)
    run("get", "x", "x.npy")
    run("put", "y", "x.npy", "--dtype", "float16")
    run("get", "y", "y.safetensors")
    torch.testing.assert_close(
        load_file(tmp_path / "y.safetensors"), {"y": torch.tensor(2.5).half()}
    )
    assert sorted(os.listdir(tmp_path)) == ["m.safetensors", "x.npy", "y.safetensors"]


GET_REFUSALS = {
    "must end in .npy or .safetensors": ([1], "out.pt"),
    "is a bundle; use .safetensors": ({"a": [1]}, "out.npy"),
    "has no bfloat16; use .safetensors": (torch.ones(1).bfloat16(), "out.npy"),
    "'a' is complex128": ({"a": [1j]}, "out.safetensors"),
    "reserves the key": ({"__metadata__": [1]}, "out.safetensors"),
    "nothing is named 'x'": (None, "out.npy"),
    "File too large": (np.zeros(MIB), "out.npy"),
}


def get_with_little_room(client, path):
    script = 'ulimit -f 1024; exec "$@"'
    arguments = [PROGRAM, "get", "x", path, "--address", client.address]
    return subprocess.run(["sh", "-c", script, "sh", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("message", GET_REFUSALS)
def test_a_get_that_fails_leaves_the_old_file(client, tmp_path, message):
    value, name = GET_REFUSALS[message]
    if value is not None:
        client.put(value, "x", device="cpu")
    (tmp_path / name).write_text("precious")
    result = get_with_little_room(client, tmp_path / name)
    assert result.returncode == 1
    assert message in result.stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]
