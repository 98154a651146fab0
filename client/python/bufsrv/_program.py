"""The `bufsrv` program that is installed with the package."""

import os
import sys
from typing import NoReturn

PROGRAM = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin", "bufsrv")


def main() -> NoReturn:
    os.execv(PROGRAM, ["bufsrv", *sys.argv[1:]])
