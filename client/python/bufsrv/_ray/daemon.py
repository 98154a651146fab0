"""The daemon of one Ray node."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
import threading
import time
from pathlib import Path

from bufsrv._client import Client
from bufsrv._errors import Unavailable
from bufsrv._server import Server

_LONGEST_ADDRESS = 94  # that leaves room for a socket's name
_START_SECONDS = 30


class NodeDaemon:
    """The one that $BUFSRV_ADDRESS names, else one of our own.

    Ours ends with this process, or after `idle_seconds` with no client and nothing stored. It makes
    that choice itself, so no client that has got in loses anything by it.
    """

    def __init__(self, folder: Path, idle_seconds: float) -> None:
        self._idle_exit = None if idle_seconds == math.inf else f"{min(idle_seconds, 1e9):f}"
        self._existing = os.environ.get("BUFSRV_ADDRESS")
        fits = len(os.fsencode(folder)) <= _LONGEST_ADDRESS
        self._folder = folder if fits else Path(tempfile.gettempdir(), folder.name)
        self._server: Server | None = None
        self._client: Client | None = None
        self._lock = threading.Lock()

    def connect(self) -> Client:
        """Starts our own, if it is not running. One client serves all, and so do its mappings."""
        with self._lock:
            if self._client is not None:
                with contextlib.suppress(Unavailable):
                    self._client.stats()
                    return self._client
            self._client = Client(self._existing) if self._existing else self._connect_to_ours()
            return self._client

    def disconnect(self) -> None:
        """Drops our client, so that the daemon may go idle."""
        self._client = None

    def is_ours_running(self) -> bool:
        return self._server is not None and self._server._process.poll() is None

    def _connect_to_ours(self) -> Client:
        if self._server is not None:
            with contextlib.suppress(Unavailable):
                return Client(self._folder)
        self._server = self._start()
        return Client(self._folder)

    def _start(self) -> Server:
        # The daemon of an agent that was killed may still have the folder.
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                return Server(self._folder, idle_exit=self._idle_exit)
            except Unavailable as error:
                if "already running" not in str(error) or time.monotonic() > deadline:
                    raise
            time.sleep(0.05)
