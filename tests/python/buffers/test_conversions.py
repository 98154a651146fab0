"""convert, copy and stack, against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import psutil
import pytest
import torch
from helpers import DTYPES, assert_same_bits, noise, numpy_dtype

import bufsrv


def is_float(name):
    return "float" in name


def round_once(values, name):
    """ml_dtypes and NumPy narrow some types through float32, which rounds twice."""
    info = ml_dtypes.finfo(numpy_dtype(name))
    exact = values.astype(np.longdouble)
    step = np.maximum(np.frexp(exact)[1] - 1, int(info.minexp)) - int(info.nmant)
    rounded = np.ldexp(np.rint(np.ldexp(exact, -step)), step)
    if name == "float8_e4m3fn":  # which has no infinity
        rounded = np.clip(rounded, -float(info.max), float(info.max))
    return rounded.astype(np.float64).astype(numpy_dtype(name))


@np.errstate(all="ignore")
def expected_cast(array, name, rounding="trunc"):
    if array.dtype.name == name or name == "bool" or "complex" in name + array.dtype.name:
        if array.dtype.name not in (name, "complex64", "complex128") and name != "bool":
            return expected_cast(array, "float32" if name == "complex64" else "float64").astype(
                name
            )
        return array.astype(numpy_dtype(name))
    if is_float(array.dtype.name):
        array = array.astype(np.float64)
    if is_float(name):
        return round_once(array, name)
    if array.dtype.kind != "f":
        return array.astype(name)
    whole = (np.trunc if rounding == "trunc" else np.rint)(array).astype(np.longdouble)
    limits = np.iinfo(name)
    return np.clip(
        np.nan_to_num(whole), np.longdouble(limits.min), np.longdouble(limits.max)
    ).astype(name)


@np.errstate(all="ignore")
def assert_same_values(actual, expected):
    """Bit for bit, NaN payloads aside."""
    if expected.dtype.kind == "c":
        assert_same_values(actual.real, expected.real)
        return assert_same_values(actual.imag, expected.imag)
    both_nan = (actual != actual) & (expected != expected)
    assert_same_bits(actual[~both_nan], expected[~both_nan])


@pytest.mark.parametrize("source", ["float16", "bfloat16"])
def test_every_16_bit_float_to_every_dtype(client, device, source):
    values = np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(source))
    buf = client.put(values, device=device)
    for target in DTYPES:
        for rounding in ("trunc", "nearest"):
            result = client.convert(buf, target, device=device, rounding=rounding)
            assert_same_values(result.numpy(), expected_cast(values, target, rounding))


@pytest.mark.parametrize("target", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_float32_narrows_as_ml_dtypes_does(client, device, target):
    values = noise(np.random.default_rng(1), (200_000,), "float32")
    values = values[np.abs(values) <= float(ml_dtypes.finfo(numpy_dtype(target)).max)]
    result = client.put(values, device=device)
    assert_same_bits(
        client.convert(result, target, device=device).numpy(), values.astype(numpy_dtype(target))
    )


def test_float32_overflows_to_e5m2_as_ml_dtypes_and_pytorch_do(client, device):
    edges = np.float32([57344, 61440, 65536, np.finfo("float32").max, np.inf])
    values = np.concatenate([edges, np.nextafter(edges, np.float32(0))])
    values = np.concatenate([values, -values, noise(np.random.default_rng(5), (9999,), "float32")])
    result = client.convert(client.put(values, device=device), "float8_e5m2", device=device).numpy()
    with np.errstate(all="ignore"):
        assert_same_values(result, values.astype(ml_dtypes.float8_e5m2))
    assert_same_values(result, bufsrv.view(torch.tensor(values).to(torch.float8_e5m2)).numpy())


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("rounding", ["trunc", "nearest"])
def test_floats_of_every_size_go_to_integers_in_any_place_of_a_row(source, rounding):
    rng = np.random.default_rng(6)
    powers = np.ldexp(1.0, np.arange(-2, 67))
    edges = np.add.outer(powers, [-1.5, -1, -0.5, 0, 0.5, 1]).astype(source).ravel()
    edges = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)])
    spread = rng.choice(powers, 5000) * rng.uniform(-2, 2, 5000)
    values = [edges, -edges, spread, [0, -0.0, np.inf, -np.inf, np.nan, -np.nan] * 9]
    values = rng.permutation(np.concatenate(values).astype(source))
    for target in (name for name in DTYPES if "int" in name):
        expected = expected_cast(values, target, rounding)
        for key in (slice(None), slice(3, 10), slice(1, 522), slice(None, None, 3)):
            out = np.ones(len(values), target)
            bufsrv.copy(values[key], out[key], rounding=rounding)
            assert_same_bits(out[key], expected[key])
            out[key] = 1
            assert (out == 1).all()


@pytest.mark.parametrize("source", [name for name in DTYPES if "int" in name or name == "bool"])
@pytest.mark.parametrize(
    "how", [{"scale": 1 / 255}, {"offset": -128}, {"scale": [2, 3], "axis": -1}]
)
def test_a_scale_or_an_offset_on_whole_numbers_needs_a_dtype(client, device, source, how):
    values = np.array([0, 1], source)
    buf = client.put(values, "x", device=device)
    for call, given in ((client.convert, buf), (client.stack, [buf, "x"])):
        with pytest.raises(bufsrv.InvalidArgument, match=f"is {source}.*name the result's dtype"):
            call(given, name="out", **how)
        assert not client.list("out")
        result = call(given, "float64", **how).numpy()
        assert (result == values * np.float64(how.get("scale", 1)) + how.get("offset", 0)).all()
        assert call(given).dtype == call(given, source, **how).dtype == source
    assert client.convert(client.convert(buf, "float16"), **how).dtype == "float16"


def random_view(rng, buf, array):
    key = tuple(slice(rng.integers(2), None, rng.choice([1, 1, 1, -1, 2])) for _ in array.shape)
    axes = rng.permutation(array.ndim)
    return buf[key].permute(axes), array[key].transpose(axes)


def test_random_layouts_and_dtype_pairs(client, device):
    for seed in range(400):
        rng = np.random.default_rng(seed)
        source = rng.choice(DTYPES)
        target = rng.choice(["complex64", "complex128", "bool"] if "complex" in source else DTYPES)
        shape = rng.choice([1, 2, 3, 5, 17, 64, 101], rng.integers(1, 4))
        whole = noise(rng, shape, source)
        src, values = random_view(rng, client.put(whole, device=device), whole)
        expected = expected_cast(values, target)
        assert_same_values(client.convert(src, target, device=device).numpy(), expected)

        # Into the middle of a larger array, flipped and broadcast along a new axis.
        canvas = noise(rng, (2, *np.add(values.shape, 2)), target)
        dst = client.put(canvas, device=device)
        key = (slice(None), *[slice(size, 0, -1) for size in values.shape])
        (client.copy if seed % 2 else bufsrv.copy)(src, dst[key])
        canvas[key] = expected
        assert_same_values(dst.numpy(), canvas)


def test_an_image_is_normalized_per_channel(client, device):
    image = noise(np.random.default_rng(2), (67, 131, 3), "uint8")
    scale, offset = np.float32([0.017, 0.018, 0.019]), [-2.125, -2.0, -1.75]
    client.put(image, "image", device=device)
    planar = client.get("image").permute(2, 0, 1)
    client.convert(planar, "float16", device=device, name="out", scale=scale, offset=offset, axis=0)
    # float64 holds the product exactly, so this rounds as one fused multiply-add does.
    fused = (image * scale.astype(np.float64) + offset).astype(np.float32)
    assert_same_bits(client.get("out").numpy(), fused.astype(np.float16).transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("values", "source", "target", "how", "expected"),
    [
        ([2.5, 3.5, -2.7, np.nan, 1e9], "float32", "int8", {}, [2, 3, -2, 0, 127]),
        ([2.5, 3.5, -2.7], "float32", "int8", {"rounding": "nearest"}, [2, 4, -3]),
        ([300, -1], "int32", "uint8", {}, [44, 255]),
        ([300, -1], "int32", "uint8", {"scale": 1}, [255, 0]),
        ([2**24 + 1], "int32", "int32", {"offset": 2}, [2**24 + 3]),
        ([np.inf, -1e9], "float32", "float8_e4m3fn", {}, [448, -448]),
        ([np.inf, -61440, 61439], "float32", "float8_e5m2", {}, [np.inf, -np.inf, 57344]),
        ([1e9], "float32", "float16", {}, [np.inf]),
        ([1 + 2**-8 + 2**-40], "float64", "bfloat16", {}, [1 + 2**-7]),
        ([2**60 + 2**36 + 1], "int64", "float32", {}, [2**60 + 2**37]),
        ([256, 0], "int32", "bool", {}, [True, False]),
        ([np.nan, -0.0], "float32", "bool", {}, [True, False]),
    ],
)
def test_the_numeric_rules(client, device, values, source, target, how, expected):
    src = client.put(np.array(values, source), device=device)
    assert client.convert(src, target, device=device, **how).numpy().tolist() == expected


def test_overlap_reads_everything_first(client, device):
    buf = client.put(np.arange(100_000), "x", device=device)
    client.copy(buf[:-1], buf[1:])
    bufsrv.copy(buf[::-1], buf)
    client.copy("x", "x", scale=2)
    assert buf.numpy().tolist() == [*range(2 * 99_998, -1, -2), 0]


def test_unaligned_elements_convert(client, device):
    raw = client.put(
        np.frombuffer(b"\0" + np.float32([1.5, 2.5]).tobytes(), np.uint8), device=device
    )
    floats = raw[1:].view("float32")
    assert client.convert(floats, "float64", device=device).numpy().tolist() == [1.5, 2.5]
    client.copy(client.put([7, 8], device=device), floats)
    assert floats.numpy().tolist() == [7, 8]


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("uint8", "float32"), ("float64", "float16")])
def test_large_arrays_cross_between_host_and_gpu(client, source, target):
    array = np.random.default_rng(3).integers(0, 200, (3001, 1999, 3)).astype(source)
    expected = array.transpose(2, 0, 1).astype(target)
    assert_same_bits(client.put(array.transpose(2, 0, 1), dtype=target).numpy(), expected)
    planar = client.put(array).permute(2, 0, 1)
    assert_same_bits(client.convert(planar, target, device="cpu").numpy(), expected)


def test_stack_takes_names_views_and_mixed_layouts(client, device):
    rng = np.random.default_rng(4)
    frames = noise(rng, (6, 40, 40, 3), "uint8")
    batch = client.put(frames, device=device)
    client.put(frames[2], "named", device=device)
    turned = client.put(frames[3].transpose(1, 0, 2), device=device).permute(1, 0, 2)
    wider = client.put(frames[4], dtype="int16", device="cpu")
    sources = [batch[0], batch[1], "named", turned, wider, batch[5]]
    result = client.stack(sources, "float32", device=device, name="all", scale=[1, 2, 4], axis=-1)
    assert_same_bits(client.get("all").numpy(), frames * np.float32([1, 2, 4]))
    assert result.name == "all"
    per_frame = client.stack(batch, "int32", device=device, offset=range(6), axis=0)
    assert (per_frame.numpy() - frames == np.arange(6).reshape(6, 1, 1, 1)).all()


def test_stack_of_more_sources_than_one_launch_takes(client, device):
    buf = client.put(np.arange(40_000), device=device)
    assert client.stack(buf[::-1], device=device).numpy().tolist() == list(range(39_999, -1, -1))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda c, a: c.copy(a, a[:, :2]), r"\(2, 3\) does not broadcast to .* \(2, 2\)"),
        (lambda c, a: c.convert(a, scale=[1, 2], axis=1), r"\(2,\).* axis 1 .* \(2, 3\)"),
        (lambda c, a: c.convert(a, offset=[1, 2, 3]), "`axis`"),
        (lambda c, a: c.convert(a, scale=[], axis=0), "at least one number"),
        (lambda c, a: c.convert(a, scale=np.ones((3, 1)), axis=1), r"\(3, 1\) is not flat"),
        (lambda c, a: c.convert(a, scale="2"), "scale must be a number"),
        (lambda c, a: c.convert(a, scale=2, axis=2), "axis 2 is out of range"),
        (lambda c, a: c.convert(a, rounding="up"), "'trunc' or 'nearest'"),
        (lambda c, a: c.convert(a, "complex64", scale=2), "complex data takes no scale"),
        (lambda c, a: c.convert(c.convert(a, "complex64"), "float32"), "imaginary"),
        (lambda c, a: c.convert(np.ones(2)), "put it first"),
        (lambda c, a: c.stack([]), "0 sources"),
        (lambda c, a: c.stack("name"), "a list"),
        (lambda c, a: c.stack([a] * 65_537), "1 to 65536"),
        (lambda c, a: c.stack([a, a[:1]]), r"source 1 has the shape \(1, 3\).* \(2, 3\)"),
        (lambda c, a: c.stack([a, a.view("int32")]), "name the result's dtype"),
        (lambda c, a: bufsrv.copy(a, np.broadcast_to(np.ones(3), (2, 3))), "read-only"),
        (
            lambda c, a: bufsrv.copy(a, np.ndarray((2, 3), float, bytearray(99), 0, (0, 8))),
            "overlap",
        ),
    ],
)
def test_a_bad_conversion_is_refused_and_changes_nothing(client, action, message):
    buf = client.put(np.arange(6, dtype=np.float32).reshape(2, 3), device="cpu")
    with pytest.raises(bufsrv.InvalidArgument, match=message):
        action(client, buf)
    assert buf.numpy().ravel().tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["uint8", "float32"])
def test_pinned_memory_crosses_both_ways(target):
    host = torch.randint(0, 256, (4099, 9001), dtype=torch.uint8).pin_memory()
    gpu = torch.empty((9001, 4099), dtype=getattr(torch, target), device="cuda")
    back = torch.zeros_like(host).pin_memory()
    bufsrv.copy(host.T, gpu)
    bufsrv.copy(gpu.T, back)
    assert torch.equal(gpu.cpu(), host.T.to(gpu.dtype))
    assert torch.equal(back, host)


@pytest.mark.skipif(psutil.virtual_memory().available < 12 << 30, reason="needs 12 GiB of RAM")
def test_more_than_2_to_the_32_elements(serve, device):
    _, client = serve(memory_limit="6GiB")
    rows, columns = 65_539, 65_537
    line = noise(np.random.default_rng(5), (columns,), "uint8")
    buf = client.empty((rows, columns), "uint8", device)
    client.copy(client.put(line, device=device), buf)
    bufsrv.copy(buf[-2:], buf[-2:], scale=0, offset=9)
    assert (buf[:-2:4099].numpy() == line).all()
    assert (buf[-3].numpy() == line).all()
    assert (buf.reshape(-1)[-2 * columns :].numpy() == 9).all()


@pytest.mark.parametrize("shift", [0, 1, 20])
@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
def test_large_results_on_the_host_are_whole_at_any_alignment(dtype, shift):
    """These are stored past the caches, a line at a time."""
    values = noise(np.random.default_rng(0), (3, 1100, 3001), "uint8")
    scale = np.array([1, 0.5, 0.25]).reshape(3, 1, 1)
    for source in (values, values[:, 7:, 13:2900]):
        nbytes = source.size * np.dtype(dtype).itemsize
        memory = np.full(nbytes + 128, 7, np.uint8)
        out = memory[shift : shift + nbytes].view(dtype).reshape(source.shape)
        bufsrv.copy(source, out)
        assert np.array_equal(out, source)
        bufsrv.copy(source, out, scale=scale.ravel(), axis=0)
        assert np.array_equal(out, (source * scale).astype(dtype))
        assert set(memory[:shift]) | set(memory[shift + nbytes :]) == {7}


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [171, 1080, 2730])
def test_frames_in_pageable_memory_reach_the_gpu_whole(client, rows):
    """From 1 to 16 MiB, helpers stage them in pieces."""
    values = noise(np.random.default_rng(rows), (rows, 2048, 3), "uint8")
    for source in (values, values[::-1, 1:], values.transpose(2, 0, 1), values.astype("int16")):
        for dtype in ("uint8", "float32"):
            result = client.put(source, dtype=dtype, device="cuda")
            assert np.array_equal(result.numpy(), source)
