"""Shared by agents and workers: how to find a node's agent and files, and the errors of calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import (
    ActorDiedError,
    GetTimeoutError,
    OutOfMemoryError,
    RayError,
    RayTaskError,
    TaskCancelledError,
)

from bufsrv._errors import Error, Timeout, Unavailable

NAMESPACE = "bufsrv"
# What a call to a dead agent raises. The second is for one that Ray's memory monitor has killed.
DEATHS = (ActorDiedError, OutOfMemoryError)
AGENT_KILLED = "its agent was killed, as by Ray's memory monitor when a node runs out of memory"


def agent_name(node: str) -> str:
    return f"agent-{node}"


def find_agent(node: str) -> Any:
    try:
        return ray.get_actor(agent_name(node), namespace=NAMESPACE)
    except ValueError:
        raise lost(node, "it has no agent") from None


def node_folder() -> Path:
    """Returns this node's folder, which is in Ray's session folder."""
    context = ray.get_runtime_context()
    session = Path(context.get_temp_dir(), context.get_session_name())
    return session / f"bufsrv-{context.get_node_id()[:8]}"


def lost(node: str, why: str) -> Unavailable:
    return Unavailable(
        f"the Ray node {node} is lost, or {AGENT_KILLED}; what was shared there is gone ({why})"
    )


@contextlib.contextmanager
def calling(node: str) -> Iterator[None]:
    """Turns Ray's errors, from calls to the agent of `node`, into bufsrv's errors."""
    try:
        yield
    except TaskCancelledError:
        raise
    except RayError as error:
        error.__traceback__ = None  # Its frames are in a cycle, and keep the caller's refs.
        if isinstance(error, GetTimeoutError):
            raise Timeout("the data has yet to come; the transfer goes on, so ask again") from None
        if not isinstance(error, RayTaskError):
            raise lost(node, type(error).__name__) from error
        if isinstance(error.cause, Error):
            raise type(error.cause)(*error.cause.args) from None
        raise Unavailable(f"the agent of the Ray node {node} failed: {error.cause!r}") from error


class Directory:
    """A file for each complete copy on this node, with a reference to it.

    Workers open the copy from the file, without a call to the agent. Unlike a name in the daemon, a
    file keeps no buffer alive, so a killed agent leaks no memory.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "copies"

    def reset(self) -> None:
        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        self._folder.mkdir(exist_ok=True)
        for path in self._folder.iterdir():
            path.unlink()

    def add(self, key: str, place: str, reference: bytes) -> None:
        # Without the file, as on a full disk, workers ask the agent.
        with contextlib.suppress(OSError):
            draft = self._folder / "draft"
            draft.write_bytes(reference)
            draft.replace(self._folder / f"{key}.{place}")

    def remove(self, key: str, place: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / f"{key}.{place}").unlink()

    def find(self, key: str, place: str) -> bytes | None:
        try:
            with open(f"{self._folder}/{key}.{place}", "rb", buffering=0) as file:
                return file.read()
        except OSError:
            return None
