"""A thread pool for work that mostly waits for I/O, and a safe end for its daemon threads.

`Supply`, `Listings` and the store's readers each make their own pool. An `atexit` hook stops all
pools.
"""

import atexit
import collections
import contextlib
import contextvars
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from hpcload.errors import HpcloadError

T = TypeVar("T")
U = TypeVar("U")

_IDLE_SECONDS = 2.0
_LAST_SECONDS = 2.0  # that a process which ends waits for tasks
_LOOK_SECONDS = 0.1  # between two looks at whether the process ends

_ending = threading.Event()
_in_library: set[threading.Thread] = set()
_all: weakref.WeakSet["Threads"] = weakref.WeakSet()


class Threads:
    """Runs tasks in order on up to `most` threads, while their weights sum to at most `capacity`.

    Unlike an executor's, these threads end when idle, and hold up the end of a process only
    briefly. A task must not raise.
    """

    def __init__(self, name: str, most: int, capacity: int = 0) -> None:
        self._name = name
        self._most = most
        self._capacity = capacity
        self._tasks = collections.deque[tuple[Callable[[], None], int]]()
        self._changed = threading.Condition(threading.Lock())
        self._count = 0
        self._idle = 0
        self._weight = 0  # of the tasks that are running
        self._is_waking = False
        self._is_stopped = False
        self._pid = os.getpid()
        _all.add(self)

    def stop(self) -> None:
        """Begin no more tasks."""
        self._is_stopped = True

    def is_busy(self) -> bool:
        """Tell whether a task is running in this process."""
        return self._pid == os.getpid() and self._count > self._idle

    def submit(self, task: Callable[[], None], weight: int = 0) -> None:
        """Have a task run. Any thread may call it."""
        with self._changed:
            self._tasks.append((task, weight))
            self._wake()

    def _can_begin(self) -> bool:
        if not self._tasks or self._is_stopped:
            return False
        return not self._weight or self._weight + self._tasks[0][1] <= self._capacity

    def _wake(self) -> None:
        """Wake or start one thread. Each wakes the next, so there are no more than are needed."""
        if self._is_waking or not self._can_begin():
            return
        if self._idle:
            self._is_waking = True
            self._changed.notify()
        elif self._count < self._most:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._is_waking = True
            self._count += 1

    def _next(self, done: int | None) -> tuple[Callable[[], None], int] | None:
        """Return a task, or None if the thread is to end. `done` is the last task's weight."""
        with self._changed:
            if done is None:
                self._is_waking = False
            else:
                self._weight -= done
            while not self._can_begin():
                self._idle += 1
                was_woken = self._changed.wait(_IDLE_SECONDS)
                self._idle -= 1
                self._is_waking = False
                if not was_woken and not self._can_begin():
                    self._count -= 1
                    return None
            found = self._tasks.popleft()
            self._weight += found[1]
            self._wake()
            return found

    def _work(self) -> None:
        found = self._next(None)
        while found is not None:
            task, weight = found
            task()
            del found, task  # or an idle thread would keep the task's bytes
            found = self._next(weight)

    def map(self, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """Return the results in order, or raise the first error. Tasks see the caller's context."""
        if len(items) < 2 or self._is_stopped:
            return [function(item) for item in items]
        futures = [self.begin(function, item) for item in items]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def begin(self, function: Callable[..., U], *arguments: object) -> Future[U]:
        """Have a function called in the caller's context."""
        future = Future[U]()
        context = contextvars.copy_context()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(context.run(function, *arguments))
            except BaseException as error:
                future.set_exception(error)

        self.submit(run)
        return future


def _leave_if_ending() -> None:
    if _ending.is_set() and threading.current_thread().daemon:
        raise HpcloadError("The process is ending.")


@contextlib.contextmanager
def in_library() -> Iterator[None]:
    """Enter this round calls to a C library: exit waits briefly for them, and bars new ones."""
    thread = threading.current_thread()
    _in_library.add(thread)
    try:
        _leave_if_ending()
        yield
    finally:
        _in_library.discard(thread)


def _is_any_busy(pools: list[Threads]) -> bool:
    is_reading = any(thread.is_alive() for thread in _in_library.copy())  # none is after a fork
    return is_reading or any(pool.is_busy() for pool in pools)


def wait_for(lock: threading.Lock, seconds: float = math.inf) -> None:
    """Wait until a lock is free, for some seconds at most. A daemon raises if the process ends."""
    deadline = time.monotonic() + seconds
    while not lock.acquire(timeout=_LOOK_SECONDS):
        _leave_if_ending()
        if time.monotonic() > deadline:
            return
    lock.release()


@atexit.register
def _wind_down() -> None:
    """Wait for tasks: one left in a library would abort the process, or keep h5py's lock."""
    _ending.set()
    pools = list(_all)
    for pool in pools:
        pool.stop()
    deadline = time.monotonic() + _LAST_SECONDS
    while _is_any_busy(pools) and time.monotonic() < deadline:
        time.sleep(0.002)
