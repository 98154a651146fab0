"""What a node's environment chooses for its agent."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass

from bufsrv._errors import InvalidArgument


@dataclass(frozen=True)
class Settings:
    idle_seconds: float = 60
    uses_nixl: bool = False

    @classmethod
    def read(cls) -> Settings:
        """Raises InvalidArgument, which names the variable. An empty one is as if unset."""
        mover = os.environ.get("BUFSRV_RAY_MOVER") or "ray"
        if mover not in ("ray", "nixl"):
            raise InvalidArgument(f"BUFSRV_RAY_MOVER must be 'ray' or 'nixl', not {mover!r}")
        idle = os.environ.get("BUFSRV_RAY_IDLE_SECONDS") or cls.idle_seconds
        with contextlib.suppress(ValueError):
            if float(idle) >= 1:
                return cls(float(idle), mover == "nixl")
        raise InvalidArgument(f"BUFSRV_RAY_IDLE_SECONDS must be 1 or more, or 'inf', not {idle!r}")
