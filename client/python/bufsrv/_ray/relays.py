"""The home node's plan for a read-only buffer: which node pulls it from which.

A relay is a node that passes the buffer on while it is still receiving it. The home node routes
each transfer when it starts, and again whenever it reports that its source has failed.
"""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass, field

HOP_SECONDS = 0.07  # what one more relay on a route costs, on a link of any speed


class Link:
    """The speed of the home node's link, as measured by its last large transfer."""

    def __init__(self) -> None:
        self._bytes_per_second = 0.0

    def note(self, nbytes: int, seconds: float) -> None:
        if nbytes >= 16 << 20:  # The time of a smaller one says little about the speed.
            self._bytes_per_second = nbytes / seconds

    @property
    def hop_bytes(self) -> float:
        """The bytes that the link moves in HOP_SECONDS."""
        return max(4 << 20, self._bytes_per_second * HOP_SECONDS)


@dataclass
class _Member:
    node: str
    source: str | None = None  # the transfer that feeds it, or None for the home node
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
        """Returns the transfer to take the data from, or None for the home node.

        A second call for a transfer reports that its source has failed. That source then feeds no
        new transfers, until it calls route() itself or has all the data.
        """
        if (member := self._members.get(transfer)) is None:
            for earlier in self._members.values():
                if earlier.node == node:
                    earlier.has_failed = True
            member = self._members[transfer] = _Member(node)
        else:
            member.is_resumed = True
            # If this transfer has itself been reported, its source is probably not at fault.
            if member.source is not None and not member.has_failed:
                self._members[member.source].has_failed = True
        member.has_failed = True  # so that _choose() skips it, and the transfers that it feeds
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
        for source, hops in reached:  # The list grows during the loop.
            reached.extend((transfer, hops + 1) for transfer in fed[source])
        hop = self._link.hop_bytes
        return min(reached, key=lambda at: at[1] * hop + len(fed[at[0]]) * self._nbytes)[0]
