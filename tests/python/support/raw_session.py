"""A client of the session socket that shares no code with the library."""

import ctypes
import itertools
import os
import socket

import bufsrv_pb2
import grpc
from google.protobuf import empty_pb2, unknown_fields
from google.protobuf.message_factory import GetMessageClass

# Field numbers of SessionMessage.
REPLY, RELEASE, FORKED, CALL, CANCEL, WELCOME = 3, 5, 21, 22, 23, 26


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    """One field of a message: bytes, or a number."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def fields_of(data):
    """Each field's number, with a list of its values."""
    found = {}
    for each in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data)):
        found.setdefault(each.field_number, []).append(each.data)
    return found


class CallError(grpc.RpcError):
    def code(self):
        return next(code for code in grpc.StatusCode if code.value[0] == self.args[0])


class Session:
    """Its `call` is that of examples/raw_grpc.py."""

    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(60)
        self.socket.connect(f"{address}/session.sock")
        self.id = fields_of(fields_of(self.socket.recv(4096))[WELCOME][0])[1][0]
        self.numbers = itertools.count(1_000_000)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, kind, value, descriptors=()):
        socket.send_fds(self.socket, [field(kind, value)], descriptors)

    def start(self, method, *messages):
        """Sends a call with these serialized requests, and returns its request id."""
        number = next(self.numbers)
        head = field(1, number) + field(2, method.encode())
        call = head + b"".join(field(3, each) for each in messages)
        if len(call) < 30_000:
            self.send(CALL, call)
            return number
        with open(ctypes.CDLL(None).memfd_create(b"call", 0), "wb", buffering=0) as file:
            file.write(call)
            self.send(CALL, head + field(4, 1), [file.fileno()])
        return number

    def finish(self):
        """Returns the serialized responses of the next reply, or raises its failure."""
        message = {}
        while REPLY not in message:
            data, descriptors, *_ = socket.recv_fds(self.socket, 32 << 10, 1)
            message = fields_of(data)
        reply = fields_of(message[REPLY][0])
        if 5 in reply:
            raise CallError(reply[5][0], reply[6][0].decode(errors="replace"))
        for descriptor in descriptors:
            if 4 in reply:
                reply = fields_of(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
            os.close(descriptor)
        return reply.get(3, [])

    def call(self, method, stream=(), /, **fields):
        described = bufsrv_pb2.DESCRIPTOR.services_by_name["BufferService"].methods_by_name[method]
        request = GetMessageClass(described.input_type)
        items = stream if described.client_streaming else [fields]
        self.start(method, *(request(**item).SerializeToString() for item in items))
        responses = [GetMessageClass(described.output_type).FromString(r) for r in self.finish()]
        return iter(responses) if described.server_streaming else responses[0]
