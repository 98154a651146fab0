"""The values of a resize, for every kind of image, layout and option."""

import itertools

import numpy as np
import pytest
from arrays import LAYOUTS, WHITE, Memory, assert_resized, on, pick, pixels
from helpers import DTYPES, EFFORT
from reference import FILTERS

REAL_DTYPES = [name for name in DTYPES if name != "bool" and "complex" not in name]
LONGEST = 1 << 20


def random_side(rng):
    return int(pick(rng, [rng.integers(1, 6), rng.integers(6, 140), 16 * rng.integers(1, 12)]))


def random_options(rng, channels, white):
    def numbers(low, high):
        return rng.uniform(low, high, pick(rng, [None, channels])) * np.ones(())

    how = pick(rng, FILTERS) | {"fit": pick(rng, ["stretch", "contain", "cover"])}
    how["fill"] = numbers(0, white).tolist()
    if rng.random() < 0.6 or white > 255:  # float16 cannot hold all of uint16
        how["scale"] = (numbers(20, 300) / white * pick(rng, [1, 1, -1])).tolist()
    if rng.random() < 0.6:
        how["offset"] = numbers(-50, 50).tolist()
    return how


def random_boxes(rng, sizes):
    """Some reach over an edge, and some have whole numbers."""
    with_sources = rng.random() < 0.7
    sources = rng.integers(0, len(sizes), rng.integers(1, 7)) if with_sources else range(len(sizes))
    corners = np.sort(rng.uniform(-0.15, 1.15, (len(sources), 2, 2)), 1)
    boxes = (corners * np.array(sizes)[sources, None, ::-1]).reshape(-1, 4)
    how = {"boxes": pick(rng, [boxes, boxes.round()]).astype(pick(rng, ["float32", "float64"]))}
    if with_sources:
        how["sources"] = sources.astype(pick(rng, ["int64", "int32", "int16", "uint8"]))
    return how


