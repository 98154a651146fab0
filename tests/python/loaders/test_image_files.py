"""on_device() on files' bytes: each file gives what the CPU's decoder gives, or its error."""

import random

import pictures
import pytest
import torch
from pictures import LEVEL, as_tensor, assert_same_batches, encoded, opened, ours, seeded, theirs
from PIL import Image, ImageFile
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image, read_file
from torchvision.transforms import v2

import bufsrv.torch
from bufsrv import _core
from bufsrv._torch.vision import callers, jobs, nvjpeg, thread
from bufsrv._torch.vision.deferred import pending_images

PHOTO = pictures.photo(0, (131, 97))
PLAIN = encoded(PHOTO, quality=92)
# The decoders differ by up to 3 levels, beside the 1.5 of the resize.
TOLERANCE = 4.5 * LEVEL


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(PHOTO, exif=exif)


FOR_THE_GPU = {
    "4:2:0": PLAIN,
    "4:2:2": encoded(PHOTO, subsampling=1),
    "4:4:4": encoded(PHOTO, subsampling=0),
    "gray": encoded(PHOTO.convert("L")),
    "optimized": encoded(PHOTO, optimize=True, quality=30),
    "restart markers": encoded(PHOTO, restart_marker_rows=1),
    "with an orientation": rotated(),
    "with a trailer": PLAIN + b"\0\xff\xd8more",
    "narrow": encoded(PHOTO.resize((16, 301))),
}
FOR_THE_CPU = {
    "progressive": encoded(PHOTO, progressive=True),
    "CMYK": encoded(PHOTO.convert("CMYK")),
    "RGB": encoded(PHOTO, keep_rgb=True),
    "tiny": encoded(PHOTO.resize((3, 2))),
    "long": encoded(PHOTO.resize((17000, 16))),
    "PNG": encoded(PHOTO, "PNG"),
    "PNG with alpha": encoded(PHOTO.convert("RGBA"), "PNG"),
    "PNG with a palette": encoded(PHOTO.convert("P"), "PNG"),
    "WebP": encoded(PHOTO, "WEBP"),
}
FILES = [*FOR_THE_GPU.values(), *FOR_THE_CPU.values()]


def with_a_bad_table():
    """Its markers are in order, so only a decoder finds the damage."""
    at = PLAIN.index(b"\xff\xc4") + 5
    return PLAIN[:at] + b"\xff" * 16 + PLAIN[at + 16 :]


DAMAGED = {
    "truncated": PLAIN[: len(PLAIN) // 2],
    "only a header": PLAIN[:100],
    "text": b"<html>Not Found</html>",
    "empty": b"",
    "bad table": with_a_bad_table(),
}


def by_torchvision(file):
    return decode_image(as_tensor(file), ImageReadMode.RGB)


def for_tensors(size):
    return v2.Compose(pictures.usual_v2(size).transforms[1:])


def test_only_whole_baseline_jpegs_are_for_the_gpu():
    assert [name for name, file in FOR_THE_GPU.items() if not _core.inspect_jpeg(file)] == []
    assert [name for name, file in FOR_THE_CPU.items() if _core.inspect_jpeg(file)] == []
    assert _core.inspect_jpeg(PLAIN)[:2] == (97, 131)
    assert not any(_core.inspect_jpeg(PLAIN[:length]) for length in range(len(PLAIN)))
    assert not _core.inspect_jpeg(PLAIN[:-500] + b"\xff\xc0" + PLAIN[-500:])


def test_a_changed_header_is_never_misread():
    rng, compared = random.Random(0), 0
    for _ in range(3000):
        file = bytearray(PLAIN)
        file[rng.randrange(620)] = rng.randrange(256)
        if header := _core.inspect_jpeg(bytes(file)):
            try:
                image = opened(file)
            except OSError:
                continue
            assert header[:2] == (image.height, image.width)
            compared += 1
    assert compared > 100


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("pipeline", "decode"),
    [(pictures.usual, opened), (pictures.usual_v2, opened), (for_tensors, by_torchvision)],
)
def test_every_kind_of_file(client, device, workers, pipeline, decode):
    options = {"batch_size": 12, "shuffle": True, "num_workers": workers}
    actual = seeded(ours(client, device, [*map(as_tensor, FILES)] * 2, pipeline(64), **options))
    expected = seeded(theirs([*map(decode, FILES)] * 2, pipeline(64), **options))
    assert_same_batches(actual, expected, device, TOLERANCE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FOR_THE_GPU)
