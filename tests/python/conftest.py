import contextlib
import fcntl
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import HAVE_GPU, REQUIRE_GPU, ROOT, SIMULATED, Child, channels, command

import bufsrv

# Before JAX is imported, or it takes most of the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
if SIMULATED:
    torch.cuda._lazy_init = lambda: pytest.skip("PyTorch cannot use a simulated GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAVE_GPU:
        if REQUIRE_GPU:
            pytest.fail("BUFSRV_REQUIRE_GPU=1, and there is no GPU")
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True, tryfirst=True)  # The wait is no part of the test's time limit.
def pytest_runtest_protocol(item):
    """Keeps a test that faults or fills the GPU apart from all the other workers' tests.

    Tests without the `gpu` mark count too, since examples and default devices use any GPU there is.
    A fault in any process sets the GPU's cycle counters back to 0. A kernel that spins on
    clock64(), as torch.cuda._sleep() does, then runs until they have caught up: minutes or days.
    """
    if not HAVE_GPU or not hasattr(item.config, "workerinput"):
        return (yield)
    alone = item.get_closest_marker("whole_gpu")
    shared = Path(item.config.option.basetemp).parent
    with open(shared / "gpu.lock", "w") as turn:
        # Without this line to wait in, the others could overlap for ever.
        with open(shared / "gpu-line.lock", "w") as line:
            fcntl.flock(line, fcntl.LOCK_EX)
            fcntl.flock(turn, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            fcntl.flock(turn, fcntl.LOCK_UN)  # A forked child may still have the file open.


# Of two simulated GPUs, it is the one that is not the default.
@pytest.fixture(
    params=["cuda:1"] if SIMULATED else ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def shared_server():
    with bufsrv.Server() as server:
        yield server


@pytest.fixture
def client(shared_server):
    """A client of a daemon that tests share, so that it makes its CUDA context once."""
    with bufsrv.connect(shared_server.address) as client:
        yield client
    with bufsrv.connect(shared_server.address) as client:
        for item in client.list():
            client.delete(item.name)
        for item in channels(client) if client.stats().buffers else []:
            with contextlib.suppress(bufsrv.NotFound):  # It may go by itself meanwhile.
                client.delete(item["name"])


@pytest.fixture
def serve():
    """Starts a daemon of the test's own, and returns it with a client."""
    servers = []

    def start(address=None, **flags):
        servers.append(bufsrv.Server(address, **flags))
        return servers[-1], bufsrv.connect(servers[-1].address)

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def spawn():
    """Runs Python code in a new process, with `client` connected to an address."""
    children = []

    def start(address, code, **options):
        children.append(Child(address, code, **options))
        return children[-1]

    yield start
    for child in children:
        child.kill()


@pytest.fixture
def folder():
    """Unlike tmp_path, short enough for a Unix socket."""
    path = tempfile.mkdtemp(prefix="bufsrv-test-")
    yield path
    shutil.rmtree(path)


@pytest.fixture
def default_folder(folder, monkeypatch):
    """Moves the default folder to one of the test's own, and stops any daemon there afterwards."""
    monkeypatch.setenv("BUFSRV_TMPDIR", folder)
    monkeypatch.delenv("BUFSRV_ADDRESS", raising=False)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    address = f"{folder}/bufsrv-{os.geteuid()}"
    yield address
    command("stop", "--address", address)


@pytest.fixture(scope="session")
def raw_example():
    """examples/raw_grpc.py, whose message classes the protocol's tests use too."""
    sys.path.insert(0, str(ROOT / "examples"))
    import raw_grpc

    return raw_grpc


@pytest.fixture(scope="session")
def raw_session(raw_example):
    """support/raw_session.py, which needs the example's message classes."""
    import raw_session

    return raw_session


@pytest.fixture
def side():
    """A stream that does not block with the default one."""
    # A kernel's first launch loads it, which waits for the GPU and would hide a missing fence.
    torch.cuda._sleep(1)
    warm = torch.zeros(1024, dtype=torch.int32, device="cuda").fill_(7)
    bufsrv.copy(warm, warm.clone())
    yield torch.cuda.Stream()
    torch.cuda.synchronize()