def place_nv12(rng, memory, data, layout):
    """One array, or a pair in either of its forms."""
    if rng.random() < 0.5:
        return memory.put(data, layout)
    luma, chroma = np.split(data, [data.shape[-2] * 2 // 3], -2)
    if rng.random() < 0.5:
        chroma = chroma.reshape(*chroma.shape[:-1], -1, 2)
    return memory.put(luma, layout), memory.put(chroma, pick(rng, [layout, *LAYOUTS]))


def check_random_case(rng, memory, nv12):
    dtype = "uint8" if nv12 else pick(rng, ["uint8", "uint8", *WHITE])
    channels = 3 if nv12 else pick(rng, [1, 3, 3, 4])
    how = random_options(rng, channels, WHITE[dtype])
    if nv12:
        how |= {"format": "nv12", "matrix": pick(rng, ["bt601", "bt709"])}
        how["full_range"] = pick(rng, [False, True])
    elif channels > 1:
        how["format"] = pick(rng, ["rgb", "bgr"])

    images, placed, sizes, layouts = [], [], [], []
    for _ in range(pick(rng, [1, 1, 2, 4])):
        height, width = (random_side(rng) for _ in range(2))
        if nv12:
            height, width = height + height % 2, width + width % 2
        count = pick(rng, [None, None, 1, 3])
        shape = (height * 3 // 2, width) if nv12 else (height, width, channels)
        data = pixels(rng, (count, *shape) if count else shape, dtype)
        images += list(data) if count else [data]
        sizes += [(height, width)] * (count or 1)
        layouts.append(pick(rng, ["dense", "dense", *LAYOUTS]))
        if nv12:
            placed.append(place_nv12(rng, memory, data, layouts[-1]))
        elif channels == 1 and not count and rng.random() < 0.5:
            placed.append(memory.put(data[..., 0], layouts[-1]))
        else:
            placed.append(memory.put(data, layouts[-1]))
    if len(placed) == 1 and rng.random() < 0.5:
        placed = placed[0]

    if rng.random() < 0.4:
        how |= random_boxes(rng, sizes)
    given = dict(how)
    for key in ("boxes", "sources"):
        if key in how:
            forms = [how[key], how[key].tolist(), memory.put(how[key], pick(rng, LAYOUTS))]
            given[key] = pick(rng, forms)

    shape = (len(how.get("boxes", images)), channels, random_side(rng), random_side(rng))
    target = pick(rng, ["float32", "float32", "float16", "float16", "bfloat16", "uint8", "int16"])
    layout = pick(rng, ["dense", "dense", *LAYOUTS])
    actual = memory.resize(placed, shape, target, layout, **given)
    assert_resized(actual, images, target, f"{layouts} to {layout}", **how)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format", ["rgb", "nv12"])
def test_random_sizes_strides_and_options(memory, format, seed):
    rng = np.random.default_rng([seed, memory.client is None])
    for _ in range(int((50 if format == "rgb" else 25) * EFFORT)):
        check_random_case(rng, memory, format == "nv12")


@pytest.mark.parametrize(
    ("shape", "size", "how"),
    [
        ((2, 1620, 1920), (640, 640), {"format": "nv12", "fit": "contain", "antialias": False}),
        ((1, 1080, 1280), (224, 224), {"format": "nv12", "fit": "cover"}),
        ((2, 1080, 1920, 3), (224, 224), {}),
        ((9, 375, 500, 3), (224, 224), {"filter": "bicubic"}),
        ((2, 720, 1280, 3), (640, 640), {"antialias": False}),
        ((1, 719, 1279, 4), (299, 301), {"filter": "bicubic", "antialias": False}),
        ((1, 2160, 3840, 1), (32, 32), {}),
        ((2, 120, 160, 3), (720, 1280), {"filter": "bicubic"}),
    ],
)
def test_the_sizes_that_cameras_and_models_have(device, rng, shape, size, how):
    memory, batch = Memory(device), pixels(rng, shape)
    channels = 3 if len(shape) == 3 else shape[3]
    how = how | {"scale": 1 / 58, "offset": -2, "fill": 114}
    actual = memory.resize(memory.put(batch), (len(batch), channels, *size), "float16", **how)
    assert_resized(actual, batch, "float16", **how)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_dtype_and_layout_of_the_result(device, rng, layout):
    memory, batch = Memory(device), pixels(rng, (2, 21, 30, 3))
    images, how = memory.put(batch), {"scale": 1.5, "offset": -40, "fit": "contain", "fill": 9}
    for dtype in REAL_DTYPES:
        actual = memory.resize(images, (2, 3, 17, 16), dtype, layout, **how)
        assert_resized(actual, batch, dtype, **how)


def test_an_integer_result_is_rounded_to_nearest_and_saturates(memory):
    image = np.array([[-1e9, -0.6, 0.4, 0.6, 1.4, 254.6, 300, 1e9]], np.float32)
    result = memory.resize(memory.put(image), (1, 1, 1, 8), "uint8", filter="nearest")
    assert result.ravel().tolist() == [0, 0, 0, 1, 1, 255, 255, 255]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nearest_gives_bytes_the_values_that_it_gives_wider_pixels(rng, dtype, layout):
    """On the CPU, bytes go through a table, and rows that repeat are copied."""
    memory = Memory("cpu")
    for channels, width, source, scales in itertools.product(
        [1, 3, 4], [1, 9, 131, 700], ["dense", "permuted", "flipped", "padded"], [False, True]
    ):
        image, shape = pixels(rng, (5, 300, channels)), (1, channels, 12, width)
        how = {"filter": "nearest", "fit": pick(rng, ["stretch", "stretch", "contain", "cover"])}
        how["format"] = pick(rng, ["rgb", "bgr"]) if channels > 1 else "rgb"
        if scales:
            how |= {"scale": [0.5, 1.25, -0.75, 2][:channels], "offset": 3}
        actual, expected = (
            memory.resize(memory.put(each, source), shape, dtype, layout, **how)
            for each in (image, image.astype(np.uint16))
        )
        np.testing.assert_array_equal(actual, expected, f"{shape} {source} {how}")


def test_a_float_result_keeps_bicubics_overshoot(memory):
    edge = memory.put(np.array([[0, 0, 0, 255, 255, 255]], np.uint8))
    result = memory.resize(edge, (1, 1, 1, 24), filter="bicubic")
    assert result.min() < -10
    assert result.max() > 265


def test_nv12_is_clamped_before_it_is_resized_and_is_not_rounded(memory):
    image = memory.put(np.array([[0, 255], [0, 255], [128, 128]], np.uint8))
    result = memory.resize(image, (1, 3, 1, 1), format="nv12")
    np.testing.assert_allclose(result, 127.5, 0, 0.25)  # Without the clamp, it would be 129.8.
    image = memory.put(np.array([[19, 19], [19, 19], [128, 128]], np.uint8))
    result = memory.resize(image, (1, 3, 2, 2), format="nv12")
    np.testing.assert_allclose(result, 3 * 255 / 219, 0, 0.25)


@pytest.mark.parametrize(
    ("source", "size"),
    [
        ((1, 1), (1, 1)),
        ((1, 1), (33, 70)),
        ((37, 53), (1, 1)),
        ((1, 90), (90, 1)),
        ((1000, 1000), (1, 1)),
        ((5, 4000), (7, 4)),
        ((3000, 6), (3, 9)),
        ((2, 3), (2, 3000)),
    ],
)
def test_extreme_ratios(device, rng, filtering, source, size):
    # The mean of noise is much the same whatever the weights, so the noise lies on a slope.
    slope = np.add.outer(*(np.linspace(0, 96, side) for side in source)).astype(np.uint8)
    memory, image = Memory(device), pixels(rng, (*source, 3)) // 4 + slope[..., None]
    actual = memory.resize(memory.put(image), (1, 3, *size), **filtering)
    assert_resized(actual, [image], **filtering)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_longest_side(device, rng, axis):
    memory, shape = Memory(device), np.roll([LONGEST, 1], axis).tolist()
    long = np.linspace(0, 255, LONGEST).astype(np.uint8).reshape(shape)
    short = pixels(rng, np.roll([3, 1], axis))
    assert_resized(memory.resize(memory.put(long), (1, 1, *short.shape)), [long])
    assert_resized(memory.resize(memory.put(short), (1, 1, *shape)), [short])


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_pixel_with_no_weight_spreads_no_nan(device, rng, filtering, dtype):
    memory, image = Memory(device), pixels(rng, (20, 24, 3), dtype)
    image[7, 9, 1], image[0, 0, 0], image[19, 23, 2] = np.nan, np.inf, np.nan
    actual = memory.resize(memory.put(image), (1, 3, 20, 24), **filtering)
    np.testing.assert_allclose(actual[0], image.transpose(2, 0, 1), 0, WHITE[dtype] / 510)


def test_more_images_than_a_grid_has_rows(device, rng):
    memory, batch = Memory(device), pixels(rng, (70_000, 2, 2, 1))
    actual = memory.resize(memory.put(batch), (70_000, 1, 1, 1))
    np.testing.assert_allclose(actual.ravel(), batch.mean((1, 2, 3)), 0, 0.5)


def test_an_image_may_be_a_broadcast(device, rng):
    row = pixels(rng, (1, 1, 40, 1))
    images = on(device, row).expand(2, 30, 40, 3)
    actual = Memory(device).resize(images, (2, 3, 11, 13))
    assert_resized(actual, np.broadcast_to(row, (2, 30, 40, 3)))
