"""Conversions on the GPU beside PyTorch, torch.compile and CuPy, as a share of a plain copy.

Prints the table, and draws the chart of docs/performance.md.
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from cases import CASES, MORE_CASES, Case

import bufsrv
from common import hardware, table, verdict

Shares = dict[str, float]
PEERS = ("PyTorch", "torch.compile", "CuPy")


def gpu_seconds(action: Callable[[], object]) -> float:
    """The median of 15 runs, queued behind a delay so that no host time is counted."""
    action()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    torch.cuda._sleep(5_000_000)
    for event in events:
        action()
        event.record()
    torch.cuda.synchronize()
    times = [events[i].elapsed_time(events[i + 1]) for i in range(len(events) - 1)]
    return float(statistics.median(times)) / 1e3


def copy_bandwidth() -> float:
    src = torch.randint(0, 256, (1 << 30,), dtype=torch.uint8, device="cuda")
    dst = torch.empty_like(src)
    return 2 * int(src.nbytes) / gpu_seconds(lambda: dst.copy_(src))


def peer_actions(case: Case, src: Any, dst: Any) -> dict[str, Callable[[], object]]:
    how = case.how(dst.shape)
    terms = [
        torch.tensor(how[key], device="cuda").reshape(case.table_shape(dst.shape))
        for key in ("scale", "offset")
        if how
    ]

    def convert(src: Any, dst: Any, *terms: Any) -> None:
        dst[...] = src * terms[0] + terms[1] if terms else src

    torch.compiler.reset()
    compiled = torch.compile(convert, dynamic=False)
    actions: dict[str, Callable[[], object]] = {
        "PyTorch": lambda: convert(src, dst, *terms),
        "torch.compile": lambda: compiled(src, dst, *terms),
    }
    if "float8" not in case.target and "bfloat16" not in (case.source, case.target):
        arrays = [bufsrv.view(tensor).cupy() for tensor in (src, dst, *terms)]
        actions["CuPy"] = lambda: convert(*arrays)
    return actions


def measure(case: Case, bandwidth: float, with_peers: bool) -> Shares:
    src = case.view(case.make_source("cuda"))
    dst = torch.empty(src.shape, dtype=getattr(torch, case.target), device="cuda")
    how = case.how(dst.shape)
    actions: dict[str, Callable[[], object]] = {
        "bufsrv": lambda: bufsrv.copy(src, dst, stream=0, **how)
    }
    if with_peers:
        actions |= peer_actions(case, src, dst)
    if not how:
        actions["bufsrv"]()
        assert torch.equal(dst.view(torch.uint8), src.to(dst.dtype).contiguous().view(torch.uint8))
    moved = src.nbytes + dst.nbytes
    return {name: moved / gpu_seconds(action) / bandwidth for name, action in actions.items()}


def draw(results: dict[str, Shares], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.5 * len(results) + 1.2), layout="constrained")
    axes = figure.subplots()
    colours = {
        "bufsrv": "#0b7a53",
        "torch.compile": "#e69f00",
        "PyTorch": "#8c8c8c",
        "CuPy": "#56b4e9",
    }
    for place, (name, colour) in enumerate(colours.items()):
        rows = [row + 0.2 * (place - 1.5) for row in range(len(results))]
        axes.barh(
            rows,
            [100 * each.get(name, 0) for each in results.values()],
            0.2,
            label=name,
            color=colour,
        )
    axes.set_yticks(range(len(results)), list(results))
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.axvline(100, color="black", linewidth=0.6)
    axes.set_xlabel(f"% of a device-to-device copy, {torch.cuda.get_device_name()}")
    figure.legend(loc="outside upper right", ncols=len(colours), frameon=False)
    figure.savefig(path, dpi=100)


def report(results: dict[str, Shares], names: list[str]) -> float:
    rows = [
        [label, *(f"{each[name]:.0%}" if name in each else "" for name in names)]
        for label, each in results.items()
    ]
    means = [
        statistics.geometric_mean(each[name] for each in results.values() if name in each)
        for name in names
    ]
    print(
        table(["work", *names], [*rows, ["geometric mean", *(f"{mean:.0%}" for mean in means)]]),
        flush=True,
    )
    return means[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--chart", type=Path, default=Path(__file__).parents[1] / "docs/conversions.png"
    )
    parser.add_argument("--alone", action="store_true", help="skip the peers and the chart")
    options = parser.parse_args()
    bandwidth = copy_bandwidth()
    print(f"{hardware()}\nA 1 GiB copy reads and writes {bandwidth / 1e9:,.0f} GB/s.\n")

    results = {case.label: measure(case, bandwidth, not options.alone) for case in CASES}
    mean = report(results, ["bufsrv", *(() if options.alone else PEERS)])
    verdict("the geometric mean is at least 93%", mean >= 0.93)
    verdict("no row is under 80%", all(each["bufsrv"] >= 0.8 for each in results.values()))
    if not options.alone:
        close = all(each["bufsrv"] >= 0.97 * max(each.values()) for each in results.values())
        verdict("no row is more than 3% behind the best peer", close)
        draw(results, options.chart)
    print()
    report({case.label: measure(case, bandwidth, False) for case in MORE_CASES}, ["bufsrv"])


if __name__ == "__main__":
    main()
