"""What mypy makes of a user's program."""

import subprocess
import sys

import pytest

PROGRAM = """
from typing import Any, assert_type

import numpy
import torch
from numpy.typing import NDArray

import bufsrv
import bufsrv.torch
from bufsrv import Buffer, Bundle

client = bufsrv.connect()
array: NDArray[numpy.float32] = numpy.zeros(3, numpy.float32)

assert_type(client.put(array), Buffer)
assert_type(client.put(torch.zeros(3), "x"), Buffer)
assert_type(client.put([[1.0]]), Buffer)
assert_type(client.put({"a": array}), Bundle)
assert_type(client.put(bufsrv.pack(1)), Bundle)
assert_type(client.empty((2, 3), "float32"), Buffer)
assert_type(client.zeros(3, torch.int8, "cpu"), Buffer)
assert_type(client.empty({"a": ((2,), "int8")}), Bundle)
assert_type(client.get_or_put("x", lambda: bufsrv.pack(1)), Bundle)
assert_type(client.get_or_put("x", lambda: array), Buffer)
assert_type(client.load("a.npy", "x"), Buffer | Bundle)
assert_type(client.put(array)[0].torch(), torch.Tensor)
assert_type(client.put(array).numpy(), NDArray[Any])
assert_type(client.put({"a": array}).torch(), dict[str, torch.Tensor])
assert_type(bufsrv.wait([client.reader("c")]), list[bufsrv.Reader])

dataset = torch.utils.data.TensorDataset(torch.zeros(3))
loader = bufsrv.torch.DataLoader(dataset, batch_size=2, num_workers=2, device="cuda")
stock: torch.utils.data.DataLoader[tuple[torch.Tensor, ...]] = loader
bufsrv.torch.DataLoader(dataset, num_worker=2)  # type: ignore[call-arg]
client.get_or_put("x", lambda: array, devise="cpu")  # type: ignore[call-overload]
"""
# Reading all of PyTorch would take most of a minute.
RESIZING = """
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
[mypy-torch,torch._C,torch._C._VariableFunctions,torch._tensor,torch.utils,torch.utils.data.*]
follow_imports = normal
"""


def test_the_arguments_decide_the_types(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "resizing.py").write_text(RESIZING)
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    command = [sys.executable, "-m", "mypy", "program.py", "resizing.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
