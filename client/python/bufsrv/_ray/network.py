"""Where NIXL may listen. Whoever reaches its ports can read and write the agent's memory."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import socket
import struct

from ray._private.authentication.authentication_utils import is_token_auth_enabled

_SIOCGIFADDR = 0x8915


def confine_nixl(node_ip: str) -> bool:
    """Keeps NIXL to the interface that has `node_ip`, unless the user has set UCX_NET_DEVICES.

    Returns False, after a warning, if NIXL must stay off. Call it before NIXL is loaded.
    """
    if os.environ.get("UCX_NET_DEVICES"):
        return True
    if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true") or is_token_auth_enabled():
        reason = "Ray uses TLS or a token, and NIXL's ports have neither"
    elif (interface := _interface_of(node_ip)) is None:
        reason = "no interface has that as its first IPv4 address"
    else:
        os.environ["UCX_NET_DEVICES"] = interface
        return True
    logging.getLogger("bufsrv").warning(
        "bufsrv: NIXL is off on the Ray node at %s, since %s. Ray's calls carry the data. To use"
        " NIXL, set UCX_NET_DEVICES to the devices of a network that you trust, such as eth0.",
        *(node_ip, reason),
    )
    return False


def _interface_of(ip: str) -> str | None:
    """Returns the interface whose first IPv4 address is `ip`. UCX listens only on the first."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
                if socket.inet_ntoa(reply[20:24]) == ip:
                    return name
    return None
