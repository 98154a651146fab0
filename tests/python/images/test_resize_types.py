"""What mypy makes of a user's resizes."""

import subprocess
import sys

import pytest

PROGRAM = """
from typing import assert_type

import numpy

import bufsrv

client = bufsrv.connect()
image = client.empty((6, 4), "uint8")
out = numpy.zeros((1, 3, 2, 2), numpy.float32)

bufsrv.resize([(image, image)], out, format="nv12", fit="contain", fill=[1, 2, 3], scale=1 / 255)
bufsrv.resize(image, out, boxes=[[0, 0, 1, 1]], sources=numpy.zeros(1, int), stream=0)
assert_type(client.resize(image, (2, 2), "float16", filter="bicubic"), bufsrv.Buffer)
assert_type(client.resize([image, "x"], (2, 2), numpy.uint8, readonly=True), bufsrv.Buffer)
client.resize([(image, "uv")], (2, 2), "uint8", format="nv12", matrix="bt601")
bufsrv.resize(image, out, filter="lanczos")  # type: ignore[arg-type]
client.resize(image, (2, 2), "uint8", fit="pad")  # type: ignore[arg-type]
bufsrv.resize(image, out, anti_alias=False)  # type: ignore[call-arg]
"""
SETTINGS = """
[mypy]
warn_unused_ignores = true
[mypy-torch.*,jax.*,cupy.*]
follow_imports = skip
follow_imports_for_stubs = true
"""


def test_the_options_are_typed(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    command = [sys.executable, "-m", "mypy", "program.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
