"""Maps a GPU buffer with grpcio, the .proto and CuPy, and nothing of bufsrv's.

    python raw_grpc.py ADDRESS NAME

It needs the messages, which protoc makes from the .proto:

    protoc -I proto/bufsrv/v1 --python_out=examples bufsrv.proto
"""

import os
import sys
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import bufsrv_pb2
import grpc
from google.protobuf.message_factory import GetMessageClass


class Daemon:
    """Calls any method of the service by name, with its request's fields as keywords."""

    def __init__(self, address: str) -> None:
        self._channel = grpc.insecure_channel(
            f"unix:{quote(address)}/grpc.sock", [("grpc.default_authority", "localhost")]
        )

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def call(self, method: str, stream: Iterable[Any] = (), /, **fields: Any) -> Any:
        service = bufsrv_pb2.DESCRIPTOR.services_by_name["BufferService"]
        described = service.methods_by_name[method]
        request = GetMessageClass(described.input_type)
        response = GetMessageClass(described.output_type)
        path = f"/{service.full_name}/{method}"
        codecs = (request.SerializeToString, response.FromString)
        if described.client_streaming:
            return self._channel.stream_unary(path, *codecs)(request(**item) for item in stream)
        if described.server_streaming:
            return self._channel.unary_stream(path, *codecs)(request(**fields))
        return self._channel.unary_unary(path, *codecs)(request(**fields))


def print_buffer(buffer: Any) -> None:
    import cupy
    from cupy.cuda import runtime

    # The daemon names a GPU by its UUID, since processes may number them differently.
    uuid = bytes.fromhex(buffer.device.removeprefix("GPU-").replace("-", ""))
    for index in range(runtime.getDeviceCount()):
        if runtime.getDeviceProperties(index)["uuid"][:16] == uuid:
            runtime.setDevice(index)

    base = runtime.ipcOpenMemHandle(buffer.allocation.ipc_handle)
    try:
        layout = buffer.layout
        memory = cupy.cuda.UnownedMemory(base, buffer.allocation.size, owner=None)
        first = cupy.cuda.MemoryPointer(memory, buffer.allocation_offset + layout.offset)
        array = cupy.ndarray(tuple(layout.shape), layout.dtype, first, tuple(layout.strides))
        print(array.tolist())
    finally:
        runtime.ipcCloseMemHandle(base)  # This also waits for our kernels.


def main(address: str, name: str) -> None:
    with Daemon(address) as daemon:
        # The buffer is ours for as long as this call stays open.
        hold = daemon.call("Hold", name=name, pid=os.getpid())
        buffer = next(hold)
        if not buffer.allocation.ipc_handle:
            sys.exit(f"{name!r} has no GPU memory; the Read method streams its bytes")
        print_buffer(buffer)
        hold.cancel()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
