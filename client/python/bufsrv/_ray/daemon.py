"""The daemon of one Ray node."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import socket
import subprocess
import threading
import time
from pathlib import Path

from bufsrv._client import Client
from bufsrv._errors import Unavailable
from bufsrv._server import spawn_daemon, temporary_folder

_LONGEST_ADDRESS = 94  # that leaves room for a socket's name
_START_SECONDS = 30


class NodeDaemon:
    """The daemon that $BUFSRV_ADDRESS names, else one that an agent starts.

    An agent's daemon outlives a killed agent, so the node keeps its names and its clients, and the
    next agent connects to it. It ends with the raylet, or after `idle_seconds` with no client and
    nothing stored. The daemon decides that itself, so no connected client loses anything.
    """

    def __init__(self, folder: Path, idle_seconds: float, raylet_socket: str) -> None:
        idle_exit = f"--idle-exit={min(idle_seconds, 1e9):f}"
        self._flags = [] if idle_seconds == math.inf else [idle_exit]
        self._raylet_socket = raylet_socket
        self._existing = os.environ.get("BUFSRV_ADDRESS")
        fits = len(os.fsencode(folder)) <= _LONGEST_ADDRESS
        self._folder = folder if fits else Path(temporary_folder(folder.name.split("-")[-1]))
        self._child: subprocess.Popen[bytes] | None = None  # kept to be reaped
        self._client: Client | None = None
        self._lock = threading.Lock()

    def connect(self) -> Client:
        """Returns the agent's one client. Starts the agent's daemon if that is not running."""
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
        """Whether a daemon has the folder's lock. Unlike connecting, this delays no idle exit."""
        try:
            with open(self._folder / "daemon.lock", "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _connect_to_ours(self) -> Client:
        # A daemon that is stopping still has the folder, and refuses clients.
        deadline = time.monotonic() + _START_SECONDS
        while True:
            self._start_unless_running()
            try:
                return Client(self._folder)
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
            time.sleep(0.05)

    def _start_unless_running(self) -> None:
        """Raises Unavailable if the daemon cannot start, as in another user's folder."""
        # The daemon stops when its standard input closes. That is a connection to the raylet, on
        # which nothing is ever sent.
        with socket.socket(socket.AF_UNIX) as lifeline:
            lifeline.connect(self._raylet_socket)
            child = spawn_daemon(self._folder, self._flags, lifeline.fileno())
        assert child.stdout is not None
        with child.stdout:  # The daemon closes the pipe when it is ready, or when it fails.
            printed = child.stdout.read().decode(errors="replace")
        if printed.endswith("ready\n"):
            self._child = child
            return
        child.wait()
        if "already running" not in printed and "just been removed" not in printed:
            raise Unavailable(f"the daemon did not start: {printed.strip()}")
