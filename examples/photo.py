"""One process decodes a photograph and exits. The daemon normalizes it. Another process maps it.

The photograph is scikit-image's `astronaut`: Eileen Collins, by NASA, in the public domain.
"""

import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from skimage import data

import bufsrv

MEAN = np.array([0.485, 0.456, 0.406])
STD = np.array([0.229, 0.224, 0.225])
SCALE = (1 / (255 * STD)).astype(np.float32)
OFFSET = (-MEAN / STD).astype(np.float32)

Sight = tuple[int, Any]  # a pointer, and the values on the host


def produce(address: str) -> None:
    photo = bufsrv.connect(address).put(data.astronaut(), "photo")
    print(f"Process {os.getpid()} put {photo}, and exits.")


def in_torch(buf: bufsrv.Buffer) -> Sight:
    tensor = buf.torch()
    return tensor.data_ptr(), tensor.cpu().numpy()


def in_jax(buf: bufsrv.Buffer) -> Sight:
    array = buf.jax()
    return array.unsafe_buffer_pointer(), np.asarray(array)


def in_numpy(buf: bufsrv.Buffer) -> Sight:
    array = buf.numpy()
    return array.ctypes.data, array


def in_cupy(buf: bufsrv.Buffer) -> Sight:
    array = buf.cupy()
    return array.data.ptr, array.get()


def in_numba(buf: bufsrv.Buffer) -> Sight:
    array = buf.numba()
    return array.__cuda_array_interface__["data"][0], array.copy_to_host()


def in_pycuda(buf: bufsrv.Buffer) -> Sight:
    importlib.import_module("pycuda.autoprimaryctx")
    array = buf.pycuda()
    return array.ptr, array.get()


def frameworks(device: str) -> Iterator[tuple[str, str, Callable[[bufsrv.Buffer], Sight]]]:
    yield from [("PyTorch", "torch", in_torch), ("JAX", "jax", in_jax)]
    if device == "cpu":
        yield "NumPy", "numpy", in_numpy
    else:
        yield from [("CuPy", "cupy", in_cupy), ("Numba", "numba", in_numba)]
        yield "PyCUDA", "pycuda", in_pycuda


def consume(address: str) -> None:
    buf = bufsrv.connect(address).get("normalized")
    print(f"Process {os.getpid()} got it at {buf.ptr:#x}:")
    fused = data.astronaut() * SCALE.astype(np.float64) + OFFSET
    expected = fused.astype(np.float32).astype(np.float16).transpose(2, 0, 1)
    for name, module, look in frameworks(buf.device):
        if importlib.util.find_spec(module) is None:
            print(f"  {name:8} is not installed")
            continue
        pointer, values = look(buf)
        if pointer != buf.ptr or not np.array_equal(values, expected):
            sys.exit(f"{name} sees something else")
        print(f"  {name:8} same pointer, right values")


def run(step: Callable[[str], None], address: str) -> None:
    process = multiprocessing.get_context("spawn").Process(target=step, args=(address,))
    process.start()
    process.join()
    if process.exitcode != 0:
        sys.exit(f"{step.__name__} failed")


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        if list(client.stats().devices) == ["cpu"]:
            print("This host has no GPU, so the demo runs on host memory.", flush=True)
        run(produce, server.address)
        planar = client.get("photo").permute(2, 0, 1)
        result = client.convert(
            planar, "float16", name="normalized", scale=SCALE, offset=OFFSET, axis=0
        )
        print(f"The daemon made {result}.", flush=True)
        run(consume, server.address)


if __name__ == "__main__":
    main()
