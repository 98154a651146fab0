"""What a function gets, and what its caller gets back."""

import asyncio
import collections
import grp
import multiprocessing
import os
import pickle
import random
import signal
import threading

import numpy as np
import pytest
import torch
from helpers import DTYPES, EFFORT, MIB, SLOW, assert_same_bits, need, noise, write_slowly
from random_objects import Maker, Sample, Touches, Wrapper, bits_of, saved_and_loaded

import bufsrv


def echo(request):
    return request


def test_every_dtype_and_layout_comes_back(replica):
    stub, rng = replica(echo), np.random.default_rng(0)
    for dtype in DTYPES:
        for shape in [(), (0, 3), (5,), (3, 4, 5), (300, 301)]:
            array = noise(rng, shape, dtype)
            for view in [array, array.T, array[::-2] if shape else array]:
                reply = stub(view)
                assert_same_bits(reply, view)
                assert reply.flags.c_contiguous
                assert reply.flags.writeable


def test_sizes_may_change_from_call_to_call(client, replica, device):
    def resize(request):
        grown = np.resize(request["x"], int(request["size"]))
        return {"x": client.put(grown, device=device), "size": request["size"]}

    stub, rng = replica(resize), np.random.default_rng(1)
    for _ in range(40):
        sent, size = (int(2 ** rng.uniform(0, 22)) for _ in "ab")
        array = noise(rng, sent, "uint8")
        place = rng.choice([device, "cpu"]).item()
        reply = stub({"x": client.put(array, device=place), "size": np.array(size)})
        assert [(type(each), each.device) for each in reply.values()] == [(bufsrv.Array, place)] * 2
        assert_same_bits(reply["x"].numpy(), np.resize(array, size))


def test_a_request_larger_than_a_stubs_bound_goes_alone(replica):
    assert replica(lambda x: x[:: 100 * MIB].copy())(np.ones(300 * MIB, "u1")).tolist() == [1] * 3


def test_both_sides_may_keep_and_change_their_arrays(replica):
    kept = []

    def keep(request):
        request += 1
        kept.append(request)
        return request

    stub, request = replica(keep), np.zeros(3)
    replies = [stub(request + index) for index in range(20)]
    assert [each[0] for each in replies] == [each[0] for each in kept] == list(range(1, 21))
    replies[0][:] = 9
    assert stub(request)[0] == kept[0][0] == 1
    assert not request.any()


def converters(device):
    found = {"numpy": np.asarray, "torch": lambda x: torch.tensor(x, device=device)}
    jax = need("jax")
    place = jax.devices("cpu" if device == "cpu" else "cuda")[0]
    found["jax"] = lambda x: jax.device_put(x, place)
    if device != "cpu":
        found["cupy"] = need("cupy").asarray
    return found


def describe(array):
    return type(array), str(array.device), array.tolist()


@pytest.mark.parametrize("max_batch", [None, 4])
def test_each_side_has_its_own_framework_and_device(replica, device, max_batch):
    values = np.arange(3, dtype="f4")
    for framework, theirs in converters(device).items():
        seen = []

        def double(request, seen=seen):
            seen.append(request[1]["b"])
            return {"twice": [request[0] * 2], "same": request[1]["b"], "text": request[1]["c"]}

        place = "cpu" if framework == "numpy" else device
        stub = replica(double, framework, framework=framework, device=place, max_batch=max_batch)
        for ours in [*converters(device).values(), torch.tensor]:
            reply = stub((ours(values), {"b": values, "c": "é"}))
            assert describe(reply["twice"][0]) == describe(ours(values * 2))
            assert (describe(reply["same"]), reply["text"]) == (describe(ours(values)), "é")
            assert describe(seen[-1]) == describe(theirs(values[None] if max_batch else values))


def test_without_a_device_each_array_stays_on_its_own(replica, device):
    stub = replica(lambda pair: [str(each.device) for each in pair], framework="torch")
    assert stub((np.ones(2), torch.ones(2, device=device))) == ["cpu", device]


def test_a_request_with_no_array_gets_numpy_arrays(replica, device):
    stub = replica(lambda size: torch.ones(size, device=device), framework="torch")
    assert_same_bits(stub(3), np.ones(3, "f4"))


def test_a_module_is_a_whole_server(replica, device):
    model = torch.nn.Linear(4, 2, device=device)  # Its results require grad.
    stub = replica(model, framework="torch", max_batch=8, device=device)
    expected = model(torch.ones(4, device=device)).detach().cpu()
    np.testing.assert_allclose(stub(np.ones(4, "f4")), expected, atol=1e-3)


