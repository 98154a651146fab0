"""Images, files and pipelines for the tests of on_device()."""

import functools
import io

import numpy as np
import skimage.data
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import bufsrv.torch

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
LEVEL = 1 / 255 / min(STD)  # one of the 256 levels, after Normalize


def usual(size=32):
    steps = [v1.RandomResizedCrop(size), v1.RandomHorizontalFlip(), v1.ToTensor()]
    return v1.Compose([*steps, v1.Normalize(MEAN, STD)])


def usual_v2(size=32):
    steps = [v2.ToImage(), v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]
    return v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])


@functools.cache
def photo(index=0, size=(120, 90)):
    name = ("astronaut", "chelsea", "coffee", "rocket")[index % 4]
    return Image.fromarray(getattr(skimage.data, name)()).resize(size)


def noise(rng, height, width, channels=3):
    """Any misplaced pixel shows in it."""
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (height, width, channels))
    return Image.fromarray(
        pixels.astype(np.uint8).squeeze(2) if channels == 1 else pixels.astype(np.uint8)
    )


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def opened(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def as_tensor(file):
    return torch.frombuffer(bytearray(file), dtype=torch.uint8)


class Samples(torch.utils.data.Dataset):
    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), index


def ours(client, device, images, pipeline, batch_size=4, **options):
    dataset = Samples(images, bufsrv.torch.on_device(pipeline))
    return bufsrv.torch.DataLoader(dataset, batch_size, device=device, client=client, **options)


def theirs(images, pipeline, batch_size=4, **options):
    return torch.utils.data.DataLoader(Samples(images, pipeline), batch_size, **options)


def seeded(loader, seed=0):
    torch.manual_seed(seed)
    return list(loader)


def assert_near(actual, expected, tolerance):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.cpu().double() - expected.double()).abs().max() <= tolerance


def assert_same_batches(actual, expected, device, tolerance=1.5 * LEVEL):
    assert len(actual) == len(expected) > 0
    for (images, indices), (wanted, wanted_indices) in zip(actual, expected, strict=True):
        assert (type(images), images.device) == (torch.Tensor, torch.device(device))
        assert indices.tolist() == wanted_indices.tolist()
        assert_near(images, wanted, tolerance)
