"""The exceptions. The extension finds them here by name."""


class Error(Exception):
    """The base of every error that bufsrv raises."""


class NotFound(Error, KeyError):
    """No such name, or an expired reference."""

    __str__ = Exception.__str__  # KeyError's would put the message in quotes


class InvalidArgument(Error, ValueError):
    """A bad shape, dtype, name, file or array; a closed Buffer or Client; or past a limit."""


class OutOfMemory(Error, MemoryError):
    """No room. The message says what was asked, what is free, and who holds the most."""


class Timeout(Error, TimeoutError):
    """A wait ran out, or a poll found nothing."""


class Unavailable(Error, ConnectionError):
    """No daemon, or it died; no such GPU; or a parent's GPU or endpoint in a forked child."""


class PermissionDenied(Error, PermissionError):
    """The daemon refuses this user; a file may not be read; or a pickle is not trusted."""


class EndOfStream(Error, EOFError):
    """A channel's last open writer has closed."""


class WriterLost(Error, ConnectionError):
    """A channel's writer has died or failed, or was never closed."""


class RemoteError(Error):
    """A served function has raised, or the call has killed its replicas. It has the traceback."""


class BadIndex(InvalidArgument, IndexError):
    """Python expects an IndexError from a subscript."""


class NotExportable(InvalidArgument, BufferError):
    """DLPack expects a BufferError from a producer that refuses."""
