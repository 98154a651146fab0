"""The daemon at ten times the usual load: 1,000 sessions, and a million names, on host memory."""

import random
import resource
import time
from collections.abc import Callable

import psutil

import bufsrv
from common import hardware, median_seconds, micros, table, verdict

Figures = dict[str, float]  # each is for one item, so it should not grow


def seconds_each(action: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) / count


def with_sessions(server: bufsrv.Server, client: bufsrv.Client, count: int) -> Figures:
    client.put([1], "x", device="cpu")
    clients: list[bufsrv.Client] = []

    def connect() -> None:
        for _ in range(count):
            clients.append(bufsrv.connect(server.address))
            clients[-1].zeros(1, "uint8", "cpu")  # an RPC, so that it has both connections

    resident = psutil.Process(server.pid).memory_info().rss
    return {
        "connect and `zeros`": seconds_each(connect, count),
        "`get`": median_seconds(lambda: client.get("x"), 5000),
        "`put`": median_seconds(lambda: client.put([1], "x", device="cpu"), 2000),
        "daemon RAM": (psutil.Process(server.pid).memory_info().rss - resident) / count,
    }


def with_names(server: bufsrv.Server, client: bufsrv.Client, count: int) -> Figures:
    source = client.zeros(1024, "uint8", "cpu")

    def fill() -> None:
        for index in range(count):
            client.convert(source, device="cpu", name=f"buffer/{index}")

    rng, resident = random.Random(0), psutil.Process(server.pid).memory_info().rss
    return {
        "`convert` to a new name": seconds_each(fill, count),
        "daemon RAM": (psutil.Process(server.pid).memory_info().rss - resident) / count,
        "`get`": median_seconds(lambda: client.get(f"buffer/{rng.randrange(count)}"), 20_000),
        "`list`": seconds_each(client.list, count),
    }


def compare(
    what: str, measure: Callable[[bufsrv.Server, bufsrv.Client, int], Figures], usual: int
) -> None:
    results = []
    for count in (usual, 10 * usual):
        with bufsrv.Server() as server, bufsrv.connect(server.address) as client:
            results.append(measure(server, client, count))
    few, many = results
    rows = [
        [key, *(f"{each[key]:,.0f} B" if "RAM" in key else micros(each[key]) for each in results)]
        for key in few
    ]
    print(table(["for each", f"{usual:,} {what}", f"{10 * usual:,}"], rows))
    verdict("no cost for each grows by more than 25%", all(many[k] <= 1.25 * few[k] for k in few))


def main() -> None:
    print(hardware(), "\n")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    compare("sessions", with_sessions, 100)
    compare("names", with_names, 100_000)


if __name__ == "__main__":
    main()
