"""The entry point of `Store.map`: check the arguments, and map into memory or into a folder.

`Store.map` calls `from_map` on every rank, and builds the new store from what it returns.
"""

import os
from typing import Any, NamedTuple

from hpcload.comm.channel import Channel
from hpcload.comm.context import Context
from hpcload.errors import ArgumentError, ArgumentTypeError, DataError, integer
from hpcload.store.mapping.batches import WHAT, Mapper
from hpcload.store.mapping.in_memory import map_in_memory
from hpcload.store.mapping.on_disk import FolderMap
from hpcload.store.rows import Rows
from hpcload.store.sources.files import Streamed, from_files
from hpcload.store.sources.inputs import Inputs
from hpcload.store.storage import urls


class Request(NamedTuple):
    """The arguments of `Store.map`, unchecked."""

    function: Any
    to: Any
    batch_size: Any
    placement: str
    compressed: bool


def _folder(to: Any) -> str | None:
    if to is None:
        return None
    path = to
    if isinstance(to, os.PathLike):
        path = os.fspath(to)
    if not isinstance(path, str):
        raise ArgumentTypeError(f"to must be the path of a folder, not {to!r:.80}.")
    if not path:
        raise ArgumentError("to must be the path of a folder, not ''.")
    if urls.looks_like_url(path):
        raise ArgumentError(
            f"to must be a folder on a file system, not the URL {urls.without_secrets(path)!r}. "
            "Write to a disk that the nodes share, and upload the finished folder."
        )
    return os.path.abspath(os.path.expanduser(path))


def from_map(channel: Channel, rows: Rows, request: Request, context: Context) -> Inputs | Streamed:
    """Run a map, or find its result on disk. Collective."""
    with channel.together(WHAT) as details:
        rows.check_unmixed()
        function = request.function
        if not callable(function):
            raise ArgumentTypeError(f"map takes a function of a dict of rows, not {function!r}.")
        folder = _folder(request.to)
        mapper = Mapper(rows, function, integer("batch_size", request.batch_size, 1))
        if not mapper.stretches:
            raise DataError("The store is empty, so the fields that map would give are unknown.")
        if request.placement == "mapped" and folder is None:
            raise ArgumentError('placement="mapped" leaves rows in files, so map needs to=folder.')
        details.update(data=rows, to=folder, batch_size=mapper.batch_size)
    if folder is None:
        timeout = context.watchdog.timeout
        return map_in_memory(channel, mapper, timeout, request.placement, request.compressed)
    FolderMap(context, mapper, folder).run()
    return from_files(channel, folder, request.placement, may_stream=False)
