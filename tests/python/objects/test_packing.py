"""pack, unpack and get_or_put."""

import asyncio
import copy
import grp
import os
import pickle
import threading

import numpy as np
import pytest
import torch
from helpers import MIB, command, eventually, need
from random_objects import Touches

import bufsrv


def is_within(address, bundle):
    return any(each.ptr <= address < each.ptr + each.nbytes for each in bundle.values())


def test_neither_pack_nor_unpack_copies(client, device):
    source = {"t": torch.zeros(4, device=device), "n": np.zeros(4)}
    packed = bufsrv.pack(source)
    source["t"] += 1
    source["n"] += 2
    bundle = client.put(packed, device=device)
    first, second = bundle.unpack(), bundle.unpack()
    assert (first["t"].tolist(), first["n"].tolist()) == ([1] * 4, [2] * 4)
    assert str(first["t"].device) == device
    assert first["t"].data_ptr() == second["t"].data_ptr()
    assert is_within(first["t"].data_ptr(), bundle)
    assert is_within(first["n"].ctypes.data, bundle) == (device == "cpu")


def test_unpacked_arrays_keep_the_memory(serve, device):
    _, client = serve()
    tensor = client.put(bufsrv.pack([torch.arange(3)]), device=device).unpack()[0]
    assert client.stats().buffers == 1
    assert tensor.tolist() == [0, 1, 2]
    del tensor
    eventually(lambda: client.stats().buffers == 0)


def test_a_module_keeps_its_parameters_ties_and_strides(client, device):
    layers = torch.nn.Conv2d(4, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Conv2d(4, 4, 3)
    model = torch.nn.Sequential(*layers).to(device, memory_format=torch.channels_last).eval()
    model[2].weight = model[0].weight
    model[0].bias.requires_grad = False
    model[0].weight.note = "tied"
    bundle = client.put(bufsrv.pack(model), device=device)
    shared = bundle.unpack()
    assert shared[2].weight is shared[0].weight
    assert shared[0].weight.note == "tied"
    for ours, theirs in zip(shared.parameters(), model.parameters(), strict=True):
        assert type(ours) is torch.nn.Parameter
        assert (ours.requires_grad, ours.stride()) == (theirs.requires_grad, theirs.stride())
    assert all(is_within(each.data_ptr(), bundle) for each in shared.state_dict().values())
    image = torch.randn(1, 4, 8, 8, device=device)
    assert torch.equal(shared(image), model(image))


def test_an_optimizer_goes_on_training(client, device):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3, device=device)).square().sum().backward()
        optimizer.step()

    model = torch.nn.Linear(3, 2, device=device)
    pair = model, torch.optim.Adam(model.parameters())
    step(*pair)
    copy = client.put(bufsrv.pack(pair), device=device).unpack()
    step(*pair)
    step(*copy)
    assert torch.equal(copy[0].weight, model.weight)


def test_a_tokenizers_output(client):
    encoding = need("transformers").BatchEncoding({"input_ids": [[1, 2]]}, tensor_type="pt")
    bundle = client.put(bufsrv.pack(encoding), device="cpu")
    assert type(bundle.unpack()) is type(encoding)
    assert is_within(bundle.unpack().input_ids.data_ptr(), bundle)


def test_an_array_that_appears_twice_is_one_object_again(client, device):
    array, tensor = np.zeros(MIB, "uint8"), torch.zeros(MIB, dtype=torch.uint8)
    cycle = [array, tensor, {"again": (array, tensor)}]
    cycle.append(cycle)
    packed = bufsrv.pack(cycle)
    assert packed.nbytes < 2 * MIB + 1024
    result = client.put(packed, device=device).unpack()
    assert result[0] is result[2]["again"][0]
    assert result[1] is result[2]["again"][1]
    assert result[3] is result


def test_jax_arrays_and_buffers(client, device):
    jax = need("jax")
    source = [jax.numpy.arange(3.0), client.put([1, 2], device=device)]
    bundle = client.put(bufsrv.pack(source), device=device)
    array, buf = bundle.unpack()
    assert isinstance(array, jax.Array)
    assert is_within(array.unsafe_buffer_pointer(), bundle)
    assert (array.tolist(), buf.numpy().tolist()) == ([0, 1, 2], [1, 2])
    assert is_within(buf.ptr, bundle)


@pytest.mark.gpu
def test_cupy_arrays(client):
    cupy = need("cupy")
    bundle = client.put(bufsrv.pack({"a": cupy.arange(6).reshape(2, 3).T}))
    array = bundle.unpack()["a"]
    assert array.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert is_within(array.data.ptr, bundle)


