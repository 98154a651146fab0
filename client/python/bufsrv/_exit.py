"""Lists a program's endpoints, and at its exit settles them and their frames."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import weakref
from typing import TYPE_CHECKING

from bufsrv import _core, _failures

if TYPE_CHECKING:
    from bufsrv._channel import _Endpoint

_endpoints = weakref.WeakValueDictionary[int, "_Endpoint"]()
_registered_in: set[int] = set()  # A child of multiprocessing starts with no finalizers.


def register(endpoint: _Endpoint) -> None:
    _endpoints[id(endpoint)] = endpoint
    if os.getpid() not in _registered_in:
        _registered_in.add(os.getpid())
        multiprocessing.util.Finalize(None, _before_joining_children, exitpriority=0)


def list_endpoints() -> list[_Endpoint]:
    """Returns the writers and readers that the program has opened, and still refers to."""
    # Unlike values(), this is safe while another thread opens one.
    alive = (reference() for reference in _endpoints.valuerefs())
    return [each for each in alive if each is not None and each._handle is not None]


@atexit.register
def _settle_frames(*, every: bool = False) -> None:
    _failures.note_exit()
    _core.settle_frames_at_exit(failed=_failures.has_crashed(), all=every)


def _before_joining_children() -> None:
    """Children that read our streams would otherwise wait for us, while we wait for them."""
    if all(child.daemon for child in multiprocessing.active_children()):
        return
    _settle_frames(every=True)
    for endpoint in list_endpoints():
        endpoint._abandon()
