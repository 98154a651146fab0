"""Writes the fuzzers' first inputs, into a folder for each. scripts/fuzz runs it."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from bufsrv.v1 import bufsrv_pb2 as rpc
from bufsrv.v1 import session_pb2


def holder(hold):
    return {"session_id": 1, "hold_id": hold}


def packet(**fields):
    return 15 if "board" in fields else 14, session_pb2.SessionMessage(**fields)


def call(method, request):
    messages = [request.SerializeToString()]
    return packet(call={"request_id": 9, "method": method, "messages": messages})


VIEW = {"dtype": "int16", "shape": [3, 2], "strides": [2, -6], "offset": 6}
SOURCE = {"name": "x", "layout": VIEW}
HOW = {"scale": [1, 2], "axis": 1, "rounding": 1}
RESIZE = {"images": [{"pixels": {"name": "x"}}], "height": 3, "width": 5, "dtype": "float16"}
SERIES = {
    "buffers": [
        (0, rpc.AllocateRequest(holder=holder(1), device="cpu", dtype="float32", shape=[2, 3])),
        (1, rpc.PublishRequest(source={"id": 2}, name="x", metadata={"k": "v"})),
        (
            5,
            rpc.ConvertRequest(holder=holder(2), sources=[SOURCE], dtype="float16", conversion=HOW),
        ),
        (6, rpc.ConvertRequest(name="y", sources=[SOURCE, SOURCE], durable=True)),
        (7, rpc.CopyRequest(source=SOURCE, destination=SOURCE, conversion=HOW)),
        (3, rpc.ShareRequest(buffer_id=2)),
        (4, rpc.OpenRequest(holder=holder(3), source={"id": 2, "layout": VIEW}, ticket=9)),
        (11, rpc.ClaimRequest(holder=holder(4), name="x", origin=b"o")),
        (12, rpc.StatRequest(name="x")),
        (13, rpc.Contents(keys="a\n", dtypes="int8\n", ranks=[1], sizes=[2], offsets=[256])),
        call("Get", rpc.GetRequest(holder=holder(5), name="x")),
        call("Get", rpc.GetRequest(holder=holder(6), name="later", timeout_seconds=9)),
        packet(cancel=9),
        call("Publish", rpc.PublishRequest(source=SOURCE, name="z")),
        call("Map", rpc.Holder(**holder(5))),
        packet(forked=True),
        packet(release=1),
        packet(unmapped=1),
        (2, rpc.DeleteRequest(name="x")),
    ],
    "images": [
        (0, rpc.AllocateRequest(holder=holder(1), device="cpu", dtype="uint8", shape=[6, 4])),
        (1, rpc.PublishRequest(source={"id": 2}, name="x")),
        (0, rpc.AllocateRequest(holder=holder(2), device="cpu", dtype="float32", shape=[1, 4])),
        (16, rpc.ResizeRequest(name="y", resizing={"format": 2, "fit": 1, "fill": [9]}, **RESIZE)),
        (16, rpc.ResizeRequest(holder=holder(3), boxes={"id": 3}, **RESIZE)),
    ],
    "channels": [
        packet(board=True),
        call("OpenReader", session_pb2.OpenReaderRequest(holder=holder(1), name="c", wait=True)),
        (
            8,
            rpc.OpenWriterRequest(holder=holder(2), name="c", slots=2, mode=1, device="cpu"),
        ),
        (9, rpc.Holder(**holder(1))),
        (10, rpc.ReplaceSlotRequest(holder=holder(2), slot=1)),
        call("MapPage", session_pb2.MapPageRequest(page=2)),
        packet(detach={"request_id": 2, "reason": 1}),
        packet(progress={"request_id": 1, "passed_writer": 1}),
        packet(release=1),
    ],
}

for name in ("safetensors", "npy", "index", "messages"):
    Path(name).mkdir(exist_ok=True)
arrays = {"a": np.ones((2, 3), "f2"), "b": np.ones(0, "?"), "c": np.ones((), "i8")}
save_file(arrays, "safetensors/seed", {"k": "v"})
np.save("npy/seed", np.ones((2, 3), ">c8").T)
Path("index/seed").write_text('{"metadata": {"size": 1}, "weight_map": {"a": "x/y", "b": "z"}}')
for name, series in SERIES.items():
    parts = [bytes([kind, each.ByteSize()]) + each.SerializeToString() for kind, each in series]
    Path("messages", name).write_bytes(b"".join(parts))
