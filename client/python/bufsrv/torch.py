"""PyTorch data loaders whose batches travel through the daemon's memory."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ImportError("bufsrv.torch needs PyTorch. Run: pip install torch", name="torch")

from bufsrv import _exports
from bufsrv._torch.loader import DataLoader
from bufsrv._torch.serving import serve_loader
from bufsrv._torch.shared_loader import SharedLoader

__all__ = ["DataLoader", "SharedLoader", "serve_loader"]

_exports.import_torch()  # In the middle of an epoch there may be no descriptor to import with.

for _name in __all__:
    globals()[_name].__module__ = __name__
