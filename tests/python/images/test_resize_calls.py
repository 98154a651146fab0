"""Where a resize's arrays may come from: names, frames, other devices, and `out` itself."""

import itertools
import signal

import numpy as np
import pytest
import torch
from arrays import assert_resized, on, pixels, values
from helpers import need

import bufsrv


def test_names_in_and_a_name_out(client, device, rng):
    images = [pixels(rng, (20, 30, 3)), pixels(rng, (9, 7, 3))]
    client.put(images[0], "first", device=device)
    second = client.put(images[1], device=device)
    result = client.resize(["first", second], (8, 6), torch.float16, device=device, name="batch")
    assert (result.name, result.strides) == ("batch", (288, 96, 12, 2))
    assert_resized(values(client.get("batch")), images, "float16")
    assert_resized(values(client.resize("first", (8, 6), "float32")), images[:1])


def test_the_planes_of_nv12_may_be_names(client, device, rng):
    image = pixels(rng, (30, 16))
    client.put(image[:20], "y", device=device)
    client.put(image[20:], "uv", device=device)
    result = client.resize([("y", "uv")], (8, 6), "float32", format="nv12")
    assert_resized(values(result), [image], format="nv12")


@pytest.mark.parametrize(
    ("luma", "chroma"),
    [((12, 16), (6, 8, 2)), ((20, 16), (10, 16)), ((20, 16, 1), (10, 16, 1))],
)
def test_a_list_of_planes_that_cannot_be_two_frames_is_one_image(memory, rng, luma, chroma):
    planes = [pixels(rng, luma), pixels(rng, chroma)]
    result = memory.resize([memory.put(each) for each in planes], (1, 3, 8, 6), format="nv12")
    assert_resized(result, [np.vstack([each.reshape(-1, 16) for each in planes])], format="nv12")


@pytest.mark.parametrize("shapes", [[(6, 16), (12, 16)], [(6, 16, 1), (6, 8, 1)]])
def test_a_list_of_two_valid_frames_is_two_images(memory, rng, shapes):
    frames = [pixels(rng, shape) for shape in shapes]
    result = memory.resize([memory.put(each) for each in frames], (2, 3, 8, 6), format="nv12")
    assert_resized(result, [each.reshape(each.shape[:2]) for each in frames], format="nv12")


@pytest.mark.parametrize(
    "shapes",
    [
        [(12, 16), (6, 16)],
        [(12, 16, 1), (6, 16, 1)],
        [(2, 12, 16), (2, 6, 16)],
        [(12, 16), (6, 16), (24, 8), (12, 8)],
        [(12, 12), (6, 6, 2)] * 2,
    ],
)
def test_a_list_that_fits_as_frames_and_as_planes_is_refused(memory, rng, shapes):
    arrays = [memory.put(pixels(rng, shape)) for shape in shapes]
    with pytest.raises(bufsrv.InvalidArgument, match=r"as the planes of one image.*\[\(y, uv\)\]"):
        memory.resize(arrays, (len(arrays), 3, 8, 6), format="nv12")


def test_both_meanings_of_such_a_list_can_be_said(memory, rng):
    arrays = [pixels(rng, (12, 16)), pixels(rng, (6, 16))]
    a, b = (memory.put(each) for each in arrays)
    assert_resized(memory.resize([a, b[None]], (2, 3, 8, 6), format="nv12"), arrays, format="nv12")
    for pair in ((a, b), [(a, b)]):
        result = memory.resize(pair, (1, 3, 8, 6), format="nv12")
        assert_resized(result, [np.vstack(arrays)], format="nv12")


def test_two_frames_may_be_capsules(rng):
    frames, out = [pixels(rng, (6, 16)), pixels(rng, (12, 16))], np.zeros((2, 3, 8, 6))
    bufsrv.resize([each.__dlpack__() for each in frames], out, format="nv12")
    assert_resized(out, frames, format="nv12")


@pytest.mark.parametrize("nothing", [np.array([]), torch.tensor([])], ids=["numpy", "torch"])
def test_an_empty_array_of_one_axis_is_no_boxes(memory, rng, nothing):
    image = memory.put(pixels(rng, (9, 7, 3)))
    for how in ({}, {"sources": nothing}):
        assert memory.resize(image, (0, 3, 8, 6), boxes=nothing, **how).size == 0


