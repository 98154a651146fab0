"""Replicas for tests, and what `top` says of them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from helpers import eventually, report

import bufsrv


class Replica:
    """Serves a name on a thread, with a client of its own."""

    def __init__(self, address, name, function, **options):
        self.client = bufsrv.connect(address)
        self._thread = ThreadPoolExecutor(1)
        self.ended = self._thread.submit(self.client.serve, name, function, **options)

    def close(self):
        self.client.close()
        try:
            self.ended.result(30)
        except bufsrv.InvalidArgument as error:
            if "client is closed" not in str(error):  # as it may be before the thread has begun
                raise
        self._thread.shutdown()


class Gated:
    """A function that records its arguments, and returns them once it has been opened."""

    def __init__(self):
        self.seen = []
        self._gate = threading.Event()
        self.open = self._gate.set

    def __call__(self, request):
        self.seen.append(request)
        assert self._gate.wait(60)
        return request

    def occupy(self, threads, stub):
        """Returns once a call, of -1, is running."""
        future = threads.submit(stub, np.array(-1))
        eventually(lambda: self.seen)
        return future


def service(client, name="f"):
    """The name's row in `top`, or None."""
    rows = report(client, "top", "--interval", "0.01")["services"]
    return next((row for row in rows if row["name"] == name), None)


def wait_for(client, name="f", **wanted):
    def is_so():
        row = service(client, name) or {"replicas": []}
        return wanted.items() <= (row | {"replicas": len(row["replicas"])}).items()

    eventually(is_so)
