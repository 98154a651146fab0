"""The tensor that a transform returns when its loader will compute it on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data._utils import collate

from bufsrv._torch.vision.recipes import Recipe
from bufsrv._torch.vision.sources import Source


class Images(NamedTuple):
    """What a tensor of `shape`, ... x C x H x W, is to be computed from."""

    recipe: Recipe
    shape: tuple[int, ...]
    sources: list[Source]
    kind: type = torch.Tensor  # or tv_tensors.Image

    def compute_on_cpu(self) -> torch.Tensor:
        out = torch.empty(self.shape, dtype=self.recipe.dtype, device="cpu")
        rows = out.view(-1, 1, *self.shape[-3:])
        scratch = out.new_empty(math.prod(self.shape[-3:]), dtype=torch.uint8)
        for index, source in enumerate(self.sources):
            self.recipe.apply(source.pixels(), source.view.pack(), scratch, rows[index])
        return out.as_subclass(self.kind)


_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cpu", "is_cuda", "requires_grad")
_METHODS = ("size", "dim", "numel", "is_floating_point", "__len__")
_NEED_NO_VALUES = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES]
    + [getattr(torch.Tensor, name) for name in _METHODS]
)


class Deferred(torch.Tensor):  # type: ignore[misc]
    """A CPU tensor whose values are computed when something needs them.

    Its shape, its dtype and torch.stack() need none. After any other use, it stands for the
    computed tensor.
    """

    images: Images | None = None  # until it is computed
    _computed: torch.Tensor

    def __new__(cls, images: Images) -> Deferred:
        self: Deferred = torch.Tensor._make_wrapper_subclass(
            cls, images.shape, dtype=images.recipe.dtype, device="cpu"
        )
        self.images = images
        return self

    def compute(self) -> torch.Tensor:
        if (images := self.images) is not None:
            self._computed, self.images = images.compute_on_cpu(), None
        return self._computed

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _NEED_NO_VALUES and args[0].images is not None:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is torch.stack and (images := _stacked(*args, **kwargs)):
            return Deferred(images)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Deferred, lambda each: each.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def as_subclass(self, cls: type) -> torch.Tensor:
        """PyTorch's own does not go through __torch_function__()."""
        return self.compute().as_subclass(cls)


def pending_images(tensor: Any) -> Images | None:
    return tensor.images if isinstance(tensor, Deferred) else None


def _stacked(tensors: Sequence[Any], dim: int = 0, **others: Any) -> Images | None:
    """What torch.stack() gives, if that needs no values."""
    parts = [images for each in tensors if (images := pending_images(each))]
    if dim != 0 or others or len(parts) < len(tensors):
        return None
    recipe, shape = parts[0][:2]
    if any(part.recipe != recipe or part.shape != shape for part in parts):
        return None
    return Images(recipe, (len(parts), *shape), [each for part in parts for each in part.sources])


def collate_deferred(batch: Sequence[Any], **options: Any) -> torch.Tensor:
    if images := _stacked(batch):
        return Deferred(images)
    computed = [each.compute() if isinstance(each, Deferred) else each for each in batch]
    return collate.collate(computed, **options)


collate.default_collate_fn_map[Deferred] = collate_deferred
