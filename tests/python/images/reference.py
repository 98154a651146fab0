"""What a resize should give, in float64 NumPy. test_reference.py holds it to PyTorch and Pillow."""

import math
from fractions import Fraction

import numpy as np

FILTERS = [
    {"filter": "nearest"},
    {"filter": "bilinear", "antialias": False},
    {"filter": "bilinear", "antialias": True},
    {"filter": "bicubic", "antialias": False},
    {"filter": "bicubic", "antialias": True},
]
TOLERANCE = 0.5  # on a scale of 255
LUMA = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}  # the shares of red and blue


def filter_name(how):
    return how["filter"] + ("-antialiased" if how.get("antialias") else "")


def nv12_to_rgb(image, matrix="bt709", full_range=False):
    height = len(image) * 2 // 3
    luma = image[:height].astype(float)
    chroma = image[height:].reshape(height // 2, -1, 2).repeat(2, 0).repeat(2, 1) - 128.0
    if not full_range:
        luma, chroma = (luma - 16) * 255 / 219, chroma * 255 / 224
    red_share, blue_share = LUMA[matrix]
    red = luma + 2 * (1 - red_share) * chroma[..., 1]
    blue = luma + 2 * (1 - blue_share) * chroma[..., 0]
    green = (luma - red_share * red - blue_share * blue) / (1 - red_share - blue_share)
    return np.stack([red, green, blue], -1).clip(0, 255)


def placement(fit, source, target):
    """For each axis, the scaled size, and where that starts in the result."""
    if fit == "stretch":
        return [(size, 0) for size in target]
    ratios = [Fraction(to) / Fraction(size) for size, to in zip(source, target, strict=True)]
    factor = min(ratios) if fit == "contain" else max(ratios)
    scaled = [max(1, math.floor(Fraction(size) * factor + Fraction(1, 2))) for size in source]
    return [
        (size, (to - size) // 2 if fit == "contain" else -((size - to) // 2))
        for size, to in zip(scaled, target, strict=True)
    ]


def _kernel(distance, filter, antialias):
    x = np.abs(distance)
    if filter == "bilinear":
        return np.maximum(1 - x, 0)
    a = -0.5 if antialias else -0.75
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _weights(length, centres, step, filter, antialias):
    """A row for each centre, with the weight of each of an axis's `length` pixels."""
    if antialias and filter != "nearest":
        weights = _kernel((np.arange(length) + 0.5 - centres[:, None]) / max(step, 1), filter, True)
        return weights / weights.sum(1, keepdims=True)
    weights, rows = np.zeros((len(centres), length)), np.arange(len(centres))
    if filter == "nearest":
        weights[rows, centres.astype(int).clip(0, length - 1)] = 1
        return weights
    for tap in range(-1, 3):
        index = np.floor(centres - 0.5).astype(int) + tap
        weights[rows, index.clip(0, length - 1)] += _kernel(index + 0.5 - centres, filter, False)
    return weights


def _resize_one(image, box, result, fit, filter, antialias, nudge):
    lengths = image.shape[:2]
    starts, ends = np.clip(box[1::-1], 0, lengths), np.clip(box[:1:-1], 0, lengths)
    if not np.isfinite(box).all() or (ends <= starts).any():
        return
    weights, places = [], []
    for axis, (scaled, first) in enumerate(placement(fit, ends - starts, result.shape[1:])):
        place = slice(max(first, 0), min(first + scaled, result.shape[1 + axis]))
        step = (ends[axis] - starts[axis]) / scaled
        centres = starts[axis] + (np.arange(place.start, place.stop) + (0.5 - first)) * step
        weights.append(_weights(lengths[axis], centres + nudge[axis], step, filter, antialias))
        places.append(place)
    result[:, places[0], places[1]] = weights[0] @ image.transpose(2, 0, 1) @ weights[1].T


def resized(
    images,
    size,
    *,
    format="rgb",
    filter="bilinear",
    antialias=True,
    fit="stretch",
    fill=0,
    boxes=None,
    sources=None,
    matrix="bt709",
    full_range=False,
    scale=1,
    offset=0,
    nudge=(0, 0),
):
    """`images` is a sequence of single images. `nudge` moves every sample down and right."""
    if format == "nv12":
        images = [nv12_to_rgb(image, matrix, full_range) for image in images]
    images = [np.atleast_3d(image).astype(float) for image in images]
    channels = images[0].shape[2]
    if format == "bgr":
        images = [image[..., [2, 1, 0, 3][:channels]] for image in images]
    if boxes is None:
        boxes = [(0, 0, image.shape[1], image.shape[0]) for image in images]
    with np.errstate(over="ignore", invalid="ignore"):
        boxes = np.asarray(boxes).astype(np.float32).astype(float)
    result = np.zeros((len(boxes), channels, *size)) + np.reshape(fill, (-1, 1, 1))
    for index, source in enumerate(range(len(boxes)) if sources is None else map(int, sources)):
        if 0 <= source < len(images):
            _resize_one(images[source], boxes[index], result[index], fit, filter, antialias, nudge)
    return result * np.reshape(scale, (-1, 1, 1)) + np.reshape(offset, (-1, 1, 1))
