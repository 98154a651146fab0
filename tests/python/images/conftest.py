import numpy as np
import pytest
from arrays import Memory
from reference import FILTERS, filter_name


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["caller", "daemon"])
def memory(request, device):
    """Where the arrays lie, and who resizes them."""
    return Memory(device, request.getfixturevalue("client") if request.param == "daemon" else None)


@pytest.fixture(params=FILTERS, ids=filter_name)
def filtering(request):
    return request.param
