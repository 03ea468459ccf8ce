"""Fields from files."""

import functools
import os
import pickle
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.comm.mpi import MAX_COUNT, MPI
from hpcload.comm.shared import aligned, allocate
from hpcload.errors import ArgumentTypeError, HpcloadError, printable
from hpcload.kernels.shards import block
from hpcload.store import progress
from hpcload.store.discovery.finder import Finder
from hpcload.store.formats import crashes
from hpcload.store.formats.field import Field, as_field
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import cuts
from hpcload.store.sources.inputs import InputField, Inputs, block_counts, check_fields
from hpcload.store.sources.loading import Loading

T = TypeVar("T")
U = TypeVar("U")

_WHAT = "Store.open"
_WORTH_SHARING = 1 << 20  # bytes of arrays from which a node holds one copy, and not one a rank


def _spread(channel: Channel, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """Share out the calls. Large arrays in the results, such as indices, go in node memory."""
    mine, buffers = [], list[pickle.PickleBuffer]()
    with channel.together(_WHAT), progress.reported_to(channel):
        for item in items[channel.rank :: channel.size]:
            mine.append(crashes.call_naming_file(function, item))
            channel.beats += 1
        data = pickle.dumps(mine, 5, buffer_callback=buffers.append)
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    everyone = channel.gather(_WHAT, (data, [len(array) for array in arrays]))
    places = offsets_of([aligned(size, 16) for _, sizes in everyone for size in sizes]).tolist()
    firsts = offsets_of([len(sizes) for _, sizes in everyone]).tolist()
    shared = places[-1] >= _WORTH_SHARING
    memory = allocate(channel, places[-1], _WHAT) if shared else np.zeros(places[-1], np.uint8)
    for array, at in zip(arrays, places[firsts[channel.rank] :], strict=False):
        memory[at : at + len(array)] = array
    channel.agree(_WHAT)
    with channel:  # each holder of a copy has written its own part, and has zeros elsewhere
        holds = not shared or channel.topology.local_rank == 0
        holders = channel.comm.Split(0 if holds else MPI.UNDEFINED, channel.rank)
        for start, stop in cuts(0, len(memory) if holders else 0, min(MAX_COUNT, 1 << 24)):
            holders.Allreduce(MPI.IN_PLACE, memory[start:stop], MPI.BOR)
        holders.free()
    channel.agree(_WHAT)
    results: list[Any] = [None] * len(items)
    for rank, (data, sizes) in enumerate(everyone):
        spans = zip(places[firsts[rank] : firsts[rank + 1]], sizes, strict=True)
        results[rank :: channel.size] = pickle.loads(
            data, buffers=[memory[at : at + size] for at, size in spans]
        )
    return results


def from_files(channel: Channel, fields: Any) -> Inputs:
    """Have the ranks share the look at the files, and give each a block to read. Collective."""
    whole = None
    began = time.time_ns()
    crashes.report_crashes()
    with channel.together(_WHAT) as details:
        if isinstance(fields, str | os.PathLike | Field):
            details["path"] = repr(whole := as_field("", fields))
        elif isinstance(fields, list | tuple):
            raise ArgumentTypeError(
                f"fields must be a dict by name, a path or a Field, not a {type(fields).__name__}. "
                "Several paths go in Field([...]), and a path with a key in Field(path, key)."
            )
        else:
            check_fields(fields)
            specs = {name: as_field(name, spec) for name, spec in fields.items()}
            details.update({f"field {name!r}": repr(spec) for name, spec in specs.items()})
    finder = Finder(functools.partial(_spread, channel))
    try:
        if whole is None:  # in rank 0's order
            found = finder.match({k: specs[k] for k in channel.share(_WHAT, lambda: list(specs))})
        else:
            found = finder.match(finder.fields(whole))
    except HpcloadError as error:
        raise shared_by_all(error) from error.__cause__
    with channel.together(_WHAT):
        for text in finder.warnings if channel.rank == 0 else ():
            warnings.warn(printable(text), RuntimeWarning, stacklevel=4)
    loading = Loading(channel, began, *block(found[0].rows, channel.size, channel.rank))
    given = {f.name: InputField(f.form, functools.partial(loading.pieces, f), f) for f in found}
    return Inputs(_WHAT, given, block_counts(found[0].rows, channel.size))
