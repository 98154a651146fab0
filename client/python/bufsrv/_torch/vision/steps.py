"""What each of torchvision's steps draws, and what it does to an image's geometry and values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2.functional._geometry import _compute_resized_output_size

from bufsrv._errors import InvalidArgument
from bufsrv._torch.vision import crops
from bufsrv._torch.vision.geometry import Axis
from bufsrv._torch.vision.recipes import Recipe

COMPOSES = (v1.Compose, v2.Compose)
_RESIZES = (v1.Resize, v2.Resize)
_RESAMPLERS = (*_RESIZES, v1.RandomResizedCrop, v2.RandomResizedCrop)
_CENTER_CROPS = (v1.CenterCrop, v2.CenterCrop)
_RANDOM_CROPS = (v1.RandomCrop, v2.RandomCrop)
_HORIZONTAL_FLIPS = (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip)
_FLIPS = (*_HORIZONTAL_FLIPS, v1.RandomVerticalFlip, v2.RandomVerticalFlip)
_FROM_PIL = (v1.ToTensor, v1.PILToTensor, v2.ToTensor, v2.PILToTensor)
_CASTS = (v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype)
_POINTWISE = (*_FROM_PIL, *_CASTS, v1.Normalize, v2.Normalize, v2.ToImage, v2.ToPureTensor)
_CONVERSIONS = (*_FROM_PIL, *_CASTS, v1.ToPILImage, v2.ToPILImage, v2.ToImage)

_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FILTERS: dict[Any, Literal["bilinear", "bicubic"]] = {
    **dict.fromkeys((v1.InterpolationMode.BILINEAR, Image.BILINEAR, "bilinear"), "bilinear"),
    **dict.fromkeys((v1.InterpolationMode.BICUBIC, Image.BICUBIC, "bicubic"), "bicubic"),
}
# How far from a straight line the steps may take a level. bfloat16 rounds by nearly this much.
_MOST_LEVELS_OFF = 2


def flatten(steps: Sequence[Any]) -> Iterator[Any]:
    for step in steps:
        if type(step) in COMPOSES:
            yield from flatten(step.transforms)
        else:
            yield step


def count_worker_steps(steps: Sequence[Any]) -> int:
    """How many of the first steps must run in the worker. One resize does all the others."""
    count, resamplers = len(steps), 0
    for step in reversed(steps):
        resamplers += type(step) in _RESAMPLERS
        if resamplers > 1 or not _is_for_device(step):
            break
        count -= 1
    # The device starts from 8-bit pixels.
    return len(steps) if any(map(_makes_floats, steps[:count])) else count


def _is_for_device(step: Any) -> bool:
    kind = type(step)  # A subclass may do anything.
    if kind in _RESAMPLERS:
        return step.interpolation in _FILTERS and (kind in _RESIZES or _is_pair(step.size))
    if kind in _RANDOM_CROPS:
        return step.padding is None and not step.pad_if_needed and _is_pair(step.size)
    if kind in _CENTER_CROPS:
        return _is_pair(step.size)
    if kind in _CASTS:
        return step.dtype in _DTYPES
    return kind in _FLIPS or kind in _POINTWISE


def _is_pair(size: Any) -> bool:
    is_two = isinstance(size, Sequence) and len(size) == 2
    return is_two and all(type(side) is int and side > 0 for side in size)


def _makes_floats(step: Any) -> bool:
    if type(step) in _CASTS:
        return getattr(step.dtype, "is_floating_point", False)
    return isinstance(step, (v1.ToTensor, v2.ToTensor))


def wants_pil(steps: Sequence[Any]) -> bool:
    """Whether a file must decode to a PIL image, and not to a tensor. The first conversion tells.

    Raises InvalidArgument if it does not, and a step of the program's own would get the image.
    """
    at = next((at for at, step in enumerate(steps) if isinstance(step, _CONVERSIONS)), len(steps))
    conversion = steps[at] if at < len(steps) else None
    takes_either = conversion is None or isinstance(conversion, v2.ToImage)
    if takes_either and (own := [step for step in steps[:at] if _is_own(step)]):
        raise InvalidArgument(
            f"the image is a file, and nothing says whether the step {own[0]!r} takes a PIL image"
            " or a tensor; begin the pipeline with v2.ToPILImage() or v2.ToImage()"
        )
    return isinstance(conversion, (*_FROM_PIL, v2.ToImage))


def _is_own(step: Any) -> bool:
    if isinstance(step, (v1.Lambda, v2.Lambda)):
        return True
    is_torchvisions = type(step).__module__.startswith("torchvision.")
    return not is_torchvisions or any(map(_is_own, getattr(step, "transforms", ())))


def run(steps: Sequence[Any], inputs: Any, unpacks: bool = False) -> Any:
    """Runs the steps as a Compose does. But v1's conversions also take a uint8 tensor."""
    for step in steps:
        if type(step) in (v1.ToTensor, v1.PILToTensor) and _has_bytes(inputs):
            inputs = v1.functional.to_pil_image(inputs)
        inputs = step(*inputs) if unpacks else step(inputs)
    return inputs


def _has_bytes(image: Any) -> bool:
    return isinstance(image, torch.Tensor) and image.dtype is torch.uint8


