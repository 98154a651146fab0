from concurrent.futures import ThreadPoolExecutor

import pytest
from replicas import Replica


@pytest.fixture
def replica(client):
    """Starts a replica, by default of "f" with NumPy, and returns a stub for it."""
    started = []

    def start(function, name="f", client=client, framework="numpy", **options):
        started.append(Replica(client.address, name, function, framework=framework, **options))
        return client.stub(name)

    yield start
    for each in started:
        each.close()


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(320)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)
