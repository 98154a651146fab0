"""Resizes beside PyTorch's and Pillow's, which vouch for the other tests' reference too."""

import numpy as np
import pytest
import torch
from arrays import pixels
from PIL import Image
from reference import TOLERANCE, placement, resized

PILLOW = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


def with_torch(batch, size, filter, antialias=False):
    planar = torch.from_numpy(batch).permute(0, 3, 1, 2).float().contiguous()
    mode = "nearest-exact" if filter == "nearest" else filter
    return torch.nn.functional.interpolate(planar, size, mode=mode, antialias=antialias).numpy()


def with_pillow(image, size, filter, box=None):
    """In Pillow's float mode: its 8-bit mode rounds and clamps between its two passes."""
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in image.transpose(2, 0, 1)]
    return np.stack([plane.resize(size[::-1], PILLOW[filter], box) for plane in planes])


def sides(rng, limit):
    return tuple(rng.integers(2, limit, 2).tolist())


def test_whole_images_are_pytorchs(memory, rng, filtering):
    for _ in range(12):
        batch, size = pixels(rng, (2, *sides(rng, 150), 3)), sides(rng, 100)
        expected = with_torch(batch, size, **filtering)
        if filtering["filter"] != "nearest":
            np.testing.assert_allclose(resized(batch, size, **filtering), expected, 0, 0.02)
        actual = memory.resize(memory.put(batch), expected.shape, **filtering)
        np.testing.assert_allclose(actual, expected, 0, TOLERANCE, err_msg=f"{batch.shape} {size}")


@pytest.mark.parametrize("filter", PILLOW)
def test_boxes_are_pillows(memory, rng, filter):
    for _ in range(6):
        image, size = pixels(rng, (*sides(rng, 150), 3)), sides(rng, 60)
        corners = np.sort(rng.random((5, 2, 2)), 1) * image.shape[1::-1]
        boxes = corners.reshape(5, 4).astype(np.float32).tolist()
        expected = np.stack([with_pillow(image, size, filter, box) for box in boxes])
        how = {"filter": filter, "boxes": boxes, "sources": [0] * 5}
        np.testing.assert_allclose(resized([image], size, **how), expected, 0, 0.02)
        actual = memory.resize(memory.put(image), expected.shape, **how)
        np.testing.assert_allclose(actual, expected, 0, TOLERANCE)


@pytest.mark.parametrize(
    ("fit", "source", "target", "scaled", "corner"),
    [
        ("contain", (108, 192), (64, 64), (36, 64), (14, 0)),
        ("contain", (30, 20), (10, 10), (10, 7), (0, 1)),  # The odd pixel is at the right.
        ("contain", (10, 40), (10, 10), (3, 10), (3, 0)),  # A half goes up.
        ("contain", (2, 200), (8, 8), (1, 8), (3, 0)),  # No side is less than 1.
        ("contain", (4, 6), (30, 30), (20, 30), (5, 0)),
        ("cover", (30, 45), (10, 10), (10, 15), (0, -2)),
        ("cover", (50, 40), (10, 10), (13, 10), (-1, 0)),
        ("cover", (4, 6), (30, 20), (30, 45), (0, -12)),
    ],
)
def test_a_fit_is_a_resize_then_a_pad_or_a_crop(memory, rng, fit, source, target, scaled, corner):
    assert placement(fit, source, target) == list(zip(scaled, corner, strict=True))
    image = pixels(rng, (*source, 3))
    canvas = np.full((3, 200, 200), 114.0)
    top, left = 50 + corner[0], 50 + corner[1]
    canvas[:, top:, left:][:, : scaled[0], : scaled[1]] = with_pillow(image, scaled, "bilinear")
    expected = canvas[None, :, 50 : 50 + target[0], 50 : 50 + target[1]]
    np.testing.assert_allclose(resized([image], target, fit=fit, fill=114), expected, 0, 0.02)
    actual = memory.resize(memory.put(image), expected.shape, fit=fit, fill=114)
    np.testing.assert_allclose(actual, expected, 0, TOLERANCE)
