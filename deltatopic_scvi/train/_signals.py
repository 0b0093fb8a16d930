"""Ctrl-C and SIGTERM during training. Both stop it and hand control back, so that a script reaches `save`."""

import ctypes
import multiprocessing
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.utilities.exceptions import SIGTERMException

TERMINATED = 128 + signal.SIGTERM
"""The status by which shells and schedulers know a process that SIGTERM ended."""

_told_to_end = threading.Event()


class Terminated(KeyboardInterrupt):
    """Training was stopped by SIGTERM."""


@contextmanager
def stopping_on_signals(*, outside_lightning: bool = False) -> Iterator[None]:
    """Turn both signals into `KeyboardInterrupt`.

    Lightning exits on either: after Ctrl-C it ignores any further one, and after SIGTERM its status is 0.
    """
    if _told_to_end.is_set() and not outside_lightning:
        raise SystemExit(TERMINATED)
    in_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread
    }
    if outside_lightning and handlers.get(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _raise_as_lightning_does)
    try:
        yield
    except SIGTERMException:
        # A pool's worker would go back to waiting for tasks, while its parent waits for it to end.
        if multiprocessing.parent_process() is not None:
            raise SystemExit(TERMINATED) from None
        _told_to_end.set()
        _fail_at_exit()
        raise Terminated from None
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    finally:
        for number, handler in handlers.items():
            if handler is not None:
                signal.signal(number, handler)


def _raise_as_lightning_does(*_: object) -> None:
    raise SIGTERMException


def _fail_at_exit() -> None:
    """Have the C library end the process with a failing status, after Python has closed its files.

    Python's own exit handlers can set the status only by skipping that. Windows never delivers SIGTERM.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(TERMINATED), None)