class Effect(NamedTuple):
    """What the steps do to one kind of image, its geometry aside."""

    recipe: Recipe
    kind: type  # of the result
    resamples_in_pillow: bool


def find_effect(steps: Sequence[Any], kind: type, channels: int) -> Effect | None:
    """Runs the steps on the 256 levels, as an image of that `kind`, and fits a line to the result.

    Returns None if the steps refuse such an image, or their result is no such line.
    """
    image: Any = torch.arange(256, dtype=torch.uint8, device="cpu").repeat(channels, 1, 1)
    image = v1.functional.to_pil_image(image) if kind is Image.Image else image.as_subclass(kind)
    resampling: tuple[Any, bool, bool] = "bilinear", False, True
    is_pil = False
    for step in steps:
        if type(step) in _RESAMPLERS:
            is_pil = isinstance(image, Image.Image)  # Pillow always antialiases.
            antialias = is_pil or bool(step.antialias)
            resampling = _FILTERS[step.interpolation], antialias, is_pil or _has_bytes(image)
        elif type(step) in _POINTWISE:
            try:
                image = run([step], image)
            except (TypeError, ValueError, RuntimeError):
                return None
    if not isinstance(image, torch.Tensor) or image.shape != (channels, 1, 256):
        return None
    line = _fit_line(image.as_subclass(torch.Tensor)[:, 0])
    return line and Effect(Recipe(*resampling, image.dtype, *line), type(image), is_pil)


def _fit_line(values: torch.Tensor) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Each channel's scale and offset, from its 256 values. The line stays within their range."""
    exact = values.double()
    first, span = exact[:, :1], exact[:, -1:] - exact[:, :1]
    scale = (span / 255).to(torch.promote_types(values.dtype, torch.float32))
    is_beyond = ((255 * scale.double() + first).to(values.dtype) - first).abs() > span.abs()
    scale = torch.where(is_beyond, scale.nextafter(torch.zeros_like(scale)), scale).double()
    line = torch.arange(256, device="cpu") * scale + first
    if not ((line - exact).abs() <= _MOST_LEVELS_OFF * scale.abs()).all():
        return None
    return tuple(scale.flatten().tolist()), tuple(first.flatten().tolist())


_Draw = Callable[[Any, Axis, Axis], None]


class Geometry:
    """The steps that move pixels."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self._steps = [(step, _DRAWS[type(step)]) for step in steps if type(step) in _DRAWS]

    def fits(self, height: int, width: int) -> bool:
        """Whether each crop lies within an image of that size. It draws nothing."""
        if min(height, width) < 1:
            return False
        for step, _ in self._steps:
            if type(step) in _RESIZES:
                height, width = _resized(step, height, width)
            elif type(step) not in _FLIPS:
                if type(step) not in _RESAMPLERS and (
                    height < step.size[0] or width < step.size[1]
                ):
                    return False
                height, width = step.size
            if min(height, width) < 1:
                return False
        return True

    def draw(self, height: int, width: int) -> tuple[Axis, Axis]:
        """Takes from PyTorch's generator what the steps would. Returns the rows and the columns."""
        rows, columns = Axis(height), Axis(width)
        for step, draw in self._steps:
            draw(step, rows, columns)
        return rows, columns


def _resized(step: Any, height: int, width: int) -> Sequence[int]:
    size: Sequence[int] = _compute_resized_output_size((height, width), step.size, step.max_size)
    return size


def _resize(step: Any, rows: Axis, columns: Axis) -> None:
    height, width = _resized(step, rows.length, columns.length)
    rows.resample(height)
    columns.resample(width)


def _center_crop(step: Any, rows: Axis, columns: Axis) -> None:
    for axis, length in zip((rows, columns), step.size, strict=True):
        axis.crop(round((axis.length - length) / 2), length)


def _random_crop(step: Any, rows: Axis, columns: Axis) -> None:
    image = torch.empty(3, rows.length, columns.length, dtype=torch.uint8, device="meta")
    if type(step) is v1.RandomCrop:
        top, left, height, width = step.get_params(image, step.size)
    else:
        top, left, height, width = map(
            step.make_params([image]).get, ("top", "left", "height", "width")
        )
    rows.crop(top, height)
    columns.crop(left, width)


def _random_resized_crop(step: Any, rows: Axis, columns: Axis) -> None:
    top, left, height, width = crops.draw(step, rows.length, columns.length)
    rows.crop(top, height)
    columns.crop(left, width)
    rows.resample(step.size[0])
    columns.resample(step.size[1])


def _flip(step: Any, rows: Axis, columns: Axis) -> None:
    if torch.rand(1).item() < step.p:
        (columns if type(step) in _HORIZONTAL_FLIPS else rows).flip()


_DRAWS: dict[type, _Draw] = {
    **dict.fromkeys(_RESAMPLERS, _random_resized_crop),
    **dict.fromkeys(_RESIZES, _resize),
    **dict.fromkeys(_CENTER_CROPS, _center_crop),
    **dict.fromkeys(_RANDOM_CROPS, _random_crop),
    **dict.fromkeys(_FLIPS, _flip),
}
