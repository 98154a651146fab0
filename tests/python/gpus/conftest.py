import os
from pathlib import Path

import pytest
from helpers import ROOT

import bufsrv

BUILT = ROOT / "build/dev/tests/cpp/simulated"


@pytest.fixture(scope="session")
def simulated_package(tmp_path_factory):
    """A folder with the package, whose extension and daemon run on tests/cpp/simulated."""
    if not BUILT.exists():
        pytest.skip("needs the build folder")
    package = tmp_path_factory.mktemp("simulated") / "bufsrv"
    (package / "bin").mkdir(parents=True)
    for path in Path(bufsrv.__file__).parent.iterdir():
        if path.name != "bin" and path.suffix != ".so":
            (package / path.name).symlink_to(path)
    (package / "_core.so").symlink_to(BUILT / "_core.so")
    (package / "bin/bufsrv").symlink_to(BUILT / "bufsrv")
    return package.parent


@pytest.fixture
def simulate(simulated_package, monkeypatch):
    """Has new processes run on such a host. tests/cpp/simulated/gpu.h lists the words."""

    def start(*words):
        path = [simulated_package, ROOT / "tests/python/support"]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, path)))
        monkeypatch.setenv("SIMULATED_GPUS", ",".join(["fresh", *words]))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("BUFSRV_REQUIRE_GPU", raising=False)

    return start