def test_the_gpu_decodes_as_pillow_does(client, monkeypatch, name):
    monkeypatch.setattr("bufsrv._torch.vision.sources.decode", None)  # so that the CPU cannot
    file, pipeline = FOR_THE_GPU[name], v1.Compose([v1.PILToTensor()])
    actual = seeded(ours(client, "cuda:0", [file] * 5, pipeline))
    assert_same_batches(actual, seeded(theirs([opened(file)] * 5, pipeline)), "cuda:0", 3)


@pytest.mark.gpu
@pytest.mark.parametrize("has_hardware", [True, False])
@pytest.mark.parametrize("chunk_bytes", [300_000, 1 << 28])
def test_a_batch_of_mixed_jpegs(client, monkeypatch, has_hardware, chunk_bytes):
    """The hybrid back end decodes a large batch in another way than a small one."""
    monkeypatch.setattr("bufsrv._torch.vision.sources.decode", None)
    monkeypatch.setattr(jobs, "_MOST_CHUNK_BYTES", chunk_bytes)
    if not has_hardware:
        monkeypatch.setattr(nvjpeg, "_BACKEND_HARDWARE", nvjpeg._BACKEND_GPU_HYBRID)
        monkeypatch.setattr(thread, "_threads", {})
    files, pipeline = [*FOR_THE_GPU.values()] * 128, pictures.usual()
    actual = seeded(ours(client, "cuda:0", files, pipeline, len(files)))
    expected = seeded(theirs([*map(opened, files)], pipeline, len(files)))
    assert_same_batches(actual, expected, "cuda:0", TOLERANCE)


