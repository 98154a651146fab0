"""The conversions on the CPU beside NumPy, scaled down."""

import math
import os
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
    one_core, numpy = median_seconds(with_bufsrv, 9), median_seconds(with_numpy, 5)
    os.sched_setaffinity(0, cores)
    return numpy, one_core, every_core


def main() -> None:
    print(f"{hardware()}; NumPy {np.__version__}\n")
    results = {case.label: measure(case) for case in CASES}
    rows = [
        [label, f"{numpy * 1e3:.1f} ms", f"{numpy / one:.1f}x", f"{numpy / every:.1f}x"]
        for label, (numpy, one, every) in results.items()
    ]
    print(
        table(["work, cut to about 2^24 elements", "NumPy", "bufsrv, one core", "all cores"], rows)
    )
    verdict(
        "no row is slower than NumPy", all(every <= numpy for numpy, _, every in results.values())
    )


if __name__ == "__main__":
    main()