def test_no_images_fill_an_out_of_no_rows(client, device):
    out = torch.empty(0, 3, 8, 6, device=device)
    for how in ({}, {"format": "nv12", "scale": [1, 2, 3]}, {"boxes": [], "sources": []}):
        assert bufsrv.resize([], out, **how) is None
    with pytest.raises(bufsrv.InvalidArgument, match="no images"):
        bufsrv.resize([], out, boxes=[[0, 0, 1, 1]], sources=[0])
    with pytest.raises(bufsrv.InvalidArgument, match="no images"):
        client.resize([], (8, 6), "float32", device=device)


def test_pil_images(rng):
    picture = need("PIL.Image").fromarray(pixels(rng, (20, 30, 3)))
    pictures, out = [picture, picture.quantize().convert("RGB")], np.zeros((2, 3, 8, 6))
    assert bufsrv.resize(pictures, out) is None
    assert_resized(out, [np.asarray(each) for each in pictures])


def test_a_pil_image_of_any_mode_gives_its_colours_or_is_refused(rng):
    module = need("PIL.Image")
    for mode in module.MODES:
        picture = module.new(mode, (5, 4), 200 if mode[0] in "FI" else 0)
        if mode[0] not in "FI":
            picture.frombytes(rng.bytes(80))
        out = np.zeros((1, len(picture.getbands()), 4, 5))
        if mode in ("L", "I;16", "I;16L", "I;16N", "F", "RGB", "RGBA", "RGBX"):
            bufsrv.resize(picture, out)
            expected = 200 if mode[0] in "FI" else np.asarray(picture.convert("RGB"))
            assert abs(out[0, :3].transpose(1, 2, 0) - expected).max() < 0.5
        else:
            with pytest.raises(bufsrv.InvalidArgument, match=rf"mode '{mode}'.*convert\('RGB'\)"):
                bufsrv.resize([picture], out)


def test_ctrl_c_waits_for_a_resize_in_the_caller():
    images = np.broadcast_to(np.ones((2000, 2000, 3), np.uint8), (200, 2000, 2000, 3))
    out = np.zeros((200, 3, 4, 4), np.uint8)

    def interrupt(*_):
        if out.any():
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
        with pytest.raises(KeyboardInterrupt):
            bufsrv.resize(images, out)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert out.all()


@pytest.mark.parametrize("size", [(32, 49), (32, 50), (45, 70), (75, 47), (47, 101)])
def test_cover_is_within_a_pixel_of_torchvisions_crop(size):
    transforms = need("torchvision.transforms.functional")
    places, out = torch.tensor(np.indices(size), dtype=torch.float32), torch.empty(2, 1, 32, 32)
    bufsrv.resize(places[..., None], out, fit="cover")
    theirs = transforms.center_crop(transforms.resize(places, 32), 32)
    assert (out[:, 0] - theirs).abs().max() <= min(size) / 32 * 1.05


@pytest.mark.parametrize("traits", [["durable"], ["readonly"], ["readonly", "evictable"]])
def test_the_result_has_the_traits_asked_for(client, device, rng, traits):
    image = pixels(rng, (20, 30, 3))
    source = client.put(image, device=device)
    client.resize(source, (8, 6), "float32", device=device, name="x", **dict.fromkeys(traits, True))
    client.convert(source, device=device, name="y", **dict.fromkeys(traits, True))
    resized, converted = sorted(client.list(), key=lambda item: item.name)
    for each in ("durable", "readonly", "evictable"):
        assert getattr(resized, each) == getattr(converted, each)
    assert_resized(values(client.get("x")), [image])


def test_a_read_only_image(client, device, rng):
    image, out = pixels(rng, (20, 30, 3)), torch.empty(1, 3, 8, 6, device=device)
    client.put(image, "x", device=device, readonly=True)
    bufsrv.resize(client.get("x"), out)
    assert_resized(values(out), [image])
    assert_resized(values(client.resize("x", (8, 6), "float32")), [image])


