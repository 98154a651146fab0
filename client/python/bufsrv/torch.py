"""PyTorch data loaders whose batches travel through the daemon's memory."""

import importlib.util
from collections.abc import Callable
from typing import Any

if importlib.util.find_spec("torch") is None:
    raise ImportError("bufsrv.torch needs PyTorch. Run: pip install torch", name="torch")

from bufsrv import _exports
from bufsrv._torch.loader import DataLoader
from bufsrv._torch.serving import serve_loader
from bufsrv._torch.shared_loader import SharedLoader

__all__ = ["DataLoader", "SharedLoader", "on_device", "serve_loader"]


def on_device(transform: Any) -> Callable[..., Any]:
    """Returns a transform that does what `transform`, a torchvision Compose, does.

    Under a DataLoader of this module, a worker draws the random choices, and the loader's `device`
    crops, resizes, flips and normalizes the batch. repr() shows which steps run where. An image is
    a PIL image, a uint8 tensor, or a file's bytes, which decode to RGB.
    """
    from bufsrv._torch.vision.transform import OnDevice  # which imports torchvision

    return OnDevice(transform)


_exports.import_torch()  # In the middle of an epoch there may be no descriptor to import with.

for _name in __all__:
    globals()[_name].__module__ = __name__
