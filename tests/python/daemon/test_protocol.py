"""BufferService without the library. Each case that takes `raw` runs through both transports."""

import os
import random
import socket

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from helpers import MIB, assert_same_bits, eventually, noise

INVALID = grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture(params=["grpc", "session"])
def connect(request, raw_example, raw_session):
    return raw_example.Daemon if request.param == "grpc" else raw_session.Session


@pytest.fixture
def raw(client, connect):
    """Calls a method with its request's fields: raw("Delete", name="x")."""
    with connect(client.address) as daemon:
        yield daemon.call


@pytest.fixture
def over_grpc(client, raw_example):
    """The same, for Hold and Read."""
    with raw_example.Daemon(client.address) as daemon:
        yield daemon.call


def code_of(call, *arguments, **fields):
    try:
        reply = call(*arguments, **fields)
        if isinstance(reply, grpc.Call):
            next(reply, None)
            reply.cancel()
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def test_health_and_reflection_answer(client):
    with grpc.insecure_channel(f"unix:{client.address}/grpc.sock") as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        for service in ("", "bufsrv.v1.BufferService"):
            reply = check(health_pb2.HealthCheckRequest(service=service).SerializeToString())
            assert health_pb2.HealthCheckResponse.FromString(reply).status == 1  # serving
        reflect = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        request = reflection_pb2.ServerReflectionRequest(
            file_containing_symbol="bufsrv.v1.BufferService"
        )
        (reply,) = reflect(iter([request.SerializeToString()]))
        files = reflection_pb2.ServerReflectionResponse.FromString(reply).file_descriptor_response
        assert b"AllocateRequest" in files.file_descriptor_proto[0]


def test_a_health_watch_lasts_until_the_daemon_stops(serve):
    server, _ = serve()
    with grpc.insecure_channel(f"unix:{server.address}/grpc.sock") as channel:
        unknown = health_pb2.HealthCheckRequest(service="other").SerializeToString()
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert code_of(check, unknown) == grpc.StatusCode.NOT_FOUND
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        calls = [watch(b""), watch(unknown)]
        statuses = [health_pb2.HealthCheckResponse.FromString(next(call)).status for call in calls]
        assert statuses == [1, 3]  # serving; no such service
        server.close()
        with pytest.raises(grpc.RpcError):
            next(calls[0])


def test_bytes_stream_in_convert_and_stream_out(client, raw, over_grpc, device):
    values = noise(np.random.default_rng(0), (2, 700, 1100), "int16")
    data = values.tobytes()
    place = raw("Stats").devices[0 if device == "cpu" else 1].device
    header = {
        "name": "x",
        "device": place,
        "dtype": "int16",
        "shape": values.shape,
        "metadata": {"k": "v"},
    }
    chunks = [{"data": data[start : start + 999_999]} for start in range(0, len(data), 999_999)]
    version = raw("Write", [{"header": header}, *chunks]).version
    assert (client.get("x").version, client.get("x").metadata) == (version, {"k": "v"})

    raw("Convert", name="y", sources=[{"name": "x"}], dtype="int32", conversion={"offset": [1]})
    assert client.get("y").device == device
    client.get("y").permute(0, 2, 1).publish("turned")
    replies = list(over_grpc("Read", source={"name": "turned"}))
    assert max(len(reply.data) for reply in replies) <= MIB
    result = np.frombuffer(b"".join(reply.data for reply in replies), "int32")
    assert_same_bits(
        result.reshape(replies[0].buffer.layout.shape),
        values.transpose(0, 2, 1).astype("int32") + 1,
    )


@pytest.mark.parametrize("size", [3, 5])
def test_a_write_of_the_wrong_size_leaves_the_old_version(client, raw, size):
    client.put([1], "x", device="cpu")
    header = {"name": "x", "device": "cpu", "dtype": "uint8", "shape": [4]}
    assert code_of(raw, "Write", [{"header": header, "data": bytes(size)}]) == INVALID
    assert code_of(raw, "Write", [{"data": bytes(size)}]) == INVALID
    assert client.get("x").numpy().tolist() == [1]


