import os
import subprocess
import sys

import psutil
import pytest
from helpers import ROOT, command, eventually, report

SECONDS = float(os.environ.get("BUFSRV_SOAK_SECONDS", "10"))


@pytest.mark.timeout(SECONDS + 400)
def test_a_soak_leaves_the_daemon_as_it_was(serve, device):
    server, client = serve(memory_limit="256MiB", pool_ttl="200ms", ticket_ttl=1)
    client.convert(client.put([1], device=device))  # A CUDA context has descriptors and threads.
    eventually(lambda: client.stats().reserved_bytes == 0)
    daemon = psutil.Process(server.pid)

    def footprint():
        return daemon.num_fds(), daemon.parent().num_fds(), daemon.num_threads()

    before, resident = footprint(), daemon.memory_info().rss
    soak = [sys.executable, ROOT / "tests/python/support/soak.py", server.address, device]
    subprocess.run([*soak, str(SECONDS), "1"], check=True)

    eventually(lambda: client.stats().clients == 1)
    command("rm", "--address", server.address, *(item["name"] for item in report(client, "ls")))
    eventually(lambda: client.stats().reserved_bytes == 0 and footprint()[:2] == before[:2])
    # gRPC keeps up to eight pollers, and two threads for each core in each of its two pools.
    eventually(lambda: footprint()[2] <= before[2] + 8 + 4 * os.cpu_count())
    assert (server.pid, client.stats().buffers) == (daemon.pid, 0)
    print(f"Descriptors and threads went from {before} to {footprint()},", end=" ")
    print(f"and resident memory from {resident >> 20} to {daemon.memory_info().rss >> 20} MiB")
