"""The origin's plan for a read-only buffer: which node takes it from which."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass, field

HOP_SECONDS = 0.07  # what one more relay on a route costs, on a link of any speed


class Link:
    """The origin's own, as its last large transfer has shown it."""

    def __init__(self) -> None:
        self._bytes_per_second = 0.0

    def note(self, nbytes: int, seconds: float) -> None:
        if nbytes >= 16 << 20:  # The time of a smaller one says little about the speed.
            self._bytes_per_second = nbytes / seconds

    @property
    def hop_bytes(self) -> float:
        """What it moves in the time of a hop."""
        return max(4 << 20, self._bytes_per_second * HOP_SECONDS)


@dataclass
class _Member:
    node: str
    source: str | None = None  # the transfer that feeds it, or None for the origin
    is_whole: bool = False
    has_failed: bool = False
    is_resumed: bool = False
    began: float = field(default_factory=time.monotonic)


class Relays:
    """Routes each transfer, by its id, to the source where it should end soonest.

    A source that feeds two gives each half of its link. So a large buffer goes down one chain, and
    a small one, for which the hops cost more than the bytes, down a wide tree.
    """

    def __init__(self, nbytes: int, link: Link) -> None:
        self._nbytes, self._link = nbytes, link
        self._members: dict[str, _Member] = {}

    def node_of(self, transfer: str) -> str:
        return self._members[transfer].node

    def route(self, transfer: str, node: str) -> str | None:
        """Returns the transfer to take the data from, or None for the origin.

        To ask again says that the last source has failed. That one then gets no new work, until it
        asks again itself or is whole.
        """
        if (member := self._members.get(transfer)) is None:
            for earlier in self._members.values():
                if earlier.node == node:
                    earlier.has_failed = True
            member = self._members[transfer] = _Member(node)
        else:
            member.is_resumed = True
            # One that has been reported itself was more likely at fault than its source.
            if member.source is not None and not member.has_failed:
                self._members[member.source].has_failed = True
        member.has_failed = True  # for the search, which then passes over all that it feeds
        member.source = self._choose()
        member.has_failed = False
        return member.source

    def end(self, transfer: str, *, is_whole: bool) -> None:
        if (member := self._members.get(transfer)) is not None:
            member.is_whole, member.has_failed = is_whole, not is_whole
            if is_whole and member.source is None and not member.is_resumed:
                self._link.note(self._nbytes, time.monotonic() - member.began)

    def _choose(self) -> str | None:
        fed = defaultdict[str | None, list[str]](list)
        reached: list[tuple[str | None, int]] = [(None, 0)]  # sources, and their hops
        for transfer, member in self._members.items():
            if member.has_failed:
                continue
            if member.is_whole:
                reached.append((transfer, 0))
            else:
                fed[member.source].append(transfer)
        for source, hops in reached:  # which grows meanwhile
            reached.extend((transfer, hops + 1) for transfer in fed[source])
        hop = self._link.hop_bytes
        return min(reached, key=lambda at: at[1] * hop + len(fed[at[0]]) * self._nbytes)[0]
