"""Send named tensors down a chain of ranks, in checksummed chunks."""

from __future__ import annotations

import contextlib
import math
import pickle
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tqdm import tqdm

from hpcload.comm.channel import Channel
from hpcload.comm.mpi import MAX_COUNT
from hpcload.comm.shared import node_room
from hpcload.comm.topology import Topology
from hpcload.comm.world import World, channel_of
from hpcload.errors import (
    ArgumentError,
    ArgumentTypeError,
    CapacityError,
    amount,
    integer,
    real,
    size_text,
)
from hpcload.exchange.relay import Relay, StreamProgress
from hpcload.trees import walk
from hpcload.trees.arrays import by_name, is_flat, is_tree, kind_named, kind_of, named, to_host

_WHAT = "stream"


class _Entry(NamedTuple):
    """What the receivers must know of an array to allocate it and to convert it back."""

    name: Any
    shape: tuple[int, ...]
    dtype: Any
    nbytes: int
    host_kind: str  # the array library in whose form it is sent
    kind: str  # its own library
    note: Any  # from `ArrayKind.to_host`

    @classmethod
    def of(cls, name: Any, array: Any) -> _Entry:
        kind = kind_of(array)
        host, note = kind.to_host(array)
        form = tuple(host.shape), host.dtype, host.nbytes
        return cls(name, *form, kind_of(host).NAME, kind.NAME, note)

    def empty(self) -> Any:
        return kind_named(self.host_kind).empty(self.shape, self.dtype)


def _contents(tree: Any, priority: Mapping[Any, float] | None) -> tuple[list[_Entry], bool]:
    """Describe the arrays in the order of sending, and tell whether they are in a plain dict."""
    named(tree)  # raises unless it is a tree of arrays
    arrays = by_name(tree)
    if not isinstance(priority, Mapping | None):
        raise ArgumentTypeError(f"priority must map names to numbers, not {priority!r}.")
    ranking = {name: real("A priority", value) for name, value in (priority or {}).items()}
    unknown = ranking.keys() - arrays.keys()
    if unknown:
        raise ArgumentError(f"priority names {unknown.pop()!r}, which is not among the arrays.")
    order = sorted(arrays, key=lambda name: -ranking.get(name, 0))
    entries = [_Entry.of(name, arrays[name]) for name in order]
    return entries, is_flat(tree) and not isinstance(tree, OrderedDict)


def _containers(channel: Channel, tree: Any, names: set[Any], receives: bool, root: int) -> Any:
    """Return a tree to put the arrays in: this rank's, or the root's if any receiver lacks one."""
    fits = is_tree(tree) and by_name(tree).keys() == names
    _, any_lacks_one = channel.agree(_WHAT, receives and not fits)
    if not any_lacks_one:
        return tree

    def emptied() -> Any:
        try:
            result = walk.fill(tree, dict.fromkeys(names))
            pickle.dumps(result)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ArgumentTypeError(
                f"The arrays' containers cannot travel: {error}. "
                "Pass a tree of the same structure on every rank."
            ) from error
        return result

    return channel.share(_WHAT, emptied, root)


def _receivers(to: Any, root: int, size: int) -> set[int]:
    if to is None:
        to = range(size)
    if not isinstance(to, Iterable):
        raise ArgumentTypeError(f"to must list ranks, such as [1], not {to!r}.")
    return {integer("A rank in `to`", rank, 0, size - 1) for rank in to} - {root}


def _check_memory(topology: Topology, receivers: set[int], nbytes: int) -> None:
    need = nbytes * sum(topology.node_of[rank] == topology.node for rank in receivers)
    room = node_room(topology)
    if need > room.free:
        raise CapacityError(
            f"The receivers of a node need {size_text(need)}, but {room.source} leaves "
            f"{size_text(room.free)} free."
        )


