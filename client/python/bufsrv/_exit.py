"""Settles the frames and endpoints that a program still has when it exits."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import weakref
from typing import Protocol

from bufsrv import _core, _failures


class Endpoint(Protocol):
    def _abandon(self) -> None: ...


_endpoints = weakref.WeakValueDictionary[int, Endpoint]()
_registered_in: set[int] = set()  # A child of multiprocessing starts with no finalizers.


def watch(endpoint: Endpoint) -> None:
    _endpoints[id(endpoint)] = endpoint
    if os.getpid() not in _registered_in:
        _registered_in.add(os.getpid())
        multiprocessing.util.Finalize(None, _before_joining_children, exitpriority=0)


@atexit.register
def _settle_frames(*, every: bool = False) -> None:
    _failures.note_exit()
    _core.settle_frames_at_exit(failed=_failures.has_crashed(), all=every)


def _before_joining_children() -> None:
    """Children that read our streams would otherwise wait for us, while we wait for them."""
    if all(child.daemon for child in multiprocessing.active_children()):
        return
    _settle_frames(every=True)
    for reference in _endpoints.valuerefs():
        if (endpoint := reference()) is not None:
            endpoint._abandon()
