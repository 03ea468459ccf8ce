"""A thread that makes collective calls while the main thread computes."""

import functools
import queue
import threading
import time
from collections.abc import Callable

from hpcload.comm.world import World, context_of


class Background:
    """Runs tasks in order on its own thread, which alone may use its `channel`. Collective to make.

    Every rank must submit the same tasks. The thread is a daemon, unlike an executor's, so that a
    rank which ends early still reaches the sync point at which the others learn of it.
    """

    def __init__(self, world: World, name: str) -> None:
        self._context = context_of(world)
        self.channel = self._context.side_channel()
        self._tasks: queue.Queue[tuple[Callable[[], None], threading.Event] | None] = queue.Queue()
        self.error: Exception | None = None
        self.cpu_seconds = 0.0  # that finished tasks have taken
        self._awaiting = functools.partial(self._context.channel.timer.awaiting, f"its {name}")
        self._thread = threading.Thread(target=self._run, name=f"hpcload-{name}", daemon=True)
        self._thread.start()
        context_of(world).on_close(self.close)

    def _run(self) -> None:
        for queued in iter(self._tasks.get, None):
            task, finished = queued
            try:
                if self.error is None:
                    task()
            except Exception as error:
                self.error = error
            del task, queued  # it may hold a whole checkpoint
            self.cpu_seconds = time.thread_time()
            finished.set()
            self._tasks.task_done()

    def submit(self, task: Callable[[], None]) -> threading.Event:
        """Queue a task, and return an event that is set when it ends.

        After a task has failed, later ones are skipped until `join` has raised the error.
        """
        finished = threading.Event()
        self._tasks.put((task, finished))
        return finished

    @property
    def busy(self) -> bool:
        """Whether a task is unfinished."""
        return self._tasks.unfinished_tasks > 0

    def join(self) -> None:
        """Wait for the tasks so far, and raise the first error among them."""
        with self._awaiting():
            self._tasks.join()
        error = self.error
        self.error = None
        if error is not None:
            raise error

    def close(self) -> None:
        """Finish the tasks and stop the thread. Collective."""
        self._context.forget(self.close)
        if self._thread.is_alive():
            self._tasks.put(None)
            with self._awaiting():
                self._thread.join()
            self.channel.free()