def test_files_that_the_gpu_refuses_are_decoded_on_the_cpu(monkeypatch):
    monkeypatch.setattr(nvjpeg, "is_available", lambda: True)
    monkeypatch.setattr(jobs, "_MOST_CHUNK_BYTES", 100_000)
    transform = bufsrv.torch.on_device(pictures.usual())
    torch.manual_seed(0)
    with callers.fetching(has_gpu=True):
        images = pending_images(torch.stack([transform(file) for file in FILES]))
    assert sum(bool(source.jpeg) for source in images.sources) == len(FOR_THE_GPU)
    job = jobs.lay_out(images)
    block, out = torch.empty(job.nbytes, dtype=torch.uint8), torch.empty(job.shape)
    jobs.write(images, block)
    assert len(job.chunks) > 1
    for chunk in job.chunks:
        assert chunk.nbytes <= 100_000
        scratch = torch.empty(chunk.nbytes, dtype=torch.uint8)
        job.recipe.apply(*chunk.load(block, scratch, lambda *_: False), out[chunk.rows])
    torch.manual_seed(0)
    expected = torch.stack([pictures.usual()(opened(file)) for file in FILES])
    pictures.assert_near(out, expected, 1.5 * LEVEL)
    pictures.assert_near(images.compute_on_cpu(), expected, 1.5 * LEVEL)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("damaged", DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_file_raises_in_its_turn_and_the_epoch_goes_on(client, device, workers, damaged):
    files = [PLAIN] * 16
    files[6] = damaged
    pipeline = v1.Compose([v1.Resize((40, 40)), v1.ToTensor()])
    batches = iter(ours(client, device, files, pipeline, num_workers=workers))
    assert next(batches)[1].tolist() == [0, 1, 2, 3]
    with pytest.raises(OSError, match="sample 6 of Samples"):
        next(batches)
    expected = list(theirs([opened(PLAIN)] * 16, pipeline))[2:]
    assert_same_batches(list(batches), expected, device, 4.5 / 255)


def test_pillow_may_be_told_to_load_truncated_files(client, device, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    files = [PLAIN, DAMAGED["truncated"]]
    actual = seeded(ours(client, device, files, pictures.usual()))
    expected = seeded(theirs([*map(opened, files)], pictures.usual()))
    assert_same_batches(actual, expected, device, TOLERANCE)


def test_an_image_folder_with_steps_in_the_worker(client, device, tmp_path):
    (tmp_path / "a").mkdir()
    for index, file in enumerate(FILES):
        (tmp_path / f"a/{index}.jpg").write_bytes(file)
    for last in ([], [v1.RandomErasing()]):
        pipeline = v1.Compose([v1.ColorJitter(0.4), pictures.usual(), *last])
        dataset = ImageFolder(tmp_path, bufsrv.torch.on_device(pipeline), loader=read_file)
        actual = seeded(bufsrv.torch.DataLoader(dataset, 6, device=device, client=client))
        expected = seeded(torch.utils.data.DataLoader(ImageFolder(tmp_path, pipeline), 6))
        assert_same_batches(actual, expected, device)


def test_a_step_of_ones_own_gets_the_type_that_the_pipeline_names():
    class Subclass(v1.ToTensor):
        pass

    def type_within(before, after):
        seen = []
        steps = [*before, lambda image: seen.append(image) or image, *after]
        bufsrv.torch.on_device(v1.Compose(steps))(PLAIN)
        return "PIL" if isinstance(seen[0], Image.Image) else "tensor"

    assert type_within([], [Subclass()]) == type_within([v2.ToPILImage()], []) == "PIL"
    assert type_within([v2.ToImage()], []) == type_within([], [v1.ToPILImage()]) == "tensor"
    for after in ([], [v2.ToImage()]):
        with pytest.raises(bufsrv.InvalidArgument, match="a PIL image or a tensor"):
            type_within([v1.Resize(9)], after)


@pytest.mark.parametrize("file", [PLAIN, as_tensor(PLAIN)], ids=["bytes", "tensor"])
def test_a_file_in_a_structure(file):
    boxes = tv_tensors.BoundingBoxes([[5, 9, 50, 70]], format="XYXY", canvas_size=(97, 131))
    for beside in (boxes, torch.ones(2, 4), 1):
        torch.manual_seed(0)
        actual = bufsrv.torch.on_device(pictures.usual_v2())({"image": file, "other": beside})
        torch.manual_seed(0)
        expected = pictures.usual_v2()({"image": opened(PLAIN), "other": beside})
        torch.testing.assert_close(actual, expected, atol=1.5 * LEVEL, rtol=0)
    assert bufsrv.torch.on_device(pictures.usual_v2())(b"a key", PHOTO)[0] == b"a key"


def test_50_megapixels_travel_as_few(client, device):
    file = encoded(PHOTO.resize((8200, 6100)))
    pipeline = v1.Compose([v1.Resize((64, 64)), v1.ToTensor()])
    with callers.fetching(has_gpu=True):
        images = pending_images(bufsrv.torch.on_device(pipeline)(file))
    assert jobs.lay_out(images).nbytes == 3 * 64 * 64
    actual = seeded(ours(client, device, [PLAIN, file], pipeline, num_workers=1))
    expected = seeded(theirs([opened(PLAIN), opened(file)], pipeline))
    assert_same_batches(actual, expected, device, 4.5 / 255)


@pytest.mark.gpu
def test_a_batch_of_large_jpegs_takes_bounded_gpu_memory(client):
    file = encoded(PHOTO.resize((4000, 3000)))  # 64 of them are 2.3 GB of pixels.
    pipeline = v1.Compose([v1.Resize((64, 64)), v1.ToTensor()])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ((images, _),) = ours(client, "cuda", [file] * 64, pipeline, 64, num_workers=1)
    assert torch.cuda.max_memory_allocated() - before < 600 << 20
    pictures.assert_near(images, pipeline(opened(file)).expand(64, -1, -1, -1), 4.5 / 255)
