"""Settles the frames and endpoints that a program still has when it exits."""

from __future__ import annotations

import atexit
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
        from multiprocessing import util

        _registered_in.add(os.getpid())
        util.Finalize(None, _before_joining_children, exitpriority=0)


@atexit.register
def _settle_frames(*, all: bool = False) -> None:
    _failures.note_exit()
    _core.settle_frames_at_exit(failed=_failures.has_crashed(), all=all)


def _before_joining_children() -> None:
    """Children that read our streams would otherwise wait for us, while we wait for them."""
    import multiprocessing

    if all(child.daemon for child in multiprocessing.active_children()):
        return
    _settle_frames(all=True)
    for reference in _endpoints.valuerefs():
        if (endpoint := reference()) is not None:
            endpoint._abandon()
