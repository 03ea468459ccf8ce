"""A worker process: it makes the batches that its rank asks for, and never starts MPI."""

import mmap
import select
import traceback
from collections import deque
from typing import Any, NamedTuple, NoReturn

import mpi4py

from hpcload.comm.mpi import MPI
from hpcload.errors import DataError, HpcloadError
from hpcload.loader.batches.faults import copy_findings
from hpcload.loader.batches.from_samples import FromSamples, Task
from hpcload.loader.prefetch.processes.connection import Connection, mapped
from hpcload.loader.prefetch.processes.pickling import pack, unpack
from hpcload.loader.prefetch.processes.rank_rows import RankRows
from hpcload.store.schema import Name


class Reply(NamedTuple):
    """A batch and the fields found to be ragged so far, or else an error."""

    batch: Any = None
    ragged: frozenset[Name] = frozenset()
    error: HpcloadError | None = None


def _refuse_mpi(*_: object) -> NoReturn:
    raise HpcloadError(
        "A loader's process never starts MPI, but a module that the data set needs calls "
        'hpcload.init. Put that call in a function, or under `if __name__ == "__main__"`.'
    )


def _make(builder: FromSamples, task: Task, progress: memoryview) -> Any:
    def on_sample(index: int) -> None:
        progress[0] = index + 1

    generators = builder.generators or builder.find_generators()
    return generators.with_all(lambda: builder.seeded(task, on_sample))


def _failed(what: str, error: BaseException) -> Reply:
    """Return an error that can surely be pickled: one of ours, with the user's as text."""
    if isinstance(error, HpcloadError):
        plain = type(error)(str(error))
    else:
        plain = DataError(f"{what}: {type(error).__name__}: {error}")
    trace = "".join(traceback.format_exception(error.__cause__ or error))
    plain.add_note(f"In the loader's process:\n{trace}")
    copy_findings(error, plain)
    return Reply(error=plain)


def serve(status: int, data: int, ends: list[tuple[int, int]]) -> None:
    """Make batches until the rank hangs up. All arguments are inherited file descriptors.

    `data` has the pickled builder, and `ends` the socket and the memfd of each connection. The
    present sample's index plus 1 is written to `status`, for the rank to name after a crash.
    """
    mpi4py.rc.initialize = mpi4py.rc.finalize = False
    vars(MPI)["Init_thread"] = _refuse_mpi
    progress = memoryview(mmap.mmap(status, 8)).cast("q")
    connections = [Connection(*end) for end in ends]
    builder = None
    waiting: deque[Connection] = deque()
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLIN)
    while True:
        ready = dict(poll.poll(0 if waiting else None))
        waiting.extend(c for c in connections if c.fileno() in ready and c not in waiting)
        connection = waiting.popleft()
        RankRows.connection = connection
        try:
            task, ragged, sizes = connection.receive()
        except (EOFError, ConnectionError):
            return
        doing = "A loader's process could not load the data set and transforms"
        try:
            builder = builder or unpack(mapped(data, sizes))
            doing = f"The batch of samples {task.indices} failed in a loader's process"
            builder.ragged_fields.found |= ragged
            batch = _make(builder, task, progress)
            connection.send_buffers(pack(Reply(batch, frozenset(builder.ragged_fields.found))))
        except (Exception, SystemExit) as error:
            connection.send(_failed(doing, error))
        batch = None  # so that an idle worker holds none
        progress[0] = 0
