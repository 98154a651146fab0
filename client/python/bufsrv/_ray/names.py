"""Publishes a node's copies under names, each at most once and never out of order."""

from __future__ import annotations

import hashlib
import json
import threading
from pathlib import Path
from typing import NamedTuple

from bufsrv._client import Client
from bufsrv._ray import copies
from bufsrv._ray.copies import Copy


class Stamp(NamedTuple):
    """Orders the refs that were shared on one home node."""

    name: str  # in the home node's daemon, or empty
    version: int
    shared_at: int  # by that node's monotonic clock, which outlasts its agent

    def is_after(self, other: Stamp) -> bool:
        if self.name and self.name == other.name and self.version != other.version:
            return self.version > other.version
        return self.shared_at > other.shared_at


class Names:
    """Thread-safe. For each name, a file has the stamp of the last ref from each home node.

    It is a file because the daemon, and so its names, may outlive the agent.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "names"
        self._folder.mkdir(exist_ok=True)
        self._lock = threading.Lock()

    def publish(
        self, client: Client, name: str, copy: Copy, home: str, stamp: Stamp, *, is_local: bool
    ) -> None:
        """Gives the copy that name in the client's daemon, unless the name is up to date.

        A name is up to date once it has had this ref, or a newer one from `home`. `is_local` is
        whether `home` is this node.
        """
        path = self._folder / hashlib.sha256(name.encode()).hexdigest()
        is_in_daemon = copy.address == client.address
        with self._lock:
            stamps = {}
            if any(each.name == name for each in client.list(name)):
                if is_local and is_in_daemon and stamp.name == name:
                    return  # The maker has published it here, and perhaps a newer one since.
                if path.exists():
                    stamps = json.loads(path.read_text())
                if home in stamps and not stamp.is_after(Stamp(*stamps[home])):
                    return
            # Written before publishing, so that on a full disk the name stays as it is.
            draft = self._folder / "draft"
            draft.write_text(json.dumps(stamps | {home: stamp}))
            if not is_in_daemon:
                copy = copies.duplicate(client, copy, copy.place)
            with copies.open_reference(copy.reference) as stored:
                stored.publish(name, stored.metadata)
            draft.replace(path)
