"""Host memory that crosses to a GPU again and again gets pinned, and stays correct."""

import os

import numpy as np
import pytest
import torch
from helpers import MIB, eventually

import bufsrv

pytestmark = pytest.mark.gpu


def test_a_buffer_is_pinned_at_its_second_crossing_and_its_memory_comes_back(serve):
    _, client = serve(pool_ttl="10ms")
    buf = client.empty(8 * MIB, "uint8", "cpu")
    out = torch.empty(8 * MIB, dtype=torch.uint8, device="cuda")
    for value in range(4):
        buf.numpy()[:] = value
        bufsrv.copy(buf, out)
        assert buf.torch().is_pinned() == (value > 0)
        assert out.min() == out.max() == value
        assert client.convert(buf, "float16", device="cuda").torch().mean() == value
    bufsrv.copy(out + 1, buf)
    assert set(buf.numpy()) == {4}
    del buf
    eventually(lambda: client.stats().reserved_bytes == 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_a_pinned_buffer(client):
    buf = client.put(np.full(4 * MIB, 7, "uint8"), device="cpu")
    out = torch.empty(4 * MIB, dtype=torch.uint8, device="cuda")
    for _ in range(2):
        bufsrv.copy(buf, out)
    assert buf.torch().is_pinned()
    view = buf.numpy()
    if (pid := os.fork()) == 0:
        os._exit(int(view[-1]))
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


def test_a_pinned_slot_is_not_reused_before_its_upload_has_run(serve, side):
    _, client = serve()
    writer = client.writer("c", 4 * MIB, slots=1, device="cpu")
    reader = client.reader("c")

    def is_pinned():
        writer.send(np.zeros(4 * MIB, "uint8"))
        return reader.recv().torch().is_pinned()

    eventually(is_pinned)
    uploads = []
    for value in range(5):
        writer.send(np.full(4 * MIB, value, "uint8"))
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            uploads.append(reader.recv().torch().cuda(non_blocking=True))
    side.synchronize()
    assert [each.unique().tolist() for each in uploads] == [[value] for value in range(5)]
