"""Work that crosses from one GPU to another. test_simulated.py runs it where there are not two."""

import itertools

import numpy as np
import pytest
import safetensors.numpy
from gpu_work import own_work
from helpers import GPU_COUNT, MIB, ROOT, SIMULATED, assert_same_bits, noise, report

import bufsrv

pytestmark = pytest.mark.skipif(GPU_COUNT < 2 and not SIMULATED, reason="needs two GPUs")

WAYS = [("cuda:0", "cuda:1"), ("cuda:1", "cuda:0")]
both_ways = pytest.mark.parametrize(("here", "there"), WAYS)
VALUES = np.arange(3 * 64 * 48, dtype=np.int32).reshape(3, 64, 48)


@pytest.fixture(scope="module", params=["ipc", "vmm"])
def server(request):
    with bufsrv.Server(gpu_memory=request.param) as server:
        yield server


@pytest.fixture
def client(server):
    with bufsrv.connect(server.address) as client:
        yield client
        for item in client.list():
            client.delete(item.name)


@pytest.fixture
def work():
    work = own_work()
    work.use(0)
    yield work
    work.use(0)


@both_ways
def test_a_twin_keeps_each_arrays_gpu_unless_one_is_named(client, spawn, here, there):
    near, far = (client.put(VALUES, device=device) for device in (here, there))
    obj = [near, far, bufsrv.view(far).__deepcopy__(None), VALUES]
    assert [each.device for each in client.share(obj)[:3]] == [here, there, there]
    twin = client.share(obj, device=here)
    assert [each.device for each in twin[:3]] == [here] * 3
    assert twin[0].ptr == near.ptr
    for each in twin[:3]:
        assert_same_bits(each.numpy(), VALUES)
    code = "send([(x.device, x.numpy().sum()) for x in pickle.loads(receive())])"
    child = spawn("", code, env={"CUDA_VISIBLE_DEVICES": "1,0"})
    child.send(client.dumps(obj[:3]))
    assert child.result() == [(device, VALUES.sum()) for device in (there, here, here)]


@both_ways
def test_a_buffer_is_copied_by_this_process_and_by_the_daemon(client, here, there):
    source = client.put(VALUES, "x", device=here)
    assert client.put(source).device == client.convert("x").device == here
    targets = [client.zeros(VALUES.shape, "int32", there) for _ in range(2)]
    bufsrv.copy(source, targets[0])
    client.copy("x", targets[1])
    for copy in (*targets, client.put(source, device=there), client.convert("x", device=there)):
        assert copy.device == there
        assert_same_bits(copy.numpy(), VALUES)


def test_random_conversions_cross(client):
    rng = np.random.default_rng(16)
    dtypes = ["uint8", "int16", "int32", "int64"]
    for here, there in itertools.islice(itertools.cycle(WAYS), 60):
        values = noise(rng, rng.integers(1, 20, rng.integers(1, 5)), rng.choice(dtypes))
        steps = tuple(slice(None, None, rng.choice([1, 1, 2, -1])) for _ in values.shape)
        axes, dtype = rng.permutation(values.ndim).tolist(), str(rng.choice(dtypes))
        source = client.put(values, device=here)[steps].permute(*axes)
        wanted = client.convert(source, dtype).numpy()
        assert_same_bits(client.convert(source, dtype, device=there).numpy(), wanted)
        target = client.zeros(wanted.shape[::-1], dtype, there)
        bufsrv.copy(source, target.permute(*reversed(range(values.ndim))))
        assert_same_bits(target.numpy(), wanted.T.copy())


def test_a_large_array_crosses_in_pieces(client):
    values = np.arange(5 * MIB, dtype=np.int64)
    assert_same_bits(
        client.convert(client.put(values, device="cuda:1"), device="cuda:0").numpy(), values
    )


@both_ways
def test_a_stack_takes_sources_from_everywhere(client, here, there):
    sources = [client.put(VALUES + n, device=each) for n, each in enumerate((here, there, "cpu"))]
    stacked = client.stack(sources, "float32", device=there, scale=2)
    assert_same_bits(stacked.numpy(), np.stack([VALUES + n for n in range(3)]).astype("f4") * 2)


@both_ways
def test_images_are_resized_onto_the_other_gpu(client, here, there):
    pixels = noise(np.random.default_rng(1), (40, 56, 3), "uint8")
    outs = [client.zeros((1, 3, 16, 16), "float32", there) for _ in range(2)]
    for device, out in zip((here, there), outs, strict=True):
        bufsrv.resize([client.put(pixels, device=device)], out)
    assert outs[0].numpy().any()
    assert_same_bits(outs[0].numpy(), outs[1].numpy())