def test_buffers_bundles_and_memory_maps_count_as_their_arrays(client, replica, device, tmp_path):
    stub = replica(echo, max_batch=2)
    bundle = client.put({"a": [1, 2], "b": [3.0]}, device=device)
    for reply in stub(bundle), stub([bundle])[0]:
        assert {key: each.numpy().tolist() for key, each in reply.items()} == {
            "a": [1, 2],
            "b": [3.0],
        }
    np.save(tmp_path / "x.npy", np.eye(2))
    assert_same_bits(stub(np.load(tmp_path / "x.npy", mmap_mode="r")[1]), np.eye(2)[1])


def assert_alike(ours, theirs):
    """Plain arrays may be of either framework, and their strides are not kept."""
    if type(theirs) in (np.ndarray, np.memmap) and type(ours) is torch.Tensor:
        assert tuple(ours.shape) == theirs.shape
        assert bits_of(ours).numpy().tobytes() == theirs.tobytes()
        return
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        if isinstance(theirs, Wrapper):
            return assert_alike(ours.inner, theirs.inner)
        if theirs.is_nested:
            return assert_alike(ours.unbind(), theirs.unbind())
        assert (ours.shape, ours.dtype, ours.layout) == (theirs.shape, theirs.dtype, theirs.layout)
        if not theirs.is_meta:
            dense = [x.int_repr() if x.is_quantized else x.to_dense() for x in (ours, theirs)]
            assert torch.equal(*map(bits_of, dense))
    elif isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.tobytes() == theirs.tobytes() or repr(ours) == repr(theirs)
    elif isinstance(theirs, (list, tuple)):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif isinstance(theirs, (dict, Sample)):
        assert_alike(*(list(getattr(x, "__dict__", x).items()) for x in (ours, theirs)))
    elif isinstance(theirs, torch.Generator):
        assert torch.equal(ours.get_state(), theirs.get_state())
    else:
        assert ours == theirs


@pytest.mark.filterwarnings("ignore")
def test_random_objects_come_back_as_pickle_gives_them(replica, device):
    stub = replica(echo, framework="torch")
    for seed in range(int(150 * EFFORT)):
        print("seed", seed)
        request = [torch.zeros(1, device=device), Maker(random.Random(seed), device).object()]
        assert_alike(stub(request), saved_and_loaded(request))


def test_arrays_that_are_not_plain_keep_their_class_for_a_numpy_caller(replica, device):
    def make(_):
        sparse = torch.eye(2, device=device).to_sparse()
        return sparse, torch.nn.Parameter(torch.ones(2, device=device)), np.array(["a", "bc"])

    sparse, parameter, words = replica(make, framework="torch")(np.zeros(1))
    assert torch.equal(sparse.to_dense(), torch.eye(2))
    assert (type(parameter), parameter.is_cpu, words.tolist()) == (
        torch.nn.Parameter,
        1,
        ["a", "bc"],
    )


def test_a_failure_has_the_traceback_and_the_next_call_works(replica):
    def check(request):
        if request == "bad":
            raise KeyError("no \x1b[31m colour")
        if request == "base":
            raise asyncio.CancelledError
        if request == "odd":
            raise ValueError("\x1b[31m\udc80" + "x" * 100_000)
        return (lambda: None) if request == "local" else request

    stub = replica(check)
    with pytest.raises(
        bufsrv.RemoteError, match=r"(?s)'f': in pid \d+: Traceback.*in check\n.*KeyError"
    ) as bad:
        stub("bad")
    assert "_replica.py" not in str(bad.value)
    assert str(pickle.loads(pickle.dumps(bad.value))) == str(bad.value)
    with pytest.raises(bufsrv.RemoteError, match=r"x{100000}") as odd:
        stub("odd")
    assert "\x1b" not in str(odd.value)
    with pytest.raises(bufsrv.RemoteError, match="CancelledError"):
        stub("base")
    with pytest.raises(bufsrv.RemoteError, match="the reply: the object does not pickle"):
        stub("local")
    with pytest.raises(bufsrv.InvalidArgument, match="the request: the object does not pickle"):
        stub(lambda: None)
    assert stub(collections.Counter("aab")) == {"a": 2, "b": 1}


def test_a_reply_that_has_no_memory_fails_its_call_alone(replica):
    def shrunk(size):
        tensor = torch.ones(4)
        tensor.untyped_storage().resize_(size)
        return tensor

    stub = replica(shrunk)
    with pytest.raises(bufsrv.RemoteError, match="no memory of its own"):
        stub(0)
    assert stub(16).tolist() == [1] * 4


