"""Tells a program that has failed from one that has finished, for its writers and frames.

The library learns the exit status from exit(). This module covers what that misses: exceptions,
threads, multiprocessing's children, and an exit that waits for its own readers.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn

from bufsrv import _core

_ENDS_ITERATION = (StopIteration, StopAsyncIteration, GeneratorExit)


class _Program:
    """What is known so far."""

    is_watched = False
    is_watched_as_child = False
    exit_failed = False  # as far as is known without the status
    exit_is_signalled = False
    thread_hook: object = None
    guessed_at = -1.0


def fails_writer(error: BaseException | None) -> bool:
    """Whether `error` cuts a stream short."""
    return _is_failure(error.code) if isinstance(error, SystemExit) else error is not None


def fails_frame(error: BaseException | None) -> bool:
    """Whether `error` leaves the frame in hand unfinished."""
    if isinstance(error, SystemExit) and not _is_failure(error.code):
        return _has_signal_handler(frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return error is not None and not isinstance(error, _ENDS_ITERATION)


def drop_is_failure(
    error: BaseException | None, caller: FrameType | None, is_frame: bool
) -> bool | None:
    """Judges a writer or a frame that is being dropped. None leaves it to the exit status.

    The extension calls it while `error` is being raised, and when the program's own code has ended:
    then `caller` is None, or is multiprocessing's.
    """
    if error is not None:
        fails = fails_frame if is_frame else fails_writer
        return fails(error) and not isinstance(error, _ENDS_ITERATION)
    if caller is None:
        # SystemExit has just let go of the functions that it came through.
        if time.monotonic() > _Program.guessed_at + 0.5:
            _Program.guessed_at = time.monotonic()
            _core.guess_exit_later(_seems_to_fail(), closes_all=False)
        return None
    return bool(caller.f_locals.get("exitcode")) or (is_frame and _Program.exit_is_signalled)


def is_cleaning_up_after_failure() -> bool:
    """Whether the caller is an exit handler or a finalizer of a program that has failed."""
    main = threading.main_thread()
    return threading.get_ident() == main.ident and not main.is_alive() and _seems_to_fail()


def watch_program() -> None:
    """Call it before opening an endpoint. What it wraps goes on working as it did."""
    if threading.excepthook is not _Program.thread_hook:
        threading.excepthook = _Program.thread_hook = _noting_failure(threading.excepthook)
    if not _Program.is_watched:
        _Program.is_watched = True
        sys.exit = _noting_status(sys.exit)
    # A forked child has inherited the wrappers above, but perhaps not these.
    if _Program.is_watched_as_child:
        return
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        _Program.is_watched_as_child = True
        _core.note_child_runner(process.BaseProcess._bootstrap.__code__)
        os._exit = _finishing_first(os._exit)


def _forget_parents_ending() -> None:
    _Program.exit_failed = _Program.exit_is_signalled = False


os.register_at_fork(after_in_child=_forget_parents_ending)


def _is_failure(code: object) -> bool:
    return not (code is None or (isinstance(code, int) and code == 0))


def _seems_to_fail() -> bool:
    return _Program.exit_failed or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


def _has_signal_handler(frames: Iterable[FrameType]) -> bool:
    """A handler is known by its argument: the frame that it has interrupted."""
    for frame in frames:
        names = frame.f_code.co_varnames[: frame.f_code.co_argcount + 1]
        for value in map(frame.f_locals.get, names if frame.f_back else ()):
            if any(each is frame.f_back for each in (value if type(value) is tuple else [value])):
                return True
    return False


def _noting_failure(hook: Callable[[Any], object]) -> Callable[[Any], object]:
    def excepthook(arguments: Any) -> object:
        if fails_writer(arguments.exc_value):
            _core.note_thread_failure()
        return hook(arguments)

    return excepthook


def _noting_status(leave: Callable[[Any], NoReturn]) -> Any:
    @functools.wraps(leave)
    def exit(status: object = None, /) -> NoReturn:
        caller = sys._getframe().f_back
        if threading.current_thread() is threading.main_thread():
            _Program.exit_failed = _is_failure(status)
            if not _is_multiprocessing(caller):  # which only passes on a spawned child's status
                stack = (frame for frame, _ in traceback.walk_stack(caller))
                _Program.exit_is_signalled = _has_signal_handler(stack)
                _core.set_exit_is_signalled(_Program.exit_is_signalled)
        leave(status)

    return exit


def _finishing_first(leave: Callable[[int], NoReturn]) -> Any:
    """A child from 'fork' or 'forkserver' ends with os._exit(), which runs no exit handler."""

    @functools.wraps(leave)
    def _exit(status: int) -> NoReturn:
        try:
            if _is_multiprocessing(sys._getframe().f_back):  # The program's own call is a death.
                _core.finish_before_exit(status)
        finally:
            leave(status)

    return _exit


def _is_multiprocessing(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__package__") == "multiprocessing"


@atexit.register
def _expect_exit() -> None:
    if _Program.is_watched:
        # Python forgets the exception before finalizers run.
        _Program.exit_failed = _seems_to_fail()
        _core.guess_exit_later(_Program.exit_failed, closes_all=True)
