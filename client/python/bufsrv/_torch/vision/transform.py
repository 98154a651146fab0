"""The transform that on_device() returns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_unflatten
from torchvision import tv_tensors
from torchvision.transforms import v2

from bufsrv._errors import InvalidArgument
from bufsrv._torch.vision import callers, nvjpeg, sources, steps
from bufsrv._torch.vision.deferred import Deferred, Images
from bufsrv._torch.vision.geometry import Axis, Span

# A crop with more pixels than this for each of the result's is reduced in the worker. So a batch on
# its way takes at most twice the memory of its float32 tensor.
_MOST_PIXELS_PER_RESULT = 8

_FILES = (bytes, bytearray, memoryview)
_ARRAYS = (torch.Tensor, Image.Image, numpy.ndarray)


class OnDevice:
    """A Compose whose last steps run on the device of a bufsrv.torch.DataLoader."""

    def __init__(self, compose: Any) -> None:
        if type(compose) not in steps.COMPOSES:
            raise InvalidArgument(
                "on_device takes a torchvision Compose, of v1 or v2, and not a"
                f" {type(compose).__name__}; list the steps in one"
            )
        if not hasattr(v2.Transform, "make_params"):
            raise InvalidArgument("on_device needs torchvision 0.21 or later")
        self._compose = compose
        self._plan: _Plan | None = None

    @property
    def transforms(self) -> Any:
        """The Compose's own list of steps."""
        return self._compose.transforms

    @transforms.setter
    def transforms(self, transforms: Any) -> None:
        self._compose.transforms = transforms

    def __call__(self, *inputs: Any) -> Any:
        defers = callers.loader_has_gpu()
        unpacks = len(inputs) > 1
        try:
            return self._current_plan().run(inputs if unpacks else inputs[0], unpacks, defers)
        except Exception as error:
            callers.name_sample(error, callers.find_sample())
            raise

    def __repr__(self) -> str:
        plan = self._current_plan()
        places = [("worker", plan.in_worker), ("device", plan.on_device)]
        lines = [f"    {place}: {step!r}" for place, listed in places for step in listed]
        return "\n".join(["on_device(", *lines, ")"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": None}

    def _current_plan(self) -> _Plan:
        """Follows changes to the steps, such as a size that grows from epoch to epoch."""
        listed = list(steps.flatten(self.transforms))
        settings = listed.copy()
        for step in listed:
            settings += getattr(step, "__dict__", {}).values()
        plan = self._plan
        if plan is None or not _are_same(plan.settings, settings):
            plan = self._plan = _Plan(listed, settings)
        return plan


def _are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class _Plan:
    """Where each step runs. An input that the device cannot take goes through torchvision."""

    def __init__(self, listed: list[Any], settings: list[Any]) -> None:
        self.settings = settings
        count = steps.count_worker_steps(listed)
        self.in_worker, self.on_device = listed[:count], listed[count:]
        self._by_pillow = steps.wants_pil(listed)
        self._takes_structures = all(isinstance(step, v2.Transform) for step in self.on_device)
        self._geometry = steps.Geometry(self.on_device)
        self._effects: dict[tuple[type, int], steps.Effect | None] = {}

    def run(self, inputs: Any, unpacks: bool, defers: bool) -> Any:
        if self.in_worker:
            inputs = steps.run(self.in_worker, self._decoded(inputs), unpacks)
        if not self.on_device:
            return inputs
        if isinstance(inputs, (*_ARRAYS, *_FILES)):
            return self._transform(inputs, defers)
        if self._takes_structures:
            leaves, structure = tree_flatten(inputs)
            if (at := _find_sole_image(leaves)) is not None:
                leaves[at] = self._transform(leaves[at], defers)
                return tree_unflatten(leaves, structure)
        return steps.run(self.on_device, self._decoded(inputs), unpacks)

    def _decoded(self, inputs: Any) -> Any:
        """Decodes the input, or the part of it that v2 takes for the image, if that is a file."""
        if isinstance(inputs, (*_ARRAYS, *_FILES)):
            file = _as_file(inputs)
            return inputs if file is None else sources.decode(file, self._by_pillow)
        leaves, structure = tree_flatten(inputs)
        if not any(isinstance(leaf, (Image.Image, tv_tensors.Image)) for leaf in leaves):
            at = next((at for at, leaf in enumerate(leaves) if type(leaf) is torch.Tensor), None)
            if at is not None and _as_file(leaves[at]) is not None:
                leaves[at] = self._decoded(leaves[at])
                return tree_unflatten(leaves, structure)
        return inputs

    def _transform(self, image: Any, defers: bool) -> Any:
        """Runs the device's steps on one image or file."""
        if (file := _as_file(image)) is not None:
            jpeg = (
                sources.inspect(file, self._by_pillow) if defers and nvjpeg.is_available() else None
            )
            kind = Image.Image if self._by_pillow else torch.Tensor
            if jpeg and (effect := self._find_effect(kind, 3, jpeg.height, jpeg.width)):
                return Deferred(
                    self._draw(
                        effect, jpeg.height, jpeg.width, partial(sources.of_jpeg, file, jpeg)
                    )
                )
            image = sources.decode(file, self._by_pillow)
        described = _describe(image)
        effect = self._find_effect(*described) if described else None
        # On a CPU the kernel is quicker than Pillow's resize, but not than PyTorch's on 8 bits.
        if not described or not effect or not (defers or effect.resamples_in_pillow):
            return steps.run(self.on_device, image)
        kind, _, height, width = described
        copy = sources.of_pil if kind is Image.Image else sources.of_tensor
        images = self._draw(effect, height, width, partial(copy, image))
        if defers and (bounded := _bounded(images)):
            return Deferred(bounded)
        result = images.compute_on_cpu()
        return result.as_subclass(tv_tensors.Image) if effect.gives_tv_image else result

    def _find_effect(
        self, kind: type, channels: int, height: int, width: int
    ) -> steps.Effect | None:
        """None if the device cannot take such an image."""
        if (kind, channels) not in self._effects:
            self._effects[kind, channels] = steps.find_effect(self.on_device, kind, channels)
        return self._effects[kind, channels] if self._geometry.fits(height, width) else None

    def _draw(
        self,
        effect: steps.Effect,
        height: int,
        width: int,
        cut: Callable[[Span, Span], sources.Source],
    ) -> Images:
        rows, columns = self._geometry.draw(height, width)
        shape = len(effect.recipe.scale), rows.length, columns.length
        return Images(effect.recipe, shape, [cut(rows.span(), columns.span())])


def _as_file(image: Any) -> bytes | None:
    if isinstance(image, _FILES):
        return bytes(image)
    is_file = type(image) is torch.Tensor and image.ndim == 1 and image.dtype is torch.uint8
    return image.cpu().numpy().tobytes() if is_file else None


def _describe(image: Any) -> tuple[type, int, int, int] | None:
    """The kind, channels, height and width of a gray or RGB image with 8-bit pixels."""
    if isinstance(image, Image.Image):
        is_plain = image.mode in ("L", "RGB")
        return (Image.Image, len(image.mode), image.height, image.width) if is_plain else None
    if type(image) not in (torch.Tensor, tv_tensors.Image) or image.ndim != 3:
        return None
    channels, height, width = image.shape
    is_plain = image.is_cpu and image.dtype is torch.uint8 and channels in (1, 3)
    return (type(image), channels, height, width) if is_plain else None


def _find_sole_image(leaves: Sequence[Any]) -> int | None:
    """The index of the image, if v2 leaves all else in the sample as it is."""
    arrays = [at for at, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)]
    if not arrays or any(type(leaves[at]) is not torch.Tensor for at in arrays[1:]):
        return None
    first = leaves[arrays[0]]
    is_image = isinstance(first, Image.Image) or type(first) in (torch.Tensor, tv_tensors.Image)
    return arrays[0] if is_image else None


def _bounded(images: Images) -> Images | None:
    """The same image from a source that is not much larger than it; or None if there is none."""
    recipe, (channels, height, width), (source,) = images
    if source.jpeg or len(source.data) <= _MOST_PIXELS_PER_RESULT * channels * height * width:
        return images
    if recipe.overshoots:
        return None
    reduced = images._replace(recipe=recipe.in_bytes()).compute_on_cpu()
    whole = sources.of_tensor(reduced, Axis(height).span(), Axis(width).span())
    return images._replace(sources=[whole])
