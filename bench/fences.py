"""What it costs to name no stream. For a driver before 555, set LD_AUDIT to bin/driver_525."""

import time

import torch

import bufsrv
from common import hardware, median_seconds, micros, table

SLOW = 100_000_000  # cycles: about a twentieth of a second


def drop_during_a_kernel(client: bufsrv.Client) -> tuple[float, float]:
    """The seconds that the drop takes, and the cores that the process uses meanwhile and after."""
    view = client.get("x").torch()
    torch.cuda._sleep(SLOW)
    start, cpu = time.perf_counter(), time.process_time()
    del view
    dropped = time.perf_counter()
    while not torch.cuda.current_stream().query():
        time.sleep(0.005)
    return dropped - start, (time.process_time() - cpu) / (time.perf_counter() - start)


def main() -> None:
    print(hardware(), "\n")
    tensor, stream = torch.zeros(1, device="cuda"), torch.cuda.current_stream()
    with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
        client.put(tensor, "x")
        times, cores = zip(*(drop_during_a_kernel(client) for _ in range(21)), strict=True)
        idle = {
            "`view`": lambda: bufsrv.view(tensor),
            "`view`, with its stream named": lambda: bufsrv.view(tensor, stream),
            "`get().torch()`, and the drop": lambda: client.get("x").torch(),
        }
        rows = [
            [f"{name}, when idle", micros(median_seconds(call, 5000))]
            for name, call in idle.items()
        ]
    rows.append(["a drop while a kernel runs", micros(sorted(times)[10])])
    rows.append(["cores in use until that kernel ends", f"{sum(cores) / len(cores):.2f}"])
    print(table(["", "cost"], rows))


if __name__ == "__main__":
    main()
