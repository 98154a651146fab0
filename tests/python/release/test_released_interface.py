"""Today's protocol, Python signatures, C++ headers and flags only add to the released ones."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import signatures
from google.protobuf import descriptor_pb2
from helpers import ROOT, build_examples, command
from released import ENVIRONMENT, PROGRAM, SOURCE, needs_release

pytestmark = needs_release
needs_source = pytest.mark.skipif(not (ROOT / "proto").exists(), reason="needs the source")


def declarations(folder, scratch):
    """Each message, field, enum value and RPC under `folder`, as a line that says all of it."""
    files = sorted(path.relative_to(folder) for path in folder.glob("bufsrv/**/*.proto"))
    out = scratch / "descriptors"
    subprocess.run(
        ["/usr/bin/protoc", f"--descriptor_set_out={out}", *files], cwd=folder, check=True
    )

    def of_scope(path, messages, enums):
        for enum in enums:
            yield from (f"{path}.{enum.name} {value.name}={value.number}" for value in enum.value)
        for message in messages:
            name = f"{path}.{message.name}"
            yield name
            for field in message.field:
                oneof = ""
                if field.HasField("oneof_index"):
                    oneof = message.oneof_decl[field.oneof_index].name
                    field.ClearField("oneof_index")
                yield f"{name} {oneof} {field}"
            yield from of_scope(name, message.nested_type, message.enum_type)

    found = set()
    for file in descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file:
        found.update(of_scope(f"{file.name} {file.package}", file.message_type, file.enum_type))
        for service in file.service:
            found.update(f"{file.package}.{service.name} {method}" for method in service.method)
    return found


@needs_source
def test_the_protocol_only_adds(tmp_path):
    released = declarations(SOURCE / "proto", tmp_path)
    assert len(released) > 200
    assert released - declarations(ROOT / "proto", tmp_path) == set()


@needs_source
@pytest.mark.parametrize(
    ("before", "after", "breaks"),
    [
        ("bool zero = 5;", "bool zero = 50;", True),
        ("bool zero = 5;", "bool zeroed = 5;", True),
        ("bool zero = 5;", "string zero = 5;", True),
        ("bool zero = 5;", "oneof fill { bool zero = 5; }", True),
        ("MODE_LATEST = 2;", "MODE_LATEST = 3;", True),
        ("returns (StopResponse)", "returns (stream StopResponse)", True),
        ("bool zero = 5;", "bool zero = 5; optional bool more = 50;", False),
    ],
)
def test_a_change_to_the_protocol_is_seen(tmp_path, before, after, breaks):
    changed = shutil.copytree(SOURCE / "proto", tmp_path / "proto")
    file = changed / "bufsrv/v1/bufsrv.proto"
    file.write_text(file.read_text().replace(before, after))
    lost = declarations(SOURCE / "proto", tmp_path) - declarations(changed, tmp_path)
    assert bool(lost) == breaks


def test_the_python_signatures_take_every_released_call(spawn):
    code = f"""
        sys.path.append({str(Path(__file__).parent)!r})
        import signatures
        send((bufsrv.__file__, signatures.describe()))
    """
    file, released = spawn(None, code, env=ENVIRONMENT).result()
    assert file.startswith(ENVIRONMENT["PYTHONPATH"])
    assert {"bufsrv.Client.put", "bufsrv.NotFound is a KeyError"} <= released.keys()
    assert signatures.breaks(released, signatures.describe()) == []


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, c=2, d=3, **more: None, True),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, x=0, b=1, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_a_change_to_a_signature_is_seen(new, fits):
    old = signatures.parameters(lambda a, b=1, *, c=2: None)
    assert signatures.takes_every_call(old, signatures.parameters(new)) == fits


@needs_source
def test_the_released_examples_build_against_todays_library(client, tmp_path):
    run = build_examples(SOURCE / "examples", tmp_path, client.address)
    assert run("hello").wait(60) == 0
    assert client.get("scaled").numpy()[1, 2] == pytest.approx(1)
    camera = run("camera")
    assert sum(1 for _ in client.reader("camera", timeout=60)) == 300
    assert camera.wait(60) == 0


def test_each_released_command_keeps_its_flags():
    def released_help(*words):
        return subprocess.check_output([PROGRAM, *words, "--help"], text=True)

    def flags(text):
        return set(re.findall(r"(?:^ +|, *)(--?[a-z][a-z-]*)", text, re.MULTILINE))

    names = re.findall(r"^  ([a-z]+) ", released_help().split("Subcommands:")[1], re.MULTILINE)
    assert {"serve", "doctor"} <= set(names)
    for words in [[], *([name] for name in names)]:
        released = flags(released_help(*words))
        assert "--help" in released
        assert released <= flags(command(*words, "--help").stdout)


def test_the_daemon_takes_the_released_flags_and_their_values(serve):
    _, client = serve(
        memory_limit="cpu=64MiB,cuda=50%",
        client_limit="cpu=32M",
        max_clients=5,
        max_names=5,
        max_references=5,
        devices="cpu",
        group=os.getgid(),
        metrics_port=0,
        log_level="warning",
        ticket_ttl="1m",
        pool_ttl=0.5,
        idle_exit="1h",
    )
    assert client.put([1], device="cpu").numpy().tolist() == [1]
