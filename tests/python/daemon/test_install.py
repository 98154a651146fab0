"""The installed program, and the installed C++ library."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, build_examples

import bufsrv

BUILD = ROOT / "build/dev"


def test_the_package_runs_the_program():
    printed = subprocess.check_output([sys.executable, "-m", "bufsrv", "--version"], text=True)
    assert printed == f"bufsrv {bufsrv.__version__}\n"


@pytest.mark.skipif(not BUILD.exists(), reason="needs the source")
def test_a_missing_dependency_gives_the_line_that_installs_it(tmp_path):
    arguments = ["cmake", "-S", ROOT, "-B", tmp_path, "-DCMAKE_DISABLE_FIND_PACKAGE_spdlog=ON"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert "sudo apt-get install libspdlog-dev" in " ".join(result.stderr.split())


def test_the_module_exports_only_its_init_symbol():
    if not shutil.which("nm"):
        pytest.skip("needs nm")
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", bufsrv._core.__file__])
    assert symbols.split()[2::3] == [b"PyInit__core"]


def test_the_library_has_no_grpc(client, spawn):
    code = "send([line for line in open('/proc/self/maps') if 'grpc' in line])"
    assert spawn(client.address, code).result() == []
    assert b"grpc_init" not in Path(bufsrv._core.__file__).read_bytes()


@pytest.mark.skipif(not BUILD.exists(), reason="needs the build folder")
def test_the_example_builds_against_the_installed_library(client, tmp_path):
    run = build_examples(ROOT / "examples", tmp_path, client.address)
    assert run("hello").wait(60) == 0
    assert client.get("scaled").numpy().ravel().tolist() == pytest.approx(
        [0, 0.2, 0.4, 0.6, 0.8, 1]
    )
    for header in (tmp_path / "prefix/include/bufsrv").iterdir():
        assert not any(word in header.read_text() for word in ("<grpc", ".pb.h", "<cuda"))


SHARED_PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(app LANGUAGES CXX)
foreach(unneeded gRPC Protobuf CUDAToolkit)
  set(CMAKE_DISABLE_FIND_PACKAGE_${unneeded} ON)
endforeach()
find_package(bufsrv REQUIRED COMPONENTS shared)
add_executable(hello hello.cc)
target_link_libraries(hello PRIVATE bufsrv::shared)
"""


@pytest.mark.skipif(not BUILD.exists(), reason="needs the build folder")
def test_the_shared_library_needs_only_abseil_and_exports_only_the_interface(client, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "CMakeLists.txt").write_text(SHARED_PROJECT)
    shutil.copy(ROOT / "examples/hello.cc", project)
    assert build_examples(project, tmp_path, client.address)("hello").wait(60) == 0
    assert client.get("scaled").numpy().max() == pytest.approx(1)

    (library,) = (tmp_path / "prefix").glob("lib*/libbufsrv.so")
    exported = subprocess.check_output(["nm", "-DCj", "--defined-only", library], text=True)
    headers = "".join(each.read_text() for each in (tmp_path / "prefix/include/bufsrv").iterdir())
    public = set(re.findall(r"(?<!define )BUFSRV_EXPORT (?:[^(;{]*? )??(\w+)(?: :| {|\()", headers))
    names = [re.match(r"[\w:~]*", line)[0].split("::") for line in exported.splitlines()]
    assert {tuple(name[:2]) for name in names} == {("bufsrv", each) for each in public}
    assert [name for name in names if "Impl" in name] == []
