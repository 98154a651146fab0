"""Boxes and sources, whose values come from a model and may be anything."""

import itertools

import numpy as np
import pytest
import torch
from arrays import assert_resized, on, pixels

import bufsrv

NAN, INF = float("nan"), float("inf")
FILL = [10, 20, 30]


def scene(rng, format):
    shapes = [(30, 32), (9, 50)] if format == "nv12" else [(20, 32, 3), (7, 49, 3)]
    return [pixels(rng, shape) for shape in shapes]


def assert_filled(result):
    assert (result == np.reshape(FILL, (3, 1, 1))).all()


def test_a_box_is_clipped_to_its_image(memory, rng):
    image = memory.put(pixels(rng, (20, 32, 3)))
    boxes = [[0, 0, 32, 20], [-5, -0.5, 40, 21], [-3e38, -3e38, 3e38, 3e38]]
    result = memory.resize(image, (3, 3, 9, 9), boxes=boxes, sources=[0, 0, 0], fit="contain")
    assert (result == result[0]).all()


def test_the_filter_sees_the_pixels_just_outside_a_box(memory):
    image = np.full((12, 12), 200, np.uint8)
    image[4:8, 4:8] = 0
    result = memory.resize(memory.put(image), (1, 1, 1, 1), boxes=[[4, 4, 8, 8]])
    assert result.item() == pytest.approx(200 * (1 - 0.75**2), abs=0.5)


@pytest.mark.parametrize("fit", ["stretch", "contain", "cover"])
def test_a_box_that_is_empty_or_not_finite_gives_fill(memory, rng, fit):
    boxes = [[3, 3, 3, 9], [3, 3, 9, 3], [9, 3, 3, 9], [9, 9, 3, 3], [-9, -9, 0, 0], [32, 0, 40, 9]]
    for place, value in itertools.product(range(4), [NAN, INF, -INF]):
        boxes.append([1, 1, 9, 9])
        boxes[-1][place] = value
    boxes.append([0, 0, 1e300, 9])  # which is infinite as a float32
    how = {"boxes": memory.put(np.array(boxes)), "sources": [0] * len(boxes), "fit": fit}
    image = memory.put(pixels(rng, (20, 32, 3)))
    assert_filled(memory.resize(image, (len(boxes), 3, 5, 6), fill=FILL, **how))


@pytest.mark.parametrize(
    "dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
def test_a_source_that_is_no_image_gives_fill(memory, rng, dtype):
    kind, images = np.iinfo(dtype), scene(rng, "rgb")
    # Some of these would name an image if they were cut to fewer bits.
    wrong = [2, kind.max, -1, -2, -128, 256, 65537, 1 << 31, 1 << 32, -(1 << 32), -(1 << 63)]
    sources = np.array([1, *(each for each in wrong if kind.min <= each <= kind.max)], dtype)
    how = {"boxes": [[1, 1, 6, 6]] * len(sources), "fill": FILL}
    placed, shape = [memory.put(image) for image in images], (len(sources), 3, 4, 4)
    result = memory.resize(placed, shape, sources=memory.put(sources), **how)
    assert_resized(result, images, sources=sources, **how)
    assert_filled(result[1:])


@pytest.mark.parametrize("format", ["rgb", "nv12"])
def test_no_box_reads_outside_its_image(memory, rng, filtering, format):
    """The images are grey, and the bytes around them are not."""
    odd = [NAN, INF, -INF, 3.4e38, -3.4e38, 2.0**31, -(2.0**31), 2.0**24, 2.0**63, -1, -0.0, -1e-45]
    near = [0, 1e-45, 1e-38, 1e-20, 1e-6, 0.5, 1, 1.0000001, 5.999999, 6, 7, 19.999998, 20, 32, 49]
    boxes = rng.choice(odd + near * 3, (1500, 4)).astype(np.float32)
    boxes[:100] = rng.integers(0, 1 << 32, (100, 4), np.uint32).view(np.float32)
    how = {"boxes": memory.put(boxes), "sources": memory.put(rng.integers(-1, 3, len(boxes)))}
    images = [memory.put(np.full_like(image, 128), "cropped") for image in scene(rng, format)]
    how |= filtering | {"format": format, "full_range": True, "fill": 128}
    for fit in ("stretch", "contain", "cover"):
        result = memory.resize(images, (len(boxes), 3, 5, 8), fit=fit, **how)
        wrong = ~(abs(result - 128) <= 0.5).all((1, 2, 3))
        assert not wrong.any(), f"{fit}: {boxes[wrong][:5].tolist()}"


def test_a_box_far_smaller_than_a_pixel_gives_the_value_there(memory, rng, filtering):
    images = scene(rng, "rgb")
    boxes = [[0, 0, 1e-6, 1e-6], [5.25, 3.25, 5.2501, 3.2501], [31.9999, 19.9999, 32, 20]]
    how = filtering | {"boxes": boxes, "sources": [0, 1, 0]}
    result = memory.resize([memory.put(image) for image in images], (3, 3, 4, 5), **how)
    assert_resized(result, images, **how)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32", "int64", "uint8"])
def test_boxes_may_be_columns_of_a_models_output(memory, rng, dtype):
    images, boxes = scene(rng, "rgb"), [[1, 2, 30, 6], [4, 0, 9, 17]]
    found = on(memory.device, [[*box, 99, 0] for box in boxes]).to(getattr(torch, dtype))
    placed = [memory.put(image) for image in images]
    assert_resized(memory.resize(placed, (2, 3, 8, 8), boxes=found[:, :4]), images, boxes=boxes)


def test_no_boxes_give_an_empty_result(memory, rng):
    image = memory.put(pixels(rng, (8, 8, 3)))
    boxes, sources = np.zeros((0, 4), np.float32), np.zeros(0, np.int64)
    for how in (
        {"boxes": on(memory.device, boxes), "sources": on(memory.device, sources)},
        {"boxes": boxes, "sources": sources},
        {"boxes": [], "sources": []},
    ):
        if memory.client:
            assert memory.client.resize(image, (4, 4), "float32", **how).shape == (0, 3, 4, 4)
        else:
            bufsrv.resize(image, torch.empty(0, 3, 4, 4, device=memory.device), **how)
