"""A node that runs the released commit, in a cluster of today's."""

import os
from pathlib import Path

import pytest
from helpers import MIB, ROOT
from nodes import Worker, python_path, run
from probes import check_pattern, make

import bufsrv
from bufsrv._ray.refs import fetch

RELEASED = ROOT / "build/released/site"


@pytest.mark.skipif(
    not RELEASED.exists() and not os.environ.get("CI"), reason="run scripts/build-release"
)
def test_buffers_cross_both_ways(nodes):
    def give():
        import numpy as np

        from bufsrv._ray import refs

        assert refs.__file__.startswith(str(RELEASED))
        data = np.arange(5 * MIB, dtype=np.uint32)
        return refs.share(refs.connect().put(data, device="cpu"))

    def take(ref):
        from bufsrv._ray import refs

        return refs.fetch(ref).numpy()[[0, -1]].tolist()

    old = nodes.add(PYTHONPATH=python_path(RELEASED))
    try:
        assert check_pattern(old.run(give)) == "cpu"
        for readonly in (False, True):
            assert old.run(take, make("cpu", 20 * MIB, readonly)) == [0, 5 * MIB - 1]
        todays = {"env_vars": {"PYTHONPATH": python_path(Path(bufsrv.__file__).parents[1])}}
        worker = Worker.options(runtime_env=todays, **old.placed).remote()
        assert run(worker, check_pattern, make(size=MIB)) == "cpu"
        with pytest.raises(bufsrv.Unavailable, match="agent is from an older release"):
            run(worker, lambda ref: fetch(ref, name="policy"), make(size=MIB))
    finally:
        nodes.kill(old)