@both_ways
def test_frames_cross_on_both_sides_of_a_channel(client, spawn, here, there):
    code = f"""
        with client.reader("c") as reader:
            send([(frame.device, client.put(frame, device="{here}").numpy()) for frame in reader])
    """
    with client.writer("c", VALUES.nbytes, slots=2, device=there) as writer:
        child = spawn(client.address, code)
        writer.wait_readers(1, timeout=60)
        for n in range(5):
            writer.send(client.put(VALUES + n, device=here))
    frames = child.result()
    assert [device for device, _ in frames] == [there] * 5
    assert_same_bits(
        np.stack([each for _, each in frames]), np.stack([VALUES + n for n in range(5)])
    )


@both_ways
@pytest.mark.parametrize("traits", [{}, {"durable": True}, {"readonly": True}], ids=str)
def test_weights_load_on_one_gpu_and_are_copied_to_the_other(client, tmp_path, here, there, traits):
    weights = {"a": VALUES, "b": np.linspace(0, 1, 99, dtype=np.float32)}
    safetensors.numpy.save_file(weights, tmp_path / "w.safetensors")
    loaded = client.load(tmp_path / "w.safetensors", "w", device=here, **traits)
    mixed = {"a": loaded["a"], "b": client.put(loaded["b"], device=there)}
    client.put(mixed, "copy", device=there, **traits)
    copy = client.get("copy")
    assert (loaded.device, copy.device) == (here, there)
    for key, values in weights.items():
        assert_same_bits(copy[key].numpy(), values)


@pytest.mark.parametrize("traits", [{}, {"durable": True}, {"readonly": True}], ids=str)
def test_a_kernel_on_a_peer_reads_a_buffer_where_it_lies(client, spawn, work, traits):
    if not work.are_peers:
        pytest.skip("needs peer access")
    client.put(VALUES, "x", device="cuda:1", **traits)
    code = """
        sys.path += receive()
        from gpu_work import own_work
        buffer, work = client.get("x"), own_work()
        work.use(0)
        send(work.read(0, buffer))
    """
    child = spawn(client.address, code)
    child.send([str(ROOT / "tests/python/support")])
    assert child.result().tobytes() == VALUES.tobytes()


def test_a_kernel_on_a_peer_reads_frames_and_followed_weights(client, work):
    if not work.are_peers:
        pytest.skip("needs peer access")
    with client.writer("c", VALUES.nbytes, device="cuda:1") as writer, client.reader("c") as reader:
        writer.send(VALUES)
        assert work.read(0, reader.recv()).tobytes() == VALUES.tobytes()
    client.put(VALUES, "w", device="cuda:1", readonly=True)
    followed = client.follow("w")
    client.put(VALUES + 1, "w", device="cuda:1", readonly=True)
    assert followed.refresh()
    assert work.read(0, followed).tobytes() == (VALUES + 1).tobytes()


def copy_by_this_process(client, source, target, stream):
    bufsrv.copy(source, target, stream=stream)


def copy_by_the_daemon(client, source, target, stream):
    client.copy(source, target, stream=stream)


@pytest.mark.parametrize("copy", [copy_by_this_process, copy_by_the_daemon])
@pytest.mark.parametrize("by_handle", [False, True])
def test_a_default_stream_is_followed_on_its_own_gpu(client, work, copy, by_handle):
    source, target = (
        client.put(np.ones(99, "u1"), device="cuda:0"),
        client.zeros(99, "uint8", "cuda:1"),
    )
    copy(client, source, target, None)
    stream = work.fill_slowly(1, target, 7)
    if by_handle:  # A bare handle means the current GPU's.
        work.use(1)
    copy(client, source, target, 0 if by_handle else stream)
    assert target.numpy().tolist() == [1] * 99


@pytest.mark.parametrize("call", ["publish", "copy", "send", "resize"])
def test_a_call_on_another_device_follows_a_default_stream(client, work, call):
    flag = client.zeros(8, "uint8", "cuda:1")
    image, out = (
        client.zeros((4, 4, 3), "uint8", "cuda:0"),
        client.zeros((1, 3, 2, 2), "float32", "cuda:0"),
    )
    twin, on_host = client.put(image), client.zeros(1, "uint8", "cpu")
    with client.writer("c", 64, device="cuda:0") as writer:
        run = {
            "publish": lambda stream: on_host.publish("x", stream=stream),
            "copy": lambda stream: bufsrv.copy(image, twin, stream=stream),
            "send": lambda stream: writer.send(image, stream=stream),
            "resize": lambda stream: bufsrv.resize([image], out, stream=stream),
        }[call]
        run(None)
        stream = work.fill_slowly(1, flag, 7)
        assert not work.is_idle(1)
        run(stream)
        assert work.is_idle(1)


def test_doctor_tries_each_pair(server, work):
    findings = {each["check"]: each for each in report(server, "doctor")}
    for here, there in WAYS:
        finding = findings[f"copy from {here} to {there}"]
        assert finding["result"] == "ok"
        assert ("no peer access" not in finding["detail"]) == work.are_peers
