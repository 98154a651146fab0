"""The conversions on the CPU beside NumPy, scaled down.

Arguments choose the rows whose labels have any of those words: `cpu.py "to float32" crop`.
`cpu.py integers` gives only the table of floats to integers.
"""

import functools
import itertools
import math
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from cases import CASES, Case

import bufsrv
from common import hardware, median_seconds, table, verdict

ELEMENTS = 1 << 24
FLOATS = ["float16", "float32", "float64"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
ROUNDINGS: list[Literal["trunc", "nearest"]] = ["trunc", "nearest"]


def shrink(shape: tuple[int, ...]) -> tuple[int, ...]:
    factor = max(math.prod(shape) // ELEMENTS, 1)
    if len(shape) == 2:
        return tuple(size // math.isqrt(factor) for size in shape)
    return (max(shape[0] // factor, 1), *shape[1:])


def measure(case: Case) -> tuple[float, float, float]:
    src = case.view(bufsrv.view(case.make_source("cpu", shrink(case.shape))).numpy())
    dst = np.zeros(src.shape, case.target)
    how = case.how(dst.shape)
    terms: list[Any] = [
        np.array(how[key], np.float32).reshape(case.table_shape(dst.shape))
        for key in ("scale", "offset")
        if how
    ]

    def with_numpy() -> None:
        np.copyto(dst, src * terms[0] + terms[1] if terms else src, casting="unsafe")

    def with_bufsrv() -> None:
        bufsrv.copy(src, dst, **how)

    every_core = median_seconds(with_bufsrv, 9)
    one_core, numpy = on_one_core([with_bufsrv, with_numpy], 3)
    return numpy, one_core, every_core


def on_one_core(actions: list[Callable[[], object]], count: int) -> list[float]:
    """The median seconds of each action. They take turns, since the memory's speed drifts."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    turns = [[median_seconds(action, count) for action in actions] for _ in range(3)]
    os.sched_setaffinity(0, cores)
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def measure_to_integer(source: str, target: str, elements: int) -> list[float]:
    """Our time for each rounding, over that of NumPy's truncating cast into the same array."""
    top = min(float(np.finfo(source).max), np.iinfo(target).max) / 2
    values = np.random.default_rng(0).uniform(-top if target[0] == "i" else 0, top, elements)
    src, dst = values.astype(source), np.zeros(elements, target)
    actions: list[Callable[[], object]] = [lambda: np.copyto(dst, src, casting="unsafe")]
    actions += [functools.partial(bufsrv.copy, src, dst, rounding=each) for each in ROUNDINGS]
    numpy, *ours = on_one_core(actions, min(3 * ELEMENTS // elements, 300))
    return [seconds / numpy for seconds in ours]


def report_floats_to_integers() -> None:
    sizes = {"2^10": 1 << 10, "2^16": 1 << 16, "2^24": ELEMENTS}
    ratios = {
        (source, size): [measure_to_integer(source, each, sizes[size]) for each in INTEGERS]
        for size, source in itertools.product(sizes, FLOATS)
    }
    rows = [
        [f"{size} of {source}", *(f"{trunc:.2f}, {nearest:.2f}" for trunc, nearest in row)]
        for (source, size), row in ratios.items()
    ]
    print(table(["time over NumPy's, on one core: trunc, nearest", *INTEGERS], rows))
    worst = max(max(pair) for source in FLOATS for pair in ratios[source, "2^24"])
    verdict(f"2^24 floats to integers take at most 2x NumPy's time ({worst:.2f}x)", worst <= 2)


def report_cases(cases: list[Case]) -> None:
    results = {case.label: measure(case) for case in cases}
    rows = [
        [label, f"{numpy * 1e3:.1f} ms", f"{numpy / one:.2f}x", f"{numpy / every:.1f}x"]
        for label, (numpy, one, every) in results.items()
    ]
    print(
        table(["work, cut to about 2^24 elements", "NumPy", "bufsrv, one core", "all cores"], rows)
    )
    verdict(
        "on one core, no row is slower than NumPy",
        all(one <= numpy for numpy, one, _ in results.values()),
    )


def main() -> None:
    print(f"{hardware()}; NumPy {np.__version__}\n")
    words = sys.argv[1:] or [""]
    if chosen := [case for case in CASES if any(word in case.label for word in words)]:
        report_cases(chosen)
        print()
    if words == [""] or "integers" in words:
        report_floats_to_integers()


if __name__ == "__main__":
    main()
