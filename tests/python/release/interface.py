"""Lists the public interface, one promise to a line: Python's names, the flags, and BufferService.

To rewrite interface.txt from the installed build, run this file.
"""

import dataclasses
import importlib
import inspect
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from grpc_reflection.v1alpha import reflection_pb2

import bufsrv
from bufsrv._program import PROGRAM

LIST = Path(__file__).with_name("interface.txt")
PACKAGE = str(Path(bufsrv.__file__).parent)
MODULES = ["bufsrv", "bufsrv.torch", "bufsrv.ray"]
SERVICE = "bufsrv.v1.BufferService"


def signature(function: Any) -> str:
    """The parameters' names, kinds and defaults, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def class_lines(path: str, kind: type) -> Iterator[str]:
    bases = [base for base in kind.__mro__[1:-1] if not base.__name__.startswith("_")]
    yield " ".join([f"{path} is a class", *(f"< {base.__name__}" for base in bases)])
    # What is inherited from Python and PyTorch, or generated, differs between their versions.
    ours = [base for base in kind.__mro__ if base.__module__.startswith("bufsrv")]
    for name in {name for base in ours for name in vars(base)}:
        member = getattr(kind, name, None)
        is_function = inspect.isfunction(member) or inspect.ismethod(member)
        is_written = is_function and inspect.unwrap(member).__code__.co_filename.startswith(PACKAGE)
        if not name.startswith("_") or (name.endswith("__") and is_written):
            yield f"{path}.{name}{signature(member) if is_function else ''}"
    if dataclasses.is_dataclass(kind):
        yield from (f"{path}.{field.name}" for field in dataclasses.fields(kind))


def python_lines(path: str) -> Iterator[str]:
    module = importlib.import_module(path)
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.isclass(member):
            yield from class_lines(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}{signature(member)}"


def command_lines() -> Iterator[str]:
    def help_of(*words: str) -> str:
        return subprocess.check_output([PROGRAM, *words, "--help"], text=True)

    names = re.findall(r"^  ([a-z]+) ", re.split("(?i)subcommands:", help_of())[1], re.MULTILINE)
    for words in [[], *([name] for name in names)]:
        for flag in re.findall(r"(?:^ +|, *)(--?[a-z][a-z-]*)", help_of(*words), re.MULTILINE):
            yield " ".join(["bufsrv", *words, flag])


def service_file(address: str) -> FileDescriptorProto:
    """bufsrv.proto, as the daemon's reflection service has it."""
    with grpc.insecure_channel(f"unix:{address}/grpc.sock") as channel:
        reflect = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        request = reflection_pb2.ServerReflectionRequest(file_containing_symbol=SERVICE)
        (reply,) = reflect(iter([request.SerializeToString()]))
    files = reflection_pb2.ServerReflectionResponse.FromString(reply).file_descriptor_response
    return FileDescriptorProto.FromString(files.file_descriptor_proto[0])


def message_lines(scope: str, messages: Any, enums: Any) -> Iterator[str]:
    for enum in enums:
        yield from (f"{scope}{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        for field in message.field:
            words = [f"{scope}{message.name}.{field.name} = {field.number}:"]
            if field.label == field.LABEL_REPEATED:
                words.append("repeated")
            if field.proto3_optional:
                words.append("optional")
            elif field.HasField("oneof_index"):
                words.append(f"oneof {message.oneof_decl[field.oneof_index].name}")
            scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            yield " ".join([*words, field.type_name or scalar])
        yield from message_lines(f"{scope}{message.name}.", message.nested_type, message.enum_type)


def service_lines(address: str) -> Iterator[str]:
    file = service_file(address)
    for method in file.service[0].method:
        request = "stream " * method.client_streaming + method.input_type
        response = "stream " * method.server_streaming + method.output_type
        yield f"{SERVICE}.{method.name}({request}) returns ({response})"
    yield from message_lines(f"{file.package}.", file.message_type, file.enum_type)


def describe(part: str) -> list[str]:
    """The lines for one of PARTS."""
    if part == "command":
        lines = set(command_lines())
    elif part == "grpc":
        with bufsrv.Server() as server:
            lines = {line.replace(".bufsrv.v1.", "") for line in service_lines(server.address)}
    else:
        lines = set(python_lines(part))
    return [f"{part}: {line}" for line in sorted(lines)]


PARTS = [*MODULES, "command", "grpc"]

if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for part in PARTS for line in describe(part)))
