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
    """Return an error that surely arrives: ours, with the user's as text."""
    ours = isinstance(error, HpcloadError)
    told = (
        type(error)(str(error)) if ours else DataError(f"{what}: {type(error).__name__}: {error}")
    )
    assert isinstance(told, HpcloadError)
    trace = "".join(traceback.format_exception(error.__cause__ or error))
    told.add_note(f"In the loader's process:\n{trace}")
    copy_findings(error, told)
    return Reply(error=told)


def serve(status: int, data: int, ends: list[tuple[int, int]]) -> None:
    """Make batches until the rank hangs up. `status` gets the number of the sample in hand + 1."""
    mpi4py.rc.initialize = mpi4py.rc.finalize = False
    vars(MPI)["Init_thread"] = _refuse_mpi
    progress = memoryview(mmap.mmap(status, 8)).cast("q")
    connections, builder = [Connection(*end) for end in ends], None
    waiting: deque[Connection] = deque()
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLIN)
    while True:
        ready = dict(poll.poll(0 if waiting else None))
        waiting.extend(c for c in connections if c.fileno() in ready and c not in waiting)
        RankRows.connection = connection = waiting.popleft()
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
            connection.send_parts(pack(Reply(batch, frozenset(builder.ragged_fields.found))))
        except (Exception, SystemExit) as error:
            connection.send(_failed(doing, error))
        batch, progress[0] = None, 0