def test_arrays_that_a_bundle_cannot_hold_travel_in_the_pickle(client):
    source = [
        np.array(["a", None]),
        np.zeros(2, [("x", "i4")]),
        np.arange(2, dtype=">i4"),
        np.ma.masked_equal([1, 2], 1),
        np.array(["2020-01-01"], "datetime64[D]"),
    ]
    tensors = [torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.tensor([1j]).conj()]
    arrays, (sparse, meta, lazy) = client.put(bufsrv.pack((source, tensors)), device="cpu").unpack()
    assert [(type(a), a.dtype, a.tolist()) for a in arrays] == [
        (type(a), a.dtype, a.tolist()) for a in source
    ]
    assert (sparse.is_sparse, meta.is_meta, lazy.tolist()) == (True, True, [-1j])


def test_a_frame_of_ten_thousand_arrays(client, device):
    packed = bufsrv.pack([torch.tensor([index]) for index in range(10_000)])
    with client.writer("c", packed.nbytes, slots=1, device=device) as writer:
        writer.send(packed, metadata={"a": "b"})
    frame = client.reader("c").recv()
    assert torch.cat(frame.unpack()).tolist() == list(range(10_000))
    assert frame.metadata == {"a": "b"}


def test_a_slot_that_is_too_small_is_named(client):
    packed = bufsrv.pack([np.zeros(100)])
    with pytest.raises(bufsrv.InvalidArgument, match=f"the frame has {packed.nbytes} bytes"):
        client.writer("c", packed.nbytes - 1).send(packed)


def test_misuse_is_named(client):
    with pytest.raises(bufsrv.InvalidArgument, match=r"does not pickle.*lock"):
        bufsrv.pack({"a": threading.Lock()})
    with pytest.raises(bufsrv.InvalidArgument, match=r"not made from bufsrv\.pack"):
        client.put({"a": [1]}).unpack()
    for unpacked in ({"a": {"b": [1]}}, {"a": "text"}, torch.nn.ReLU()):
        with pytest.raises(bufsrv.InvalidArgument, match=r"bufsrv\.pack"):
            client.put(unpacked)
    with pytest.raises(bufsrv.InvalidArgument, match="cannot be pickled"):
        pickle.dumps(bufsrv.pack(1))
    bundle = client.put(bufsrv.pack(1))
    bundle.close()
    with pytest.raises(bufsrv.InvalidArgument, match="closed"):
        bundle.unpack()


def test_only_unpack_runs_pickle_and_a_groups_daemon_needs_trust(serve, tmp_path):
    _, client = serve(group=grp.getgrgid(os.getgid()).gr_name)
    packed = bufsrv.pack(Touches(tmp_path / "ran"))
    client.put(packed, "x")
    client.writer("c", packed.nbytes).send(packed)
    bundles = [pickle.loads(pickle.dumps(client.get("x"))), client.reader("c").recv()]
    for bundle in bundles:
        assert repr(bundle)
        assert bundle.torch()
        with pytest.raises(bufsrv.PermissionDenied, match="trusted=True"):
            bundle.unpack()
    assert not (tmp_path / "ran").exists()
    bundles[0].unpack(trusted=True)
    assert (tmp_path / "ran").exists()


def copies_of(bundle, client):
    with client.writer("copies", 1 << 16, reset=True) as writer, client.reader("copies") as reader:
        writer.send(bundle)
        asyncio.run(writer.asend(bundle))
        frames = [reader.recv(), reader.recv()]
    client.put(dict(frames[0]), "copy", readonly=True)
    return [*frames, copy.deepcopy(bundle), client.put(bundle), client.get("copy")]


def test_a_copy_of_a_pickle_needs_trust_only_if_the_original_does(serve, client):
    _, shared = serve(group=grp.getgrgid(os.getgid()).gr_name)
    for each in copies_of(client.put(bufsrv.pack(7)), client):
        assert each.unpack() == 7
    for each in copies_of(shared.put(bufsrv.pack(7)), client):
        with pytest.raises(bufsrv.PermissionDenied, match="trusted=True"):
            each.unpack()
        assert each.unpack(trusted=True) == 7


@pytest.mark.parametrize("readonly", [False, True])
def test_a_pickle_from_a_file_needs_trust(client, tmp_path, readonly):
    client.put(bufsrv.pack(Touches(tmp_path / "ran")), "x", readonly=readonly)
    file = tmp_path / "x.safetensors"
    assert command("get", "x", file, "--address", client.address).returncode == 0
    bundles = [client.follow("x")] if readonly else []
    bundles += client.load(file, "x", readonly=readonly), client.get("x")
    assert not readonly or bundles[0].refresh()
    for bundle in [
        *bundles,
        *copies_of(bundles[0], client),
        pickle.loads(pickle.dumps(bundles[-1])),
    ]:
        with pytest.raises(bufsrv.PermissionDenied, match=r"from a file.*trusted=True"):
            bundle.unpack()
    assert not (tmp_path / "ran").exists()
    bundles[-1].unpack(trusted=True)
    assert (tmp_path / "ran").exists()


def test_a_bundle_does_not_compare_with_a_dict(client):
    bundle = client.put({"done": False})
    with pytest.raises(TypeError, match="numpy"):
        assert bundle != {"done": False}
    assert [bundle].index(bundle) == 0