def _chain(topology: Topology, root: int, receivers: set[int]) -> list[int]:
    """Order the ranks node by node, the root's first, so that the data enters each node once."""
    node_of = topology.node_of

    def position(rank: int) -> tuple[bool, int, int]:
        return node_of[rank] != node_of[root], node_of[rank], rank

    return [root, *sorted(receivers, key=position)]


@contextlib.contextmanager
def _reporter(progress: Any, is_root: bool, total: int) -> Iterator[Any]:
    """Yield the function to call with each `StreamProgress`, or None."""
    if callable(progress):
        yield progress
    elif progress and is_root:
        with tqdm(desc=_WHAT, total=total, unit="B", unit_scale=True) as bar:
            yield lambda done: bar.update(done.bytes - bar.n)
    else:
        yield None


def stream(
    world: World,
    arrays: Any,
    *,
    root: int = 0,
    to: Iterable[int] | None = None,
    priority: Mapping[Any, float] | None = None,
    on_tensor: Callable[[Any, Any], object] | None = None,
    progress: Callable[[StreamProgress], object] | bool = False,
    deadline: float | None = None,
    chunk_bytes: int = 1 << 21,
    window: int = 4,
) -> Any:
    """Send the arrays or tensors of `root`, where the others pass None. Collective.

    Return them on the root and on the ranks `to`, by default all, and None on the rest. They may
    be nested, and then have names such as "encoder/weight". If their containers cannot be
    pickled, the others pass a tree of the same structure instead of None.

    - `priority` maps names to numbers, and the highest go first. The root's counts.
    - `on_tensor(name, array)` runs on a receiver as each lands.
    - `progress` is a function of a `StreamProgress`, or True for a bar.
    - `deadline` bounds the seconds from this call to the last chunk.
    - At most `window` chunks of `chunk_bytes` are in flight between two ranks.
    """
    channel = channel_of(world)
    began = time.monotonic()
    with channel.together(_WHAT) as details:
        details["root"] = root = integer("root", root, 0, world.size - 1)
        if on_tensor is not None and not callable(on_tensor):
            raise ArgumentTypeError(f"on_tensor must be a function, not {on_tensor!r}.")
        ranks = _receivers(to, root, world.size)
        details["to"] = sorted(ranks)
        details["chunk_bytes"] = chunk_bytes = integer("chunk_bytes", chunk_bytes, 1, MAX_COUNT)
        window = integer("window", window, 1, 1024)
        ends = math.inf
        if deadline is not None:
            ends = began + amount("deadline", deadline)
        if not callable(progress) and not isinstance(progress, bool):
            raise ArgumentTypeError(f"progress must be a function or a bool, not {progress!r}.")
    contents, is_plain_dict = channel.share(_WHAT, lambda: _contents(arrays, priority), root)
    entries = {entry.name: entry for entry in contents}
    containers = None
    if not is_plain_dict:
        containers = _containers(channel, arrays, set(entries), world.rank in ranks, root)
    total = sum(entry.nbytes for entry in contents)
    buffers: dict[Any, Any] | None = None
    results: dict[Any, Any] = {}

    def receive(name: Any, host: Any) -> None:
        results[name] = kind_named(entries[name].kind).from_host(host, entries[name].note)
        if on_tensor:
            on_tensor(name, results[name])

    with channel.together(_WHAT):
        if world.rank in ranks:
            _check_memory(channel.topology, ranks, total)
            buffers = {entry.name: entry.empty() for entry in contents}
        elif world.rank == root:
            given = by_name(arrays)
            results = {entry.name: given[entry.name] for entry in contents}
            buffers = {name: to_host(array) for name, array in results.items()}
    chain = _chain(channel.topology, root, ranks)
    with channel.together(_WHAT):
        if buffers is not None and ranks:
            relay = Relay(channel, chain, buffers, chunk_bytes, window, ends)
            with _reporter(progress, world.rank == root, total) as report:
                relay.run(receive, report, bool(on_tensor))
    if buffers is None:
        return None
    if is_plain_dict:
        return results
    return walk.fill(containers, results)
