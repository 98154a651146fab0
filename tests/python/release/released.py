"""The build of the released commit, which scripts/build-release makes."""

import os

import pytest
from helpers import ROOT

RELEASED = ROOT / "build/released"
SOURCE = RELEASED / "source"
PROGRAM = RELEASED / "site/bufsrv/bin/bufsrv"
# A Python process with these variables imports the released package.
ENVIRONMENT = {"PYTHONPATH": str(RELEASED / "site")}

# In CI a missing build must fail.
needs_release = pytest.mark.skipif(
    not RELEASED.exists() and not os.environ.get("CI"), reason="run scripts/build-release"
)
