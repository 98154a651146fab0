"""A camera of examples/video.py, in NV12: films a magenta card that moves over a photograph.

The card shows the last digit of the frame's number. The address is $BUFSRV_ADDRESS.

The photographs are scikit-image's. `astronaut` (NASA) and `rocket` (SpaceX) are in the public
domain, and `coffee` (Rachel Michetti) is CC0.
"""

import sys
from typing import Any

import numpy as np
from skimage import data

import bufsrv

FRAMES = 120
SIZES = {"coffee": (720, 1280), "rocket": (480, 640), "astronaut": (800, 600)}
# An octal digit is a row of three cells.
FONT = [0o75557, 0o26227, 0o71747, 0o71717, 0o55711, 0o74717, 0o74757, 0o71111, 0o75757, 0o75717]
WHITE, MAGENTA = (255, 255, 255), (255, 0, 255)


def card(digit: int) -> Any:
    """7 x 5 cells, which are 1 for the digit and 0 around it."""
    return np.pad((FONT[digit] >> np.arange(14, -1, -1) & 1).reshape(5, 3), 1)


def to_planes(rgb: Any) -> tuple[Any, Any]:
    """The luma and the chroma of NV12, in BT.709 with limited range."""
    height, width, _ = rgb.shape
    luma = rgb @ np.array([0.2126, 0.7152, 0.0722])
    chroma = (rgb[..., [2, 0]] - luma[..., None]) / [1.8556, 1.5748]
    chroma = chroma.reshape(height // 2, 2, width // 2, 2, 2).mean((1, 3)).reshape(-1, width)
    return np.uint8(16.5 + luma * 219 / 255), np.uint8(128.5 + chroma * 224 / 255)


def film(name: str) -> None:
    height, width = SIZES[name]
    photo = np.empty((1, height, width, 3), np.uint8)
    bufsrv.resize(getattr(data, name)(), photo.transpose(0, 3, 1, 2), filter="bicubic", fit="cover")
    scene = np.vstack(to_planes(photo[0]))
    cell = max(height, width) // 160 * 2  # Even sizes and places keep to the chroma's 2x2 blocks.

    with bufsrv.connect().writer(name, scene.nbytes) as writer:
        for number in range(FRAMES):
            cells = card(number % 10).repeat(cell, 0).repeat(cell, 1)
            luma, chroma = to_planes(np.where(cells[..., None], WHITE, MAGENTA))
            left, top = 20 + 4 * number, height - 120 - 2 * number
            right, bottom = left + 5 * cell, top + 7 * cell
            frame = scene.copy()
            frame[top:bottom, left:right] = luma
            frame[height + top // 2 : height + bottom // 2, left:right] = chroma
            truth = {"number": str(number), "box": f"{left} {top} {right} {bottom}"}
            writer.send(frame, metadata=truth)


if __name__ == "__main__":
    film(sys.argv[1])
