"""An agent's movers, and the choice between them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

from bufsrv._ray.chunks import Chunks, Payload
from bufsrv._ray.mover import ChunkMover, MoverFailed, Peer, collect_on_error
from bufsrv._ray.nixl_mover import NixlMover

_SMALLEST_FOR_NIXL = 1 << 20  # For less, one Ray call is quicker than NIXL's connecting.
_NIXL_RETRY_SECONDS = 60


class Movers:
    """Uses NIXL where both ends have it and it works, and otherwise Ray's calls."""

    def __init__(self, uses_nixl: bool) -> None:
        self.ray = ChunkMover()
        self.nixl = NixlMover() if uses_nixl else None
        self._nixl_retry_at: dict[str, float] = {}  # by source node, after a failure

    def offers_nixl(self, source: Payload) -> bool:
        array = source.array
        is_suited = array._handle.contiguous and array.nbytes > _SMALLEST_FOR_NIXL
        return self.nixl is not None and is_suited

    async def pull(
        self, remainder: Callable[[], Chunks], node: str, by_ray: Peer, by_nixl: Peer | None
    ) -> None:
        """Moves the chunks that `remainder` gives, from that node."""
        if self.nixl and by_nixl and time.monotonic() > self._nixl_retry_at.get(node, 0):
            try:
                with collect_on_error():
                    return await self.nixl.pull(remainder(), by_nixl)
            except MoverFailed as error:
                self._nixl_retry_at[node] = time.monotonic() + _NIXL_RETRY_SECONDS
                logging.getLogger("bufsrv").warning(
                    "bufsrv: NIXL failed to bring data from the Ray node %s (%s). Ray's calls take"
                    " over for the next %d s.",
                    *(node, str(error), _NIXL_RETRY_SECONDS),
                )
        await self.ray.pull(remainder(), by_ray)

    async def answer(self, mover: str, source: Payload, *message: Any) -> Any:
        if mover == "ray":
            return await self.ray.answer(source, *message)
        if self.nixl is None:
            return "NIXL is off on that node"
        return await self.nixl.answer(source, *message)

    def close_ports(self) -> None:
        """Closes NIXL's ports. The next transfer opens them again."""
        if self.nixl is not None:
            self.nixl.close()
