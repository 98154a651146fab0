"""The conversions on the CPU beside NumPy, scaled down.

Arguments choose the rows whose labels have any of those words: `cpu.py "to float32" crop`.
"""

import math
import os
import statistics
import sys
from typing import Any

import numpy as np
from cases import CASES, Case

import bufsrv
from common import hardware, median_seconds, table, verdict

ELEMENTS = 1 << 24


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

    cores = os.sched_getaffinity(0)
    every_core = median_seconds(with_bufsrv, 9)
    os.sched_setaffinity(0, [min(cores)])
    # They take turns, since the memory's speed drifts.
    turns = [(median_seconds(with_bufsrv, 3), median_seconds(with_numpy, 3)) for _ in range(3)]
    one_core, numpy = map(statistics.median, zip(*turns, strict=True))
    os.sched_setaffinity(0, cores)
    return numpy, one_core, every_core


def main() -> None:
    print(f"{hardware()}; NumPy {np.__version__}\n")
    chosen = [case for case in CASES if any(word in case.label for word in sys.argv[1:] or [""])]
    results = {case.label: measure(case) for case in chosen}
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


if __name__ == "__main__":
    main()
