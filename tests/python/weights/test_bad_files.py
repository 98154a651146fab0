"""Each bad file gets an error that names it and the cause, and the name keeps what it had."""

import io
import json
import os
import re

import numpy as np
import pytest
import torch
from checkpoints import write_sharded
from helpers import command

import bufsrv


def safetensors(header, nbytes=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(nbytes)


def entry(begin=0, end=8, **fields):
    return {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end]} | fields


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(*(file if argument is ... else argument for argument in arguments), **options)
    return file.getvalue()


def npy(header):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode()


GOOD = safetensors({"a": entry()})
FILES = {
    "the file is empty": b"",
    "truncated: it needs 8 bytes and has 3": GOOD[:3],
    "truncated: it needs 68 bytes and has 20": GOOD[:20],
    "'a' passes the end: the file is truncated": GOOD[:-1],
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "a web page": b"<!DOCTYPE html><html></html>",
    "neither a .safetensors nor a .npy file": b"hello, this is some text",
    "header claims 18446744073709551615 bytes": b"\xff" * 8 + b"{}",
    "header claims 100000001 bytes": (100_000_001).to_bytes(8, "little") + b"{}",
    "truncated: it needs 99000008": (99_000_000).to_bytes(8, "little") + b"{}",
    "'a' and 'b' overlap": safetensors({"a": entry(0, 5), "b": entry(4, 8)}),
    "'a' passes the end": safetensors({"a": entry(2**63 - 9, 2**63 - 1)}),
    "2 bytes before 'a' belong to no array": safetensors({"a": entry(2, 8)}),
    "last 1 bytes belong to no array": GOOD + b" ",
    "float32(8,) has 32 bytes": safetensors({"a": entry(dtype="F32")}),
    "'a': its dtype 'F6_E2M3' is not supported": safetensors({"a": entry(dtype="F6_E2M3")}),
    "(16, 1), but F4 needs a last axis": safetensors({"a": entry(dtype="F4", shape=[16, 1])}),
    "(), but F4 needs a last axis": safetensors({"a": entry(dtype="F4", shape=[])}),
    "its shape is not a list": safetensors({"a": entry(shape=[-8])}),
    "its data_offsets is not a list": safetensors({"a": entry(data_offsets=[0, 8.0])}),
    "has over 16 numbers": safetensors({"a": entry(shape=[1] * 17)}),
    "is too large": safetensors({"a": entry(shape=[2**40, 2**40])}),
    "needs a dtype, a shape": safetensors({"a": {}}),
    "'a' comes twice": safetensors(b'{"a": %s, "a": %s}' % ((json.dumps(entry()).encode(),) * 2)),
    "has a control character": safetensors({"\x1b[2J": entry()}),
    "does not map text to text": safetensors({"__metadata__": {"step": 1}, "a": entry()}),
    "not valid JSON": safetensors(b'{"a": '),
    "not a JSON object": safetensors([1]),
    "nests more than 64 deep": safetensors(b'{"a": {"x": ' + b"[" * 100_000),
    "a zip archive, such as a PyTorch .pt": saved(torch.save, {"a": torch.ones(1)}, ...),
    "or a NumPy .npz": saved(np.savez, ..., a=[1]),
    "a pickle": saved(torch.save, {}, ..., _use_new_zipfile_serialization=False),
    "pickled Python objects": saved(np.save, ..., np.array([{}])),
    "its dtype is structured": saved(np.save, ..., np.zeros(1, "i4,f4")),
    "its dtype '<U1' is not supported": saved(np.save, ..., np.array(["a"])),
    "for bfloat16 and fp8, use .safetensors": saved(np.save, ..., np.zeros(1, "V2")),
    "truncated: it needs 144 bytes and has 143": saved(np.save, ..., [1, 2])[:-1],
    "header claims 4294967295 bytes": b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
    ".npy version 9": b"\x93NUMPY\x09\x00" + bytes(9),
    "its header is malformed": npy("{'descr': __import__('os')}"),
    "needs descr, fortran_order and shape": npy("{'shape': ()}"),
}


@pytest.fixture
def refuses(client):
    old = client.put([1], "x")

    def check(path, *phrases):
        with pytest.raises(bufsrv.InvalidArgument) as caught:
            client.load(path, "x")
        assert all(phrase in str(caught.value) for phrase in (str(path), *phrases)), caught.value
        assert client.get("x").version == old.version

    return check


