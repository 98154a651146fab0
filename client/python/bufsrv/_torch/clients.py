"""One connection for all the loaders that were given no client, while any is at work."""

from __future__ import annotations

import weakref

from bufsrv._client import Client, connect

_by_address = weakref.WeakValueDictionary[str, Client]()


def shared_client(address: str | None = None) -> Client:
    """As connect(), but others may have the same Client, so nobody closes it."""
    client = connect(address)
    return _by_address.setdefault(client.address, client)
