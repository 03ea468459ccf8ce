"""Keep a rank's forked children running through a signal to the whole job, until the rank exits.

Every fork since this module's import is covered, since workers may be older than the Run. While no
Run catches signals, they affect a child as usual. The handlers are in csrc/shield.h.
"""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from hpcload.kernels import shield

SIGNALS = signal.SIGUSR1, signal.SIGTERM
# A DataLoader's worker calls this first. It sets a handler for SIGTERM in the place of ours.
_TORCH_MODULE = "torch.utils.data._utils.signal_handling"
_TORCH_FUNCTION = "_set_worker_signal_handlers"

_masks: dict[int, Any] = {}  # by thread


def _block() -> None:
    _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.pop(threading.get_ident()))


def _patch_torch_workers() -> None:
    module = sys.modules.get(_TORCH_MODULE)
    set_handlers = getattr(module, _TORCH_FUNCTION, None)
    if set_handlers is None:
        return

    def set_handlers_and_shield() -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        set_handlers()
        # Its death by a signal would raise an error in the rank, even while that exits.
        shield.shield(SIGNALS, ends_itself=True)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    setattr(module, _TORCH_FUNCTION, set_handlers_and_shield)


def watch_forks(drop_handlers: Callable[[], None]) -> None:
    """Shield all later children. Each first calls `drop_handlers`, to remove those it inherited."""

    def in_parent() -> None:
        shield.note_fork()
        _unblock()

    def in_child() -> None:
        try:
            shield.become_child()
            drop_handlers()
            shield.shield(SIGNALS, ends_itself=False)
            _patch_torch_workers()
        finally:
            _unblock()

    # Blocked meanwhile, or a signal would find the child with the rank's handlers.
    os.register_at_fork(before=_block, after_in_parent=in_parent, after_in_child=in_child)


def guard() -> None:
    """Make children defer the signals. Call it once the rank has set its own handlers."""
    shield.guard(SIGNALS)


@functools.cache
def _end_children_before_they_are_joined(pid: int) -> None:
    # At exit, but after pools have ended theirs: a worker that died first might hold their lock.
    sys.modules["multiprocessing.util"].Finalize(None, shield.note_exit, exitpriority=0)


def release(leaving: bool) -> None:
    """Undo `guard`, unless the rank is `leaving`, which a repeated signal must not disturb."""
    if not leaving:
        shield.stop_guarding()
    if "multiprocessing.util" in sys.modules:
        _end_children_before_they_are_joined(os.getpid())