def test_frames_in_and_a_loan_out(client, device, rng):
    images, how = [pixels(rng, (36, 32)), pixels(rng, (18, 40))], {"format": "nv12", "fit": "cover"}
    with (
        client.writer("camera", 2048, device=device) as camera,
        client.writer("batches", 2048, device=device) as batches,
        client.reader("camera") as reader,
        client.reader("batches") as model,
    ):
        camera.send(images[0])
        camera.send({"y": images[1][:12], "uv": images[1][12:]})
        whole, planes = reader.recv(timeout=20), reader.recv(timeout=20)
        frames = [whole, (planes["y"], planes["uv"])]
        with batches.loan((2, 3, 8, 8), "float32") as loan:
            bufsrv.resize(frames, loan, **how)
        assert_resized(values(model.recv(timeout=20)), images, **how)
        assert_resized(values(client.resize(frames, (8, 8), "float32", **how)), images, **how)


def test_an_image_that_out_overlaps_is_read_first(device, rng, filtering):
    batch = pixels(rng, (3, 90, 120, 3), "float32")
    images = on(device, batch)
    out = images.view(3, 3, 120, 90)
    bufsrv.resize(images, out, **filtering)
    assert_resized(values(out), batch, **filtering)


def test_boxes_that_out_overlaps_are_read_first(device, rng):
    image, boxes = pixels(rng, (40, 40, 1)), [[k % 9, k % 7, 20 + k % 11, 30] for k in range(200)]
    out = torch.zeros(200, 1, 16, 16, device=device)
    inside = out.view(-1)[:800].view(200, 4).copy_(torch.tensor(boxes))
    bufsrv.resize(on(device, image), out, boxes=inside, sources=[0] * 200)
    assert_resized(values(out), [image], boxes=boxes, sources=[0] * 200)


def test_a_forked_child_resizes_after_its_parent_has(client, spawn):
    code = """
        import numpy, signal, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        image = client.put(numpy.full((4, 720, 1280, 3), 7, "uint8"), device="cpu")

        def works():
            out = numpy.zeros((4, 3, 224, 224), "uint8")
            bufsrv.resize(image, out)  # large enough to use threads
            made = client.resize(image, (8, 8), "uint8", device="cpu")
            return bool((out == 7).all() and (made.numpy() == 7).all())

        assert works()
        if not (pid := os.fork()):
            signal.alarm(60)
            os._exit(0 if works() else 1)
        send((os.waitpid(pid, 0)[1], works()))
    """
    assert spawn(client.address, code).result() == (0, True)


@pytest.mark.gpu
def test_every_array_may_be_on_either_device(client, rng):
    images = [pixels(rng, (20, 30, 3)), pixels(rng, (9, 17, 3))]
    how = {"boxes": np.float32([[1, 2, 15, 8], [3, 0, 28, 19]]), "sources": np.array([1, 0])}
    for first, second, boxes, sources, target in itertools.product(["cpu", "cuda:0"], repeat=5):
        placed = [client.put(images[0], device=first), client.put(images[1], device=second)]
        given = {"boxes": on(boxes, how["boxes"]), "sources": on(sources, how["sources"])}
        note = f"{first, second, boxes, sources} to {target}"
        out = torch.zeros(2, 8, 6, 3, device=target).permute(0, 3, 1, 2)
        bufsrv.resize(placed, out, **given)
        assert_resized(values(out), images, note=note, **how)
        result = client.resize(placed, (8, 6), "float32", device=target, **given)
        assert result.device == target
        assert_resized(values(result), images, note=note, **how)


@pytest.mark.gpu
def test_the_planes_of_nv12_may_be_on_different_devices(rng):
    image, out = pixels(rng, (30, 16)), torch.zeros(1, 3, 8, 6, device="cuda")
    bufsrv.resize([(on("cuda", image[:20]), image[20:])], out, format="nv12")
    assert_resized(values(out), [image], format="nv12")


@pytest.mark.gpu
def test_cupys_arrays(rng):
    cupy, image = need("cupy"), pixels(rng, (20, 30, 3))
    out = cupy.zeros((1, 3, 8, 6), "float32")
    bufsrv.resize([cupy.asarray(image)[::-1]], out, boxes=cupy.asarray([[1.0, 2, 25, 18]]))
    assert_resized(out.get(), [image[::-1]], boxes=[[1, 2, 25, 18]])
