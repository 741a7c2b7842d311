"""Turn a request to stop into an exception on the main thread, so that the jobs clean up after themselves."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
RETRY_SECONDS = 0.05


class Interrupted(KeyboardInterrupt):
    """A kind of KeyboardInterrupt, because libraries know to let that through."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@dataclass
class _State:
    pending: int | None = None
    interruptible: bool = False


_state = _State()


def install() -> None:
    for number in STOP_SIGNALS:
        # `nohup` and a shell's background jobs ignore signals on purpose.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _receive)
    signal.signal(signal.SIGALRM, _deliver)
    sys.unraisablehook = _report_unraisable


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise Interrupted if a signal came before this block, or comes during it. Outside, signals wait."""
    try:
        _state.interruptible = True
        _deliver()
        yield
    finally:
        _state.interruptible = False
        if (number := _state.pending) is not None:
            # Signals often come in pairs, and the second must not cut short the report of the first.
            for repeat in STOP_SIGNALS:
                signal.signal(repeat, lambda *_: None)
            signal.setitimer(signal.ITIMER_REAL, 0)
            _state.pending = None
            # Whatever else went wrong may be the interruption in disguise, as an ImportError for one.
            raise Interrupted(number)


def _receive(number: int, _frame: object) -> None:
    if _state.pending is None:
        _state.pending = number
        # Python drops an exception that is raised in a destructor or in a callback from C, as during
        # compilation. So it is raised again until it takes.
        signal.setitimer(signal.ITIMER_REAL, RETRY_SECONDS, RETRY_SECONDS)
        _deliver()


def _deliver(*_: object) -> None:
    # Code that is handling an exception is cleaning up, and must be left to finish.
    if _state.pending is not None and _state.interruptible and sys.exception() is None:
        raise Interrupted(_state.pending)


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    if _state.pending is None:
        sys.__unraisablehook__(unraisable)
