"""What a resize refuses, and that it names the shapes."""

from pathlib import Path

import numpy as np
import pytest
import torch

import bufsrv

RGB, OUT = (10, 14, 3), (1, 3, 5, 6)
NV12 = {"format": "nv12"}


def naming(*shapes):
    """A pattern for a message with each of these shapes in it, however they are punctuated."""
    return "".join(r"(?=.*\b" + r"\D{1,3}".join(map(str, shape)) + r"\b)" for shape in shapes)


def refused(memory, images, match=None, **how):
    with pytest.raises(bufsrv.InvalidArgument, match=match):
        memory.resize(images, OUT, **how)


def zeros(memory, shape, dtype="uint8"):
    return memory.put(np.zeros(shape, dtype))


@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ((10, 14, 2), {}),
        ((10, 14, 5), {}),
        ((1, 3, 10, 14), {}),  # planar, with no permute
        ((14,), {}),
        ((1, 1, 10, 14, 3), {}),
        ((1, 1_048_577, 3), {}),
        ((1_048_577, 1, 3), {}),
        ((10, 14, 1), {"format": "bgr"}),
        ((15, 13), NV12),
        ((16, 14), NV12),
        ((1, 15, 14, 3), NV12),
    ],
)
def test_an_image_of_a_wrong_shape(memory, shape, how):
    refused(memory, zeros(memory, shape), naming(shape), **how)


@pytest.mark.parametrize("shape", [(0, 14, 3), (10, 0, 3)])
def test_an_image_with_no_pixels(memory, shape):
    refused(memory, zeros(memory, RGB)[: shape[0], : shape[1]], naming(shape))


@pytest.mark.parametrize(
    ("luma", "chroma"),
    [
        ((10, 14), (5, 7)),
        ((10, 14), (4, 7, 2)),
        ((10, 14), (5, 7, 3)),
        ((10, 14), (10, 14)),
        ((1, 10, 14), (2, 5, 7, 2)),
    ],
)
def test_planes_that_do_not_match(memory, luma, chroma):
    pair = (zeros(memory, luma), zeros(memory, chroma))
    refused(memory, [pair], naming(luma, chroma), **NV12)


@pytest.mark.parametrize(("luma", "chroma"), [((9, 14), (4, 7, 2)), ((10, 13), (5, 6, 2))])
def test_a_luma_plane_of_an_odd_size(memory, luma, chroma):
    refused(memory, (zeros(memory, luma), zeros(memory, chroma)), naming(luma), **NV12)


def test_images_that_differ_in_channels_or_dtype(memory):
    first = zeros(memory, RGB)
    refused(memory, [first, zeros(memory, (8, 9, 4))], naming(RGB, (8, 9, 4)))
    refused(memory, [first, zeros(memory, (8, 9, 3), "float32")], "(?=.*uint8)(?=.*float32)")


def test_dtypes_that_are_not_for_images(memory):
    for dtype in ("bool", "int8", "int32", "float64", "complex64"):
        refused(memory, zeros(memory, RGB, dtype), dtype)
    refused(memory, zeros(memory, (15, 14), "uint16"), "uint16", **NV12)
    for dtype in ("bool", "complex64"):
        refused(memory, zeros(memory, RGB), dtype, dtype=dtype)


@pytest.mark.parametrize(
    ("how", "match"),
    [
        ({"boxes": np.zeros((1, 5))}, naming((1, 5))),
        ({"boxes": np.zeros(4)}, naming((4,))),
        ({"boxes": np.zeros((7, 4))}, naming((7, 4))),
        ({"boxes": np.zeros((1, 4), "complex64")}, "complex64"),
        ({"boxes": np.zeros((1, 4)), "sources": np.zeros(7, int)}, naming((1, 4), (7,))),
        ({"boxes": np.zeros((1, 4)), "sources": np.zeros((1, 1), int)}, naming((1, 1))),
        ({"boxes": np.zeros((1, 4)), "sources": np.zeros(1, "float32")}, "float32"),
        ({"sources": [0]}, "boxes"),
        ({"fill": [1, 2]}, "fill"),
        ({"scale": [1, 2]}, "scale"),
        ({"offset": [1, 2, 3, 4]}, "offset"),
        ({"format": "yuyv"}, "yuyv"),
        ({"filter": "lanczos"}, "lanczos"),
        ({"fit": "pad"}, "pad"),
        ({"matrix": "bt2020"}, "bt2020"),
    ],
)
def test_wrong_options(memory, how, match):
    refused(memory, zeros(memory, RGB), match, **how)


def test_what_is_no_image(memory):
    for images in ([], None, [None], object()):
        refused(memory, images)