def test_hold_keeps_a_buffer_while_the_call_is_open(serve, raw_example):
    server, client = serve()
    with raw_example.Daemon(server.address) as daemon:
        call = daemon.call("Hold", name="x", timeout_seconds=60, pid=4321)
        client.put([1], "x", device="cpu")
        assert list(next(call).layout.shape) == [1]
        assert client.list()[0].holders == (4321,)
        client.delete("x")
        assert client.stats().buffers == 1
        call.cancel()
        eventually(lambda: client.stats().buffers == 0)


@pytest.mark.parametrize(
    "layout",
    [
        {"shape": [2], "offset": 2**64 - 1},
        {"shape": [2], "offset": 2**63 - 1},
        {"shape": [2], "offset": 15},
        {"shape": [17]},
        {"shape": [2**32, 2**32], "strides": [0, 0]},
        {"shape": [2], "strides": [-1]},
        {"shape": [3], "strides": [2**63 - 1]},
        {"shape": [5], "strides": [2**62]},
        {"shape": [2], "strides": [-(2**63)]},
        {"shape": [2, 2], "strides": [1]},
        {"shape": [-1]},
        {"shape": [1] * 17},
        {"shape": [3], "dtype": "float64"},
        {"shape": [1], "dtype": ""},
    ],
)
def test_a_view_outside_its_buffer_is_refused(client, raw, over_grpc, device, layout):
    client.put(np.arange(16, dtype=np.uint8), "x", device=device)
    bad = {"name": "x", "layout": {"dtype": "uint8"} | layout}
    assert code_of(raw, "Convert", name="y", sources=[bad]) == INVALID
    assert code_of(raw, "Stack", name="y", sources=[{"name": "x"}, bad]) == INVALID
    assert code_of(raw, "Copy", source=bad, destination=bad) == INVALID
    assert code_of(raw, "Publish", name="y", source=bad) == INVALID
    assert code_of(over_grpc, "Read", source=bad) == INVALID
    assert [item.name for item in client.list()] == ["x"]
    assert client.get("x").numpy().tolist() == list(range(16))


def test_other_malformed_requests_are_refused(client, raw):
    client.put([1], "x", device="cpu")
    source = {"name": "x"}
    for method, fields in [
        ("Convert", {"sources": [source]}),
        ("Convert", {"name": "y"}),
        ("Convert", {"name": "y", "sources": [source, source]}),
        ("Convert", {"name": "y", "sources": [{}]}),
        ("Convert", {"name": "y", "sources": [source], "device": "cuda:0"}),
        ("Convert", {"name": "y", "sources": [source], "conversion": {"rounding": 9}}),
        ("Convert", {"name": "y", "sources": [source], "conversion": {"axis": -(2**31)}}),
        ("Publish", {"name": "a\nb", "source": source}),
        ("Publish", {"name": "y", "source": source, "metadata": {"k": "v" * (4 << 20)}}),
        ("Hold", {"name": "x", "timeout_seconds": float("nan")}),
        ("Get", {"name": "x", "timeout_seconds": -1}),
        ("Hold", {"name": "x", "holder": {"session_id": 1}}),
        ("Allocate", {"device": "cpu", "dtype": "uint8", "shape": [2**40, 2**40]}),
    ]:
        assert code_of(raw, method, **fields) == INVALID, (method, fields)
    assert code_of(raw, "Get", name="x", holder={"session_id": 1}) == grpc.StatusCode.UNAVAILABLE
    assert code_of(raw, "Share", buffer_id=1) == grpc.StatusCode.NOT_FOUND
    assert [item.name for item in client.list()] == ["x"]