def test_a_groups_daemon_runs_no_pickle_without_trust(serve, replica, tmp_path):
    _, shared = serve(group=grp.getgrgid(os.getgid()).gr_name)
    trap = Touches(tmp_path / "touched")
    wary = replica(echo, client=shared)
    assert wary({"x": np.ones(1)})["x"] == 1
    with pytest.raises(bufsrv.RemoteError, match="trusted=True"):
        wary(trap)
    with pytest.raises(bufsrv.PermissionDenied, match="trusted=True"):
        replica(lambda _: trap, "g", shared, trusted=True)("text")
    assert not trap.path.exists()
    pickle.loads(pickle.dumps(shared.stub("g", trusted=True)))("text")
    assert trap.path.exists()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"name": ""}, "name"),
        ({"function": 3}, "takes a function"),
        ({"function": asyncio.sleep}, "not an async one"),
        ({"max_batch": 0}, "at least 1"),
        ({"max_batch": 1.5}, "max_batch must be an integer"),
        ({"max_wait": 1}, "needs a max_batch"),
        *(({"max_batch": 2, "max_wait": bad}, "max_wait") for bad in (-1, None, np.inf, np.nan)),
        ({"framework": "tf"}, "'tf' is unknown"),
        ({"framework": "numpy", "device": "cuda"}, "numpy has no arrays on 'cuda'"),
        ({"framework": "cupy", "device": "cpu"}, "cupy has no arrays on 'cpu'"),
        ({"device": "tpu"}, "tpu"),
    ],
)
def test_bad_options_are_refused_at_once(client, options, complaint):
    with pytest.raises(bufsrv.InvalidArgument, match=complaint):
        client.serve(**{"name": "f", "function": echo} | options)


def test_bad_stubs_and_timeouts_are_refused(client):
    with pytest.raises(bufsrv.InvalidArgument, match="name"):
        client.stub("a\nb")
    for bad in -1, "1", np.nan:
        with pytest.raises(bufsrv.InvalidArgument, match="timeout"):
            client.stub("f")(1, bad)
        with pytest.raises(bufsrv.InvalidArgument, match="timeout"):
            asyncio.run(client.stub("f").acall(1, bad))


def test_a_buffer_may_have_a_served_name(client, replica):
    client.put([7], "f", device="cpu")
    assert replica(lambda name: client.get(name))("f").tolist() == [7]


@pytest.mark.gpu
def test_a_caller_with_numpy_arrays_never_starts_cuda(client, replica, spawn):
    replica(lambda x: {"y": x * 2, "n": 1}, framework="torch", device="cuda", max_batch=4)
    code = """
        import numpy
        for size in 3, 1 << 22:
            assert (client.stub("f")(numpy.ones(size))["y"] == 2).all()
        send(("torch" in sys.modules, "/dev/nvidia" in open("/proc/self/maps").read()))
    """
    assert spawn(client.address, code).result() == (False, False)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [8, MIB])
def test_work_on_side_streams_is_waited_for_on_both_sides(client, spawn, side, size):
    code = """
        import torch
        side = torch.cuda.Stream()

        def add_slowly(x):
            with torch.cuda.stream(side):
                torch.cuda._sleep(100_000_000)
                return x + 1

        client.serve("f", add_slowly, device="cuda")
    """
    spawn(client.address, code)
    stub = client.stub("f")
    for call in stub, stub, lambda x: asyncio.run(stub.acall(x)):
        request = torch.zeros(size, dtype=torch.int32, device="cuda")
        write_slowly(request, side)
        assert (call(request) == 8).all()


@pytest.mark.gpu
def test_a_reply_on_a_gpu_is_an_ordinary_tensor(replica):
    reply = replica(echo, framework="torch")(torch.ones(MIB, device="cuda"))
    assert reply.untyped_storage().resizable()
    assert multiprocessing.reduction.ForkingPickler.dumps(reply)


@pytest.mark.gpu
def test_a_call_that_ends_before_its_gpu_work_spoils_no_later_call(client, spawn, side):
    spawn(client.address, "client.serve('f', lambda x: x)")
    stub, late = client.stub("f"), torch.zeros(MIB, device="cuda")
    stub(late)
    write_slowly(late, side)
    with pytest.raises(bufsrv.Timeout, match="GPU work has not ended"):
        stub(late, 0.01)
    assert (stub(torch.ones(MIB, device="cuda")) == 1).all()

    write_slowly(late, side, 10 * SLOW)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):  # With no timeout, its copy is queued by then.
        stub(late)
    assert (stub(torch.ones(MIB, device="cuda")) == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("view", ["x", "x.T"])
def test_a_first_call_keeps_its_timeout_beside_a_long_kernel(client, spawn, view):
    """CUDA loads a kernel at its first launch, and only once the GPU is idle."""
    code = f"""
        import torch
        x = torch.zeros(1024, 1024, device="cuda")
        request = {view}
        torch.cuda._sleep(10**10)
        try:
            client.stub("f")(request, 0.2)
        except bufsrv.Timeout:
            send(torch.cuda.current_stream().query())
    """
    client.empty(1, "uint8", "cuda")  # starts the daemon's GPU
    assert spawn(client.address, code).result() is False
