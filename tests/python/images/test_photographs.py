"""Photographs beside Pillow, Hugging Face and OpenCV. With -s, it prints docs/images.md's figures.

They are scikit-image's: `astronaut` (NASA) and `rocket` (SpaceX) are in the public domain, and
`chelsea` (Stefan van der Walt) and `coffee` (Rachel Michetti) are CC0.
"""

import numpy as np
import pytest
from arrays import Memory, on
from helpers import need
from PIL import Image
from skimage import data


@pytest.fixture(scope="module")
def photos():
    return [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]


def resize(device, images, size, dtype="float32", **how):
    placed = [on(device, image) for image in images]
    return Memory(device).resize(placed, (len(images), 3, *size), dtype, **how)


def assert_near(label, differences, mean, largest):
    """`differences` are arrays, on a scale of 255."""
    levels = abs(np.concatenate([each.ravel() for each in differences]))
    print(f"\n{label}: mean {levels.mean():.2f}, largest {levels.max():.1f}")
    assert levels.mean() <= mean
    assert levels.max() <= largest


@pytest.mark.parametrize(("filter", "largest"), [("bilinear", 1), ("bicubic", 6)])
def test_pillows_8_bit_mode(device, photos, filter, largest):
    resample = Image.Resampling[filter.upper()]
    theirs = np.stack([Image.fromarray(photo).resize((224, 224), resample) for photo in photos])
    ours = resize(device, photos, (224, 224), "uint8", filter=filter)
    assert_near(f"Pillow, {filter}", ours - theirs.transpose(0, 3, 1, 2), 0.25, largest)


def differences_from(processor, device, photos, **how):
    mean, std = np.array(processor.image_mean), np.array(processor.image_std)
    theirs = processor(photos, return_tensors="pt")["pixel_values"].numpy()
    ours = resize(device, photos, (224, 224), scale=1 / (255 * std), offset=-mean / std, **how)
    return (ours - theirs) * 255 * std[:, None, None]


def test_hugging_faces_vit_processor(device, photos):
    processor = need("transformers").ViTImageProcessor()
    assert_near("ViTImageProcessor", differences_from(processor, device, photos), 0.35, 1.5)


def test_hugging_faces_clip_processor(device, photos):
    processor = need("transformers").CLIPImageProcessor()
    # It rounds the longer side down, so "cover" is the same only for some sizes.
    same = [photos[0], photos[2]]
    differences = differences_from(processor, device, same, filter="bicubic", fit="cover")
    assert_near("CLIPImageProcessor, as cover", differences, 0.35, 16)

    boxes = []
    for height, width, _ in (photo.shape for photo in photos):
        scaled = 224 * width // height
        left = (scaled - 224) // 2
        boxes.append([left * width / scaled, 0, (left + 224) * width / scaled, height])
    differences = differences_from(processor, device, photos, filter="bicubic", boxes=boxes)
    assert_near("CLIPImageProcessor, as boxes", differences, 0.35, 16)


def test_opencvs_nv12(device, photos):
    cv2, converted, resized = need("cv2"), [], []
    for photo in photos:
        height, width = photo.shape[0] & ~1, photo.shape[1] & ~1
        planes = cv2.cvtColor(np.ascontiguousarray(photo[:height, :width]), cv2.COLOR_RGB2YUV_I420)
        nv12 = np.vstack([planes[:height], planes[height:].reshape(2, -1).T.reshape(-1, width)])
        theirs = cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12)
        how = {"dtype": "uint8", "format": "nv12", "matrix": "bt601", "antialias": False}
        ours = resize(device, [nv12], (height, width), **how)
        converted.append(ours[0] - theirs.transpose(2, 0, 1))
        ours = resize(device, [nv12], (224, 224), **how)
        resized.append(ours[0] - cv2.resize(theirs, (224, 224)).transpose(2, 0, 1))
    assert_near("OpenCV, cvtColor", converted, 0.15, 1)
    assert_near("OpenCV, cvtColor and resize", resized, 0.3, 2)
