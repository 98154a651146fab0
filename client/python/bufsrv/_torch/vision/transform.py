"""The transform that on_device() returns."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from PIL import Image
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import tv_tensors
from torchvision.transforms import v2

from bufsrv._errors import InvalidArgument
from bufsrv._torch.vision import callers, inputs, nvjpeg, sources, steps
from bufsrv._torch.vision.deferred import Deferred, Images, collate_deferred
from bufsrv._torch.vision.geometry import Axis, Span

# A crop with more pixels than this for each of the result's is reduced in the worker. So a batch on
# its way takes at most twice the memory of its float32 tensor.
_MOST_PIXELS_PER_RESULT = 8


class _DeferredImage(Deferred, tv_tensors.Image):  # type: ignore[misc]
    """What v2 takes for an image. It gives its results this type too, with their values."""

    def compute(self) -> torch.Tensor:
        if self.images is None and "_computed" not in vars(self):
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
                self._computed = torch.Tensor._make_subclass(tv_tensors.Image, self)
        return super().compute()


default_collate_fn_map[_DeferredImage] = collate_deferred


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

    def __call__(self, *given: Any) -> Any:
        defers = callers.loader_has_gpu()
        unpacks = len(given) > 1
        try:
            return self._current_plan().run(given if unpacks else given[0], unpacks, defers)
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
        self._takes_structures = all(isinstance(step, v2.Transform) for step in self.on_device)
        self._geometry = steps.Geometry(self.on_device)
        self._effects: dict[tuple[type, int], steps.Effect | None] = {}

    def run(self, sample: Any, unpacks: bool, defers: bool) -> Any:
        if self.in_worker:
            sample = steps.run(self.in_worker, self._decoded(sample), unpacks)
        if not self.on_device:
            return sample
        if inputs.is_single(sample):
            return self._transform(sample, defers)
        if self._takes_structures:
            leaves, structure = tree_flatten(sample)
            if (at := inputs.find_sole_image(leaves)) is not None:
                leaves[at] = self._transform(leaves[at], defers)
                return tree_unflatten(leaves, structure)
        return steps.run(self.on_device, self._decoded(sample), unpacks)

    @cached_property
    def _by_pillow(self) -> bool:
        return steps.wants_pil(self.in_worker + self.on_device)

    def _decoded(self, sample: Any) -> Any:
        leaves, structure = tree_flatten(sample)
        if (at := inputs.find_file(leaves)) is None:
            return sample
        leaves[at] = sources.decode(inputs.bytes_of(leaves[at]), self._by_pillow)
        return tree_unflatten(leaves, structure)

    def _transform(self, image: Any, defers: bool) -> Any:
        """Runs the device's steps on one image or file."""
        if inputs.is_file(image):
            file = inputs.bytes_of(image)
            if defers and nvjpeg.is_available() and (images := self._draw_for_jpeg(file)):
                return _deferred(images)
            image = sources.decode(file, self._by_pillow)
        pixels = inputs.describe(image)
        effect = pixels and self._find_effect(pixels)
        if not pixels or not effect or not (defers or _gains_on_cpu(effect, pixels)):
            return steps.run(self.on_device, image)
        copy = sources.of_pil if pixels.kind is Image.Image else sources.of_tensor
        images = self._draw(effect, pixels, partial(copy, image))
        bounded = _bounded(images) if defers else None
        return _deferred(bounded) if bounded else images.compute_on_cpu()

    def _draw_for_jpeg(self, file: bytes) -> Images | None:
        if (jpeg := sources.inspect(file, self._by_pillow)) is None:
            return None
        kind = Image.Image if self._by_pillow else torch.Tensor
        pixels = inputs.Pixels(kind, 3, jpeg.height, jpeg.width)
        effect = self._find_effect(pixels)
        return effect and self._draw(effect, pixels, partial(sources.of_jpeg, file, jpeg))

    def _find_effect(self, pixels: inputs.Pixels) -> steps.Effect | None:
        """None if the device cannot take such an image."""
        key = pixels.kind, pixels.channels
        if key not in self._effects:
            self._effects[key] = steps.find_effect(self.on_device, *key)
        return self._effects[key] if self._geometry.fits(pixels.height, pixels.width) else None

    def _draw(
        self,
        effect: steps.Effect,
        pixels: inputs.Pixels,
        cut: Callable[[Span, Span], sources.Source],
    ) -> Images:
        rows, columns = self._geometry.draw(pixels.height, pixels.width)
        shape = pixels.channels, rows.length, columns.length
        return Images(effect.recipe, shape, [cut(rows.span(), columns.span())], effect.kind)


def _gains_on_cpu(effect: steps.Effect, pixels: inputs.Pixels) -> bool:
    """The kernel is quicker than Pillow's resize, but not than PyTorch's on 8 bits.

    Copying a large image out of Pillow takes more time than the kernel saves.
    """
    return effect.resamples_in_pillow and pixels.height * pixels.width <= 1 << 20


def _deferred(images: Images) -> Deferred:
    return Deferred(images) if images.kind is torch.Tensor else _DeferredImage(images)


def _bounded(images: Images) -> Images | None:
    """The same image from a source that is not much larger than it; or None if there is none."""
    recipe, (channels, height, width), (source,), _ = images
    if len(source.data) <= _MOST_PIXELS_PER_RESULT * channels * height * width:
        return images
    if recipe.overshoots:
        return None
    reduced = Images(recipe.in_bytes(), images.shape, images.sources).compute_on_cpu()
    whole = sources.of_tensor(reduced, Axis(height).span(), Axis(width).span())
    return images._replace(sources=[whole])