@pytest.mark.parametrize("cause", FILES)
def test_a_bad_file(refuses, tmp_path, cause):
    (tmp_path / "model.safetensors").write_bytes(FILES[cause])
    refuses(tmp_path / "model.safetensors", cause)


def test_a_header_whose_length_starts_like_a_pickle_loads(client, tmp_path):
    (tmp_path / "m").write_bytes(safetensors(json.dumps({"a": entry()}).encode().ljust(0x280)))
    assert list(client.load(tmp_path / "m", "x")) == ["a"]


INDEXES = {
    "the file is empty": "",
    "not valid JSON": '{"weight_map": {"a": ',
    "has no weight_map": '{"model_type": "gpt2"}',
    "not a file in the index's own folder": '{"weight_map": {"a": "../a.safetensors"}}',
    "the shard of 'b'": '{"weight_map": {"b": 3}}',
    "puts 'a' in two shards": '{"weight_map": {"a": "x", "a": "y"}}',
    "lacks 'z'": '{"weight_map": {"z": "model-00001-of-00002.safetensors"}}',
}


@pytest.mark.parametrize("cause", INDEXES)
def test_a_bad_index(refuses, tmp_path, cause):
    write_sharded(tmp_path).write_text(INDEXES[cause])
    refuses(tmp_path, "model.safetensors.index.json", cause)


def test_a_bad_folder(refuses, tmp_path):
    refuses(tmp_path, "has no .safetensors file")
    (tmp_path / "pytorch_model.bin").touch()
    refuses(tmp_path, "'pytorch_model.bin' is never loaded")
    index, shard = write_sharded(tmp_path), tmp_path / "model-00002-of-00002.safetensors"
    shard.write_bytes(FILES["a Git LFS pointer"])
    refuses(tmp_path, shard.name, "Git LFS")
    shard.unlink()
    refuses(tmp_path, shard.name, "No such file")
    shard.symlink_to("gone")
    refuses(tmp_path, shard.name, "following the symbolic link")
    index.write_text(index.read_text(), encoding="utf-16")
    refuses(tmp_path, "UTF-16")
    index.unlink()
    refuses(tmp_path, "and no index")
    (tmp_path / "a.safetensors").touch()
    refuses(tmp_path, "give the path of one")


def test_what_is_not_a_file(refuses, client, tmp_path):
    refuses(tmp_path / "absent", "No such file")
    os.mkfifo(tmp_path / "pipe")
    refuses(tmp_path / "pipe", "not a regular file")
    for path, message in ((3, "takes a path"), ("a\0b", "NUL"), (b"\xff\x1b", "\\xff")):
        with pytest.raises(bufsrv.InvalidArgument, match=re.escape(message)):
            client.load(path, "x")


def test_a_load_that_does_not_fit_leaves_the_name(serve, tmp_path):
    _, client = serve(memory_limit="4MiB")
    client.put([1], "x", device="cpu")
    np.save(tmp_path / "x.npy", np.zeros(1 << 20, np.complex64))
    with pytest.raises(bufsrv.OutOfMemory, match=r"x\.npy.*no room for 8"):
        client.load(tmp_path / "x.npy", "x", device="cpu")
    with pytest.raises(bufsrv.InvalidArgument, match="complex"):
        client.load(tmp_path / "x.npy", "x", dtype="int8")
    assert client.get("x").numpy() == 1


def test_the_caller_reads_with_its_own_permissions(client, spawn, tmp_path):
    np.save(tmp_path / "x.npy", [1])
    (tmp_path / "x.npy").chmod(0)
    code = f"""
        client.stats()
        if os.geteuid() == 0:
            os.seteuid(65534)
        try:
            client.load("{tmp_path}/x.npy", "x", device="cpu")
        except bufsrv.PermissionDenied as error:
            send(str(error))
    """
    assert "x.npy': opening it: Permission denied" in spawn(client.address, code).result()


def test_the_command_fails_with_the_cause(client, tmp_path):
    (tmp_path / "m").touch()
    result = command("put", "x", tmp_path / "m", "--address", client.address)
    assert (result.returncode, result.stderr) == (
        1,
        f"bufsrv: load: '{tmp_path}/m': the file is empty\n",
    )