@pytest.mark.parametrize(
    "shape",
    [(3, 3, 5, 6), (2, 4, 5, 6), (2, 5, 6, 3), (3, 5, 6), (2, 3, 0, 6), (2, 3, 1, 1_048_577)],
)
def test_an_out_of_a_wrong_shape_is_left_as_it_was(device, shape):
    images = torch.zeros(2, *RGB, dtype=torch.uint8, device=device)
    out = torch.ones(shape, dtype=torch.uint8, device=device)
    with pytest.raises(bufsrv.InvalidArgument, match=naming(shape)):
        bufsrv.resize(images, out)
    assert out.all()


@pytest.mark.parametrize("out", [(224, 224), None, 224])
def test_an_out_that_is_no_array(out):
    with pytest.raises(bufsrv.InvalidArgument, match=r"^resize: `out`") as refusal:
        bufsrv.resize(np.zeros(RGB, np.uint8), out)
    assert "pack" not in str(refusal.value)


@pytest.mark.parametrize("image", ["cat.jpg", Path("cat.jpg"), None])
def test_a_path_or_none_is_not_advised_to_be_packed(image):
    with pytest.raises(bufsrv.InvalidArgument, match=r"^resize: image 0") as refusal:
        bufsrv.resize(image, np.zeros(OUT))
    assert "pack" not in str(refusal.value)


@pytest.mark.parametrize(
    ("shape", "dtype", "out", "how", "hints"),
    [
        ((15, 14), "uint8", OUT, {}, ["nv12"]),
        ((15, 14), "uint8", OUT, {"scale": [1, 2, 3]}, ["nv12"]),
        ((16, 14), "uint8", OUT, {}, []),
        ((15, 14), "float32", OUT, {}, []),
        ((15, 14), "uint8", (1, 4, 5, 6), {}, []),
        ((15, 14), "uint8", (2, 3, 5, 6), NV12, []),
        ((15, 14), "uint8", (1, 5, 6, 3), NV12, ["permute"]),
        (RGB, "uint8", (1, 5, 6, 3), {}, ["permute"]),
        (RGB, "uint8", (2, 3, 5, 3), {}, []),
    ],
)
def test_the_hints_at_a_likely_mistake(shape, dtype, out, how, hints):
    with pytest.raises(bufsrv.InvalidArgument) as refusal:
        bufsrv.resize(np.zeros(shape, dtype), np.zeros(out), **how)
    assert [hint for hint in ("nv12", "permute") if hint in str(refusal.value)] == hints


def test_more_images_or_boxes_than_the_limit():
    count, image = (1 << 20) + 1, torch.zeros(1, 1, 1)
    out = torch.zeros(count, 1, 1, 1)
    with pytest.raises(bufsrv.InvalidArgument, match="1048576"):
        bufsrv.resize(image.expand(count, 1, 1, 1), out)
    with pytest.raises(bufsrv.InvalidArgument, match="1048576"):
        bufsrv.resize(image, out, boxes=torch.zeros(4).expand(count, 4))


def test_an_out_whose_elements_overlap(device):
    image = torch.zeros(RGB, device=device)
    with pytest.raises(bufsrv.InvalidArgument, match="overlap"):
        bufsrv.resize(image, torch.zeros(1, 1, 5, 6, device=device).expand(OUT))


def test_a_read_only_out(client, device):
    frozen = np.ones(OUT, np.float32)
    frozen.flags.writeable = False
    client.put(frozen, "out", device=device, readonly=True)
    for out in (frozen, client.get("out")):
        with pytest.raises(bufsrv.InvalidArgument, match="read-only"):
            bufsrv.resize(np.zeros(RGB, np.uint8), out)
        assert bufsrv.view(out).numpy().all()


def test_the_daemon_refuses_a_wrong_size_or_name_and_keeps_nothing(serve):
    _, client = serve(memory_limit="64MiB")
    image = client.put(np.zeros(RGB, np.uint8), device="cpu")
    for size in [
        (0, 4),
        (4, -1),
        (1, 1_048_577),
        (1 << 20, 1 << 20),
        (1 << 62, 4),
        (4,),
        (4, 4, 4),
        (2.5, 4),
    ]:
        with pytest.raises(bufsrv.InvalidArgument):
            client.resize(image, size, "uint8", device="cpu", name="result")
    with pytest.raises(bufsrv.OutOfMemory):
        client.resize(image, (1 << 15, 1 << 15), "float32", device="cpu", name="result")
    with pytest.raises(bufsrv.NotFound, match="missing"):
        client.resize([image, "missing"], (4, 4), "uint8", device="cpu", name="result")
    with pytest.raises(bufsrv.InvalidArgument, match="Buffer"):
        client.resize(np.zeros(RGB, np.uint8), (4, 4), "uint8", device="cpu", name="result")
    assert (client.list(), client.stats().buffers) == ([], 1)
