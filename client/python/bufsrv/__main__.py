"""`python -m bufsrv` is the `bufsrv` command."""

from bufsrv._program import main

main()
