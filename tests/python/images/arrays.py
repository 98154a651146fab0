"""Arrays of any strides on any device, and the comparison of a result with the reference."""

import math

import ml_dtypes
import numpy as np
import torch
from helpers import numpy_dtype
from reference import TOLERANCE, resized

import bufsrv

GUARD = 0xFF  # As a float it is NaN, so a stray read shows as well as a stray write.
LAYOUTS = ["dense", "permuted", "flipped", "stepped", "cropped", "pitched", "unaligned", "padded"]
WHITE = {"uint8": 255, "uint16": 65535, "float16": 1, "float32": 255}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def pixels(rng, shape, dtype="uint8"):
    if dtype.startswith("uint"):
        return rng.integers(0, WHITE[dtype] + 1, shape, dtype)
    return (rng.random(shape) * WHITE[dtype]).astype(dtype)


def on(device, array):
    return torch.from_numpy(np.array(array, order="C")).to(device)


def values(array):
    array = bufsrv.view(array)
    result = np.empty(array.shape)
    bufsrv.copy(array, result)
    return result


class Memory:
    """Makes arrays among guard bytes: the caller's own, or with a client, Buffers."""

    def __init__(self, device, client=None):
        self.device, self.client = device, client

    def empty(self, shape, dtype, layout="dense", order=None):
        """Returns an array, and all the bytes around and in it.

        `order` lists the axes as "permuted" has them in memory, the outermost first.
        """
        rank = len(shape)
        if layout != "permuted":
            order = range(rank)
        elif order is None:
            order = [*range(rank - 3), rank - 1, *range(max(rank - 3, 0), rank - 1)]  # planar
        outer, index = [shape[axis] for axis in order], [slice(None)] * rank
        for axis, size in enumerate(outer):
            if layout == "flipped":
                index[axis] = slice(None, None, -1 if (axis + sum(shape)) % 3 else 1)
            elif layout == "stepped" and axis >= rank - 2:
                outer[axis], index[axis] = 2 * size, slice(None, None, 2)
            elif layout == "cropped" and (axis < rank - 1 or size > 4):
                outer[axis], index[axis] = size + 3, slice(1, size + 1)
            elif layout == "pitched" and axis == rank - (1 if shape[-1] > 4 else 2):
                outer[axis], index[axis] = -(-size // 64) * 64, slice(size)
            elif layout == "padded" and axis == rank - 1:  # as the RGB of RGBA
                outer[axis], index[axis] = size + 1, slice(size)
        start = 256 + (layout == "unaligned")
        end = start + math.prod(outer) * numpy_dtype(dtype).itemsize
        raw = torch.full((end + 256,), GUARD, dtype=torch.uint8, device=self.device)
        raw = self.client.put(raw, device=self.device) if self.client else bufsrv.view(raw)
        array = raw[start:end].view(dtype).reshape(*outer)[tuple(index)]
        return array.permute(*np.argsort(order).tolist()), raw

    def put(self, data, layout="dense"):
        array, _ = self.empty(data.shape, data.dtype.name, layout)
        bufsrv.copy(data, array)
        return array

    def resize(self, images, shape, dtype="float32", layout="dense", **how):
        """Resizes in the daemon if there is a client, or else here, and checks the guard bytes."""
        if self.client:
            result = self.client.resize(images, shape[2:], dtype, device=self.device, **how)
            assert (result.shape, result.device) == (tuple(shape), self.device)
            return values(result)
        out, raw = self.empty(shape, dtype, layout, order=[0, 2, 3, 1])
        bufsrv.resize(images, out, **how)
        result = values(out)
        guard = np.full(numpy_dtype(dtype).itemsize, GUARD, np.uint8)
        bufsrv.copy(bufsrv.view(guard).view(dtype), out)
        assert (raw.numpy() == GUARD).all(), "it wrote outside the result"
        return result


def assert_resized(actual, images, dtype="float32", note="", **how):
    """Compares a result that was stored as `dtype` with the reference's, for NumPy `images`."""
    # Where a sample falls on the edge between two pixels, float32 may take either as the nearest.
    edge = 1e-6 * max(max(image.shape) for image in images)
    nudges = [(y, x) for y in (-edge, edge) for x in (-edge, edge)]
    errors = []
    for nudge in nudges if how.get("filter") == "nearest" else [(0, 0)]:
        expected = resized(images, actual.shape[2:], nudge=nudge, **how)
        assert actual.shape == expected.shape, note
        if "int" in dtype:
            expected, rounding = expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), 0.5
        else:
            kind = ml_dtypes.finfo(numpy_dtype(dtype))
            rounding = abs(expected) * float(kind.eps) + float(kind.smallest_subnormal)
        errors.append(abs(actual - expected) - rounding)
    level = WHITE[images[0].dtype.name] / 255 * abs(np.reshape(how.get("scale", 1), (-1, 1, 1)))
    error = np.min(errors, 0) / level
    worst = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
    assert error[worst] <= TOLERANCE, (
        f"{actual[worst]} for {expected[worst]} at {worst}; {(~(error <= TOLERANCE)).sum()} wrong"
        f" in {dtype} {actual.shape}, from {images[0].dtype}"
        f" {[image.shape for image in images[:8]]}; {note} {how}"
    )