def test_a_bundles_table_is_read_and_a_malformed_one_refused(client, raw, over_grpc):
    client.put({"a": [[1, 2]], "b": 1.5}, "x", device="cpu")
    (page,) = raw("GetContents", name="x")
    good = {
        "keys": "a\nb\n",
        "dtypes": "int64\nfloat64\n",
        "ranks": [2, 0],
        "sizes": [1, 2],
        "offsets": [0, 256],
    }
    assert page == type(page)(**good)

    client.zeros(264, "uint8", "cpu").publish("bytes")
    client.zeros(33, "int64", "cpu").publish("words")
    ids = {n: next(over_grpc("Read", source={"name": n})).buffer.id for n in ("bytes", "words")}

    def make(name="bytes", **changes):
        return code_of(raw, "MakeBundle", [{"buffer_id": ids[name], "contents": good | changes}])

    for column, values in {
        "keys": ["a\n", "a\nb", "a\na\n", "a\n\n", "a\nb\nc\n"],
        "dtypes": ["", "int64\nwhat\n"],
        "ranks": [[2], [2, 1], [2**32 - 1, 0], [1, 0]],
        "sizes": [[1, -2], [2**40, 2**40]],
        "offsets": [[0], [0, 8], [0, -256], [0, 2**63 - 256]],
    }.items():
        for value in values:
            assert make(**{column: value}) == INVALID, (column, value)
    assert code_of(raw, "MakeBundle", []) == make("words") == make(offsets=[0, 512]) == INVALID
    assert [make(), make()] == [grpc.StatusCode.OK, INVALID]
    assert code_of(raw, "GetContents", name="x", layout={"dtype": "uint8"}) == INVALID


def test_random_views_touch_nothing_but_their_buffer(serve, connect, device):
    server, client = serve()
    before, _, after = (
        client.put(np.full(256, 7, np.uint8), name, device=device) for name in "axb"
    )
    rng = random.Random(0)

    def source():
        rank = rng.randint(0, 3)
        number = lambda small: rng.choice([small] * 12 + [2**31, 2**62, 2**63 - 1])  # noqa: E731
        return {"name": "x", "layout": {
            "dtype": rng.choice(["uint8", "float16", "int32", "complex64"]),
            "shape": [number(rng.choice([0, 1, 1, 3, 3, 3])) for _ in range(rank)],
            "strides": [number(rng.randint(0, 60)) * rng.choice([1, -1]) for _ in range(rank)],
            "offset": number(rng.randint(0, 260)),
        }}  # fmt: skip

    with connect(server.address) as daemon:
        codes = {
            code_of(daemon.call, "Copy", source=source(), destination=source()) for _ in range(2000)
        }
    assert codes == {grpc.StatusCode.OK, INVALID}
    assert before.numpy().tolist() == after.numpy().tolist() == [7] * 256


def test_garbage_on_either_socket_costs_only_its_sender(serve):
    server, client = serve()
    held = client.put([1], "x", device="cpu")
    rng = random.Random(0)
    for name, kind in [("session", socket.SOCK_SEQPACKET), ("grpc", socket.SOCK_STREAM)] * 50:
        with socket.socket(socket.AF_UNIX, kind) as peer:
            peer.connect(f"{server.address}/{name}.sock")
            data = rng.randbytes(rng.choice([1, 2, 3, 9, 5000, 40_000]))
            socket.send_fds(peer, [data], [0, 1][: rng.randint(0, 2)])
    with grpc.insecure_channel(f"unix:{server.address}/grpc.sock") as channel:
        for method in ("Get", "Allocate", "Convert", "Copy", "Publish", "Open") * 20:
            call = channel.unary_unary(f"/bufsrv.v1.BufferService/{method}")
            assert (
                code_of(call, rng.randbytes(rng.randint(0, 40)), timeout=20) != grpc.StatusCode.OK
            )
    eventually(lambda: client.stats().clients == 1)
    assert client.list()[0].holders == (os.getpid(),)
    assert held.numpy().tolist() == [1]


def test_every_method_has_a_handler(serve, connect, raw_example):
    server, _ = serve()
    methods = raw_example.bufsrv_pb2.DESCRIPTOR.services_by_name["BufferService"].methods_by_name
    with connect(server.address) as daemon:
        codes = {name: code_of(daemon.call, name, [{}]) for name in methods if name != "Stop"}
    assert len(codes) > 20
    assert grpc.StatusCode.UNIMPLEMENTED not in codes.values()


