"""The collective part of `Store.open`.

Every rank runs the same `Finder`, which lists and indexes the files. Its file accesses go through
`_spread`, which divides them among the ranks.
"""

import contextlib
import functools
import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.comm.mpi import MAX_COUNT, MPI
from hpcload.comm.shared import aligned, allocate
from hpcload.errors import ArgumentError, ArgumentTypeError, HpcloadError, printable
from hpcload.store import progress, storage
from hpcload.store.discovery.finder import Finder
from hpcload.store.discovery.stream import Given, Stream, fields_of, is_stream
from hpcload.store.formats import crashes
from hpcload.store.formats.field import Field, as_field
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import cuts
from hpcload.store.sources.inputs import (
    Inputs,
    check_fields,
    inputs_of,
)
from hpcload.store.sources.mounting import CacheOptions, call_each, mount_for
from hpcload.store.storage.mount import current

T = TypeVar("T")
U = TypeVar("U")

_WHAT = "Store.open"
_WORTH_SHARING = 1 << 20  # from this many bytes on, the ranks of a node share one copy of arrays
_HEADER_BYTES = 1 << 29  # the most of file headers to share. Past it, each rank reads its own
_NO_CACHE = CacheOptions()


def _spread(channel: Channel, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """The `Spread` of a job: divide the calls among the ranks, and give all results to each.

    Collective. Large arrays in the results, such as line indexes, are held once a node.
    """
    mount = current.get()
    buffers: list[pickle.PickleBuffer] = []
    with channel.together(_WHAT), progress.reported_to(channel):
        mine = call_each(function, items[channel.rank :: channel.size])
        data = pickle.dumps((mine, mount and mount.news()), 5, buffer_callback=buffers.append)
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    everyone = channel.gather(_WHAT, (data, [len(array) for array in arrays]))
    # All ranks' arrays lie end to end: each one's byte offset, and the index of each rank's first.
    places = offsets_of([aligned(size, 16) for _, sizes in everyone for size in sizes]).tolist()
    firsts = offsets_of([len(sizes) for _, sizes in everyone]).tolist()
    shared = places[-1] >= _WORTH_SHARING
    memory = allocate(channel, places[-1], _WHAT) if shared else np.zeros(places[-1], np.uint8)
    for array, at in zip(arrays, places[firsts[channel.rank] :], strict=False):
        memory[at : at + len(array)] = array
    channel.agree(_WHAT)
    # Each copy has its own ranks' arrays and zeros elsewhere, so a bitwise OR is an allgather.
    with channel:
        holds = not shared or channel.topology.local_rank == 0
        holders = channel.comm.Split(0 if holds else MPI.UNDEFINED, channel.rank)
        if holds:
            for start, stop in cuts(0, len(memory), min(MAX_COUNT, 1 << 24)):
                holders.Allreduce(MPI.IN_PLACE, memory[start:stop], MPI.BOR)
        holders.free()
    channel.agree(_WHAT)
    results: list[Any] = [None] * len(items)
    for rank, (data, sizes) in enumerate(everyone):
        spans = zip(places[firsts[rank] : firsts[rank + 1]], sizes, strict=True)
        theirs, news = pickle.loads(data, buffers=[memory[at : at + size] for at, size in spans])
        results[rank :: channel.size] = theirs
        if mount is not None:
            mount.learn(news)
    return results


class Streamed(NamedTuple):
    """Compressed text, of which only the first rows have been read."""

    stream: Stream
    began: int  # the `time.time_ns()` before the files were listed. See `check_unchanged`
    warned: Sequence[str]  # warnings that have been given, and are not to be repeated
    mount: storage.Mount | None


def _given(channel: Channel, fields: Any) -> Given:
    """Return the `fields` argument as one `Field` or a dict of them. Collective."""
    whole = None
    with channel.together(_WHAT) as details:
        if isinstance(fields, str | os.PathLike | Field):
            whole = as_field("", fields)
            details["path"] = repr(whole)
        elif isinstance(fields, list | tuple):
            raise ArgumentTypeError(
                f"fields must be a dict by name, a path or a Field, not a {type(fields).__name__}. "
                "Several paths go in Field([...]), and a path with a key in Field(path, key)."
            )
        else:
            check_fields(fields)
            specs = {name: as_field(name, spec) for name, spec in fields.items()}
            details.update({f"field {name!r}": repr(spec) for name, spec in specs.items()})
    if whole is not None:
        return whole
    return {name: specs[name] for name in channel.share(_WHAT, lambda: list(specs))}  # as on rank 0


@contextlib.contextmanager
def _on_all_ranks() -> Iterator[None]:
    """Mark errors as raised by every rank, since all run the finder on the same results."""
    try:
        yield
    except HpcloadError as error:
        raise shared_by_all(error) from error.__cause__


def _warn(channel: Channel, texts: Sequence[str]) -> None:
    with channel.together(_WHAT):
        if channel.rank == 0:
            for text in texts:
                warnings.warn(printable(text), RuntimeWarning, stacklevel=7)


def _inputs(
    channel: Channel, finder: Finder, given: Given, began: int, warned: Sequence[str] = ()
) -> Inputs:
    with _on_all_ranks():
        found = finder.match(finder.by_name(given))
    _warn(channel, [text for text in finder.warnings if text not in warned])
    return inputs_of(channel, _WHAT, found, began)


def _streamed(channel: Channel, finder: Finder, given: Given, began: int) -> Streamed:
    with _on_all_ranks():
        stream = Stream(given, finder, functools.partial(_spread, channel))
    _warn(channel, finder.warnings)
    return Streamed(stream, began, finder.warnings, current.get())


def _mount(channel: Channel, given: Given, cache: CacheOptions) -> storage.Mount | None:
    with channel.together(_WHAT) as details:
        mount = mount_for(fields_of(given), cache)
        details["cache_dir is given"] = cache.folder is not None  # its path may differ by node
    if mount is not None and mount.cache is not None:
        mount.era = max(channel.gather(_WHAT, mount.cache.era()))
    return mount


@contextlib.contextmanager
def _describing(channel: Channel, mount: storage.Mount | None) -> Iterator[None]:
    """Enter a mount, and have the ranks share the footers and headers that they read."""
    if mount is None:
        yield
        return
    mount.headers.room = _HEADER_BYTES // channel.size if mount.is_remote else 0
    try:
        with storage.mounted(mount):
            yield
    finally:
        mount.headers.room = 0


def from_files(
    channel: Channel, fields: Any, placement: str, may_stream: bool, cache: CacheOptions = _NO_CACHE
) -> Inputs | Streamed:
    """Find and describe the files, and give each rank a block of rows to read. Collective.

    Large compressed text is left as a stream if it `may_stream`, unless `placement` asks for it in
    memory. Raises DataError on every rank if the files do not make a store.
    """
    began = time.time_ns()
    crashes.report_crashes()
    given = _given(channel, fields)
    with _describing(channel, _mount(channel, given, cache)):
        return _found(channel, given, placement, may_stream, began)


def _found(
    channel: Channel, given: Given, placement: str, may_stream: bool, began: int
) -> Inputs | Streamed:
    spread = functools.partial(_spread, channel)
    finder = Finder(spread)
    with _on_all_ranks():
        may_stream = may_stream and placement in ("auto", "mapped")
        streams = may_stream and is_stream(given, finder, spread)
        if streams and placement == "mapped":
            raise ArgumentError(
                "Compressed text cannot be mapped, since it can only be read from its start. Leave "
                "out placement=, and prepare it with store.map(function, to=folder), whose result "
                "stays on disk."
            )
    if streams:
        return _streamed(channel, finder, given, began)
    return _inputs(channel, finder, given, began)


def from_stream(channel: Channel, streamed: Streamed) -> Inputs:
    """Index a stream's files after all, and give each rank a block to read. Collective."""
    finder = streamed.stream.finder(functools.partial(_spread, channel))
    with storage.mounted(streamed.mount):
        return _inputs(channel, finder, streamed.stream.given, streamed.began, streamed.warned)
