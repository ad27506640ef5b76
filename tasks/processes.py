"""Leaving no process behind."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import psutil

TIDYING_SECONDS = 4


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)


def exit_on_interrupt(tidy: Callable[[], None], afterwards: Callable[[], None]) -> None:
    """On Ctrl-C or a request to terminate: call `tidy`, end all that this process started, and exit.

    An exception would not do, since the flow's threads are blocked in Ray and Prefect would wait for them.
    Nothing is lost, because stages and checkpoints count only once they are whole.
    """
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def handle(number: int, frame: FrameType | None) -> None:
        for other in signals:
            signal.signal(other, signal.SIG_IGN)
        # In a thread, because the interrupted code may hold a lock that tidying needs.
        tidying = threading.Thread(target=tidy, daemon=True)
        tidying.start()
        tidying.join(TIDYING_SECONDS)
        stopped: list[psutil.Process] = []
        while running := [process for process in descendants() if process not in stopped]:
            for process in running:  # paused first, so that none starts another in the meantime
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            stopped += running
        end(stopped)
        afterwards()
        os._exit(128 + number)

    for number in signals:
        if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup means what it says
            signal.signal(number, handle)