def test_a_buffers_life(serve, connect, raw_session):
    server, client = serve(memory_limit="2MiB")
    with raw_session.Session(server.address) as session, connect(server.address) as daemon:
        raw = daemon.call
        holders = [{"session_id": session.id, "hold_id": number} for number in range(1, 7)]
        shape = {"device": "cpu", "dtype": "uint8", "shape": [MIB + 1]}
        made = raw("Allocate", holder=holders[0], zero=True, **shape)
        source = {"id": made.id}
        assert raw("Claim", holder=holders[1], name="x", origin=b"o").granted
        version = raw("Publish", source=source, name="x", metadata={"k": "v" * 60_000}).version
        got = raw("Get", holder=holders[2], name="x")
        assert (got.id, got.version, len(got.metadata["k"])) == (made.id, version, 60_000)
        ticket = raw("Share", buffer_id=made.id).ticket
        assert raw("Open", holder=holders[3], source=source, ticket=ticket).id == made.id
        assert [entry.name for page in raw("List") for entry in page.entries] == ["x"]
        assert list(raw("Stat", name="x").holders) == [os.getpid()]

        late = grpc.StatusCode.DEADLINE_EXCEEDED
        waits = {"holder": holders[4], "timeout_seconds": 0.05}
        assert code_of(raw, "Get", name="x", newer_than=version, **waits) == late
        assert code_of(raw, "Allocate", **shape, **waits) == late
        full = grpc.StatusCode.RESOURCE_EXHAUSTED
        assert code_of(raw, "Allocate", holder=holders[4], **shape) == full

        raw("Delete", name="x")
        for holder in holders:
            session.send(raw_session.RELEASE, holder["hold_id"])
        assert raw("Allocate", holder=holders[5], **shape).id > made.id
        assert client.stats().buffers == 1


@pytest.mark.parametrize("method", ["Get", "Allocate", "Convert"])
def test_a_cancelled_call_keeps_nothing_however_many_releases_follow(
    serve, raw_example, raw_session, method
):
    server, client = serve(memory_limit="256MiB")
    hog = client.empty(150 * MIB, "uint8", "cpu")
    client.zeros((4096, 4096), "uint8", "cpu").permute(1, 0).publish("source")
    with raw_session.Session(server.address) as session:
        fields = {
            "Get": {"name": "later", "timeout_seconds": 60},
            "Allocate": {
                "device": "cpu",
                "dtype": "uint8",
                "shape": [150 * MIB],
                "timeout_seconds": 60,
            },
            "Convert": {"sources": [{"name": "source"}], "dtype": "float16"},
        }[method]
        request = getattr(raw_example.bufsrv_pb2, f"{method}Request")
        message = request(holder={"session_id": session.id, "hold_id": 1}, **fields)
        session.send(raw_session.CANCEL, session.start(method, message.SerializeToString()))
        for number in range(1, 2000):
            session.send(raw_session.RELEASE, number)
        code_of(session.finish)
        hog.close()
        client.put([1], "later", device="cpu")
        client.delete("later"), client.delete("source")
        eventually(lambda: client.stats().buffers == 0)


def test_the_session_socket_refuses_malformed_calls(serve, raw_session):
    server, client = serve()
    client.put([1], "a name", device="cpu")
    field = raw_session.field
    with raw_session.Session(server.address) as session:
        for call, answer in [
            (("List",), "needs a message"),
            (("List", b"\xff"), "malformed"),
            (("Hold", b""), "needs gRPC"),
            (("Read", b""), "needs gRPC"),
            (("../Health/Check", b""), "no method"),
        ]:
            session.start(*call)
            with pytest.raises(grpc.RpcError, match=answer):
                session.finish()
        long_call = field(1, 7) + field(2, b"List") + field(4, 1)
        for descriptors, answer in [
            ([], "no free file descriptor"),
            ([session.socket.fileno()], "must come in a memfd"),
        ]:
            session.send(raw_session.CALL, long_call, descriptors)
            with pytest.raises(grpc.RpcError, match=answer):
                session.finish()
            session.send(raw_session.FORKED, 1, descriptors)
        rng = random.Random(0)
        for method in ["Get", "MakeBundle", "Copy", "Nothing"] * 25:
            number = session.start(method, *(rng.randbytes(rng.randrange(30)) for _ in range(2)))
            session.send(raw_session.CANCEL, number - rng.randrange(2))
            assert code_of(session.finish) != grpc.StatusCode.OK
    eventually(lambda: client.stats().clients == 1)
    assert client.get("a name").numpy().tolist() == [1]
