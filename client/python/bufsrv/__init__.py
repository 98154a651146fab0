"""Share GPU and host arrays between processes, zero-copy."""

import importlib

from bufsrv import _core
from bufsrv._array import Array
from bufsrv._buffer import Buffer, IpcHandle
from bufsrv._bundle import Bundle
from bufsrv._channel import Reader, Writer
from bufsrv._client import Client, Listing, Stats, Usage, connect
from bufsrv._errors import (
    EndOfStream,
    Error,
    InvalidArgument,
    NotFound,
    OutOfMemory,
    PermissionDenied,
    Timeout,
    Unavailable,
    WriterLost,
)
from bufsrv._local import copy, view
from bufsrv._server import Server

__version__: str = _core.version

__all__ = [
    "Array",
    "Buffer",
    "Bundle",
    "Client",
    "EndOfStream",
    "Error",
    "InvalidArgument",
    "IpcHandle",
    "Listing",
    "NotFound",
    "OutOfMemory",
    "PermissionDenied",
    "Reader",
    "Server",
    "Stats",
    "Timeout",
    "Unavailable",
    "Usage",
    "Writer",
    "WriterLost",
    "connect",
    "copy",
    "view",
]

# Tracebacks and pickles then name the public path.
for _name in __all__:
    globals()[_name].__module__ = __name__


def __getattr__(name: str) -> object:
    """`bufsrv.ray` works without an import of its own."""
    if name == "ray":
        return importlib.import_module("bufsrv.ray")
    raise AttributeError(f"module 'bufsrv' has no attribute {name!r}")
