"""Start a rank's worker processes, hand them tasks, and see that none outlives the rank."""

import fcntl
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence

from hpcload.errors import DataError
from hpcload.kernels.mapping import nameless_file
from hpcload.loader.batches.from_samples import Task
from hpcload.loader.prefetch.processes.connection import Connection, write
from hpcload.loader.prefetch.processes.pickling import pack, unpack
from hpcload.loader.prefetch.processes.rank_rows import Question
from hpcload.loader.prefetch.processes.worker import Reply
from hpcload.store.rows import Rows
from hpcload.store.schema import Name

TASKS_A_PROCESS = 2  # the next is there when one ends, however long the rank takes to get the GIL
_POLL_SECONDS = 0.5  # between checks that a silent worker is alive

_LAUNCHERS = "PMI_", "PMIX_", "OMPI_", "PRTE_", "HYDRA_", "HYDI_"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# Ctrl-C and a scheduler's warnings reach all of a job's processes. The rank decides what follows,
# and may need more batches before it saves.
_PROGRAM = """\
import signal, sys
for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
    signal.signal(number, lambda *_: None)
sys.path[:], sys.argv[:] = {path!a}, sys.argv[1:]
from hpcload.loader.prefetch.processes.worker import serve
serve({status}, {data}, {ends})
"""


def _stop(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        process.kill()
        process.wait()


def _close(*descriptors: int) -> None:
    for each in descriptors:
        os.close(each)


class _Process:
    """One worker, and the connections to it that are `free`."""

    def __init__(self, data: int, inherited: Sequence[int]) -> None:
        self._status = nameless_file()  # where the worker writes which sample it is at
        lifeline, held = os.pipe()
        weakref.finalize(self, _close, self._status, held)
        os.ftruncate(self._status, 8)
        self.free: list[Connection] = []
        ends = []
        for _ in range(TASKS_A_PROCESS):
            ours, theirs = (end.detach() for end in socket.socketpair())
            memory = nameless_file()
            self.free.append(Connection(ours, memory))
            ends.append((theirs, memory))
        path = [os.fspath(folder) for folder in sys.path]
        program = _PROGRAM.format(path=path, status=self._status, data=data, ends=ends)
        env = {k: value for k, value in os.environ.items() if not k.startswith(_LAUNCHERS)}
        try:
            # Popen uses vfork, which copies no pages and runs none of MPI's handlers for a fork.
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", program, *map(str, sys.argv)],
                stdin=subprocess.DEVNULL,
                pass_fds=[lifeline, self._status, data, *inherited, *itertools.chain(*ends)],
                env=env | _ONE_THREAD,
            )
            self.stop = weakref.finalize(self, _stop, self._popen, os.getpid())
            # However the rank ends, its end of this pipe closes, and the kernel kills the worker.
            # PR_SET_PDEATHSIG would do so as soon as the thread that started it had ended.
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, self._popen.pid)
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        finally:
            _close(lifeline, *(theirs for theirs, _ in ends))

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None

    def death(self, task: Task) -> DataError:
        """Return the error for a task that found the worker gone."""
        status = self._popen.wait()
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        index = int.from_bytes(os.pread(self._status, 8, 0), sys.byteorder) - 1
        when = f"at samples {task.indices}"
        if index >= 0:
            when = f"while making sample {index}"
        hint = ""
        if status == -signal.SIGKILL:
            hint = " Too little memory is the usual cause."
        return DataError(
            f"The loader's process {self._popen.pid} {how} {when}.{hint} The next pass starts "
            "new processes."
        )


class Pool:
    """`count` workers that share one copy of a packed builder.

    `rows` are the stores that it names, and `descriptors` those of the node memory that it maps.
    """

    def __init__(
        self,
        count: int,
        buffers: Sequence[memoryview],
        rows: Sequence[Rows],
        descriptors: Sequence[int],
    ) -> None:
        self._rows = rows
        self._changed = threading.Condition()  # guards the processes' free connections
        data = nameless_file()
        try:
            self._sizes = write(data, buffers)
            self._processes = [_Process(data, descriptors) for _ in range(count)]
        finally:
            os.close(data)

    @property
    def alive(self) -> bool:
        """Whether all workers are."""
        return all(process.alive for process in self._processes)

    def _least_busy(self) -> _Process:
        return max(self._processes, key=lambda process: len(process.free))

    def make(self, task: Task, ragged: frozenset[Name]) -> Reply:
        """Have a worker do a task, and answer its questions meanwhile. Any thread may call."""
        request = pack((task, ragged, self._sizes))
        with self._changed:
            self._changed.wait_for(lambda: self._least_busy().free)
            process = self._least_busy()
            connection = process.free.pop()
        try:
            while True:
                try:
                    connection.send_buffers(request)
                    while not connection.wait(_POLL_SECONDS):
                        if not process.alive:  # a child of its own may hold the socket open
                            raise EOFError
                    buffers = connection.receive_buffers()
                except (EOFError, ConnectionError):
                    raise process.death(task) from None
                except BaseException:
                    process.stop()  # its reply would be taken for that of the next task
                    raise
                message = unpack(buffers)
                if isinstance(message, Reply):
                    return message
                assert isinstance(message, Question)
                request = message.answer(self._rows)
        finally:
            with self._changed:
                process.free.append(connection)
                self._changed.notify()

    def close(self) -> None:
        """End the workers. Dropping the pool does the same."""
        for process in self._processes:
            process.stop()
