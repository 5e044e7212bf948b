"""The threads of this process, which are lent out and kept for a while between loans.

Nothing here takes a shared lock, so a finaliser may run at any point of it.
"""

import _thread
import atexit
import threading
import time
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue

from ckptio._core.process import PerProcess

Call = Callable[[], None]
_Mailbox = SimpleQueue[tuple[Call, _thread.LockType]]

MOST_IDLE, _IDLE_SECONDS = 128, 10
# Our own reads stop within a second. A call into another library may never, and is then left behind.
_EXIT_SECONDS = 3

_idle = PerProcess(list[_Mailbox])
_lent = PerProcess(dict[_thread.LockType, Call])
"""Each loan, with the call that stops its work."""


def _end(loan: _thread.LockType) -> None:
    del _lent()[loan]
    loan.release()


def _live(mailbox: _Mailbox) -> None:
    """Do the work that comes to the mailbox, until none has come for a while."""
    thread, idle, is_kept = threading.current_thread(), _idle(), True
    while is_kept:
        try:
            work, loan = mailbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            try:
                idle.remove(mailbox)
            except ValueError:  # Somebody has just taken it.
                continue
            break
        thread.name = "ckptio_worker"
        work()
        del work
        thread.name = "ckptio-idle"
        if is_kept := len(idle) < MOST_IDLE:
            idle.append(mailbox)
        _end(loan)


def _start(mailbox: _Mailbox) -> bool:
    try:
        # Python waits for other kinds of thread before it runs the exit hook that would stop them.
        threading.Thread(target=_live, args=(mailbox,), name="ckptio_worker", daemon=True).start()
    except (RuntimeError, MemoryError):
        _end(mailbox.get()[1])
        return False
    return True


def borrow(work: Call, stop: Call, check_room: Call, *, surely: bool) -> _thread.LockType | None:
    """Run `work` on a thread, and return the loan: a lock that is held until it ends. None if refused.

    `Thread.start` waits for the new thread, which is long beside a busy one. So it is called from a bare
    thread, and a refusal may go unnoticed, unless the work must `surely` run.
    """
    (loan := threading.Lock()).acquire()
    try:
        mailbox, is_new = _idle().pop(), False
    except IndexError:
        mailbox, is_new = _Mailbox(), True
    _lent()[loan] = stop
    mailbox.put((work, loan))
    try:
        if is_new:
            check_room()
            if surely:
                return loan if _start(mailbox) else None
            _thread.start_new_thread(_start, (mailbox,))
    except (RuntimeError, MemoryError, OSError):
        _end(loan)
        return None
    return loan


def wait_for_loans(loans: Iterable[_thread.LockType], deadline: float | None = None) -> None:
    for loan in loans:
        if loan.acquire(timeout=-1 if deadline is None else max(0, deadline - time.monotonic())):
            loan.release()


@atexit.register
def _stop_all() -> None:
    """Stop all work: a thread in a native library's callback can crash Python as it finalises."""
    lent = _lent().copy()
    for stop in lent.values():
        stop()
    wait_for_loans(lent, time.monotonic() + _EXIT_SECONDS)
