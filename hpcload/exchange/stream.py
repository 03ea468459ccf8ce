"""Send named tensors down a chain of ranks, in checksummed chunks."""

from __future__ import annotations

import contextlib
import math
import pickle
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tqdm import tqdm

from hpcload.comm.channel import Channel
from hpcload.comm.mpi import MAX_COUNT
from hpcload.comm.shared import node_room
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
    name: Any
    shape: tuple[int, ...]
    dtype: Any
    nbytes: int
    host_kind: str  # in which it travels
    kind: str
    note: Any

    @classmethod
    def of(cls, name: Any, array: Any) -> _Entry:
        host, note = (kind := kind_of(array)).to_host(array)
        form = tuple(host.shape), host.dtype, host.nbytes
        return cls(name, *form, kind_of(host).NAME, kind.NAME, note)

    def empty(self) -> Any:
        return kind_named(self.host_kind).empty(self.shape, self.dtype)


def _contents(tree: Any, priority: Mapping[Any, float] | None) -> tuple[list[_Entry], bool]:
    """Return the arrays in the order of sending, and whether they are in a mere dict."""
    named(tree)
    arrays = by_name(tree)
    if not isinstance(priority, Mapping | None):
        raise ArgumentTypeError(f"priority must map names to numbers, not {priority!r}.")
    ranking = {name: real("A priority", value) for name, value in (priority or {}).items()}
    if unknown := ranking.keys() - arrays.keys():
        raise ArgumentError(f"priority names {unknown.pop()!r}, which is not among the arrays.")
    entries = [
        _Entry.of(name, a)
        for name, a in sorted(arrays.items(), key=lambda item: -ranking.get(item[0], 0))
    ]
    return entries, is_flat(tree) and not isinstance(tree, OrderedDict)


def _containers(channel: Channel, tree: Any, names: set[Any], receives: bool, root: int) -> Any:
    """Return a tree to put the arrays in: this rank's if it has them all, or else the root's."""
    fits = is_tree(tree) and by_name(tree).keys() == names
    if not channel.agree(_WHAT, receives and not fits)[1]:
        return tree

    def emptied() -> Any:
        try:
            pickle.dumps(result := walk.fill(tree, dict.fromkeys(names)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ArgumentTypeError(
                f"The arrays' containers cannot travel: {error}. "
                "Pass a tree of the same structure on every rank."
            ) from error
        return result

    return channel.share(_WHAT, emptied, root)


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
    channel, began = channel_of(world), time.monotonic()
    with channel.together(_WHAT) as details:
        details["root"] = root = integer("root", root, 0, world.size - 1)
        chosen = range(world.size) if to is None else to
        if not isinstance(chosen, Iterable):
            raise ArgumentTypeError(f"to must list ranks, such as [1], not {to!r}.")
        if on_tensor is not None and not callable(on_tensor):
            raise ArgumentTypeError(f"on_tensor must be a function, not {on_tensor!r}.")
        ranks = {integer("A rank in `to`", rank, 0, world.size - 1) for rank in chosen} - {root}
        details["to"] = sorted(ranks)
        details["chunk_bytes"] = chunk_bytes = integer("chunk_bytes", chunk_bytes, 1, MAX_COUNT)
        window = integer("window", window, 1, 1024)
        ends = began + (math.inf if deadline is None else amount("deadline", deadline))
        if not callable(progress) and not isinstance(progress, bool):
            raise ArgumentTypeError(f"progress must be a function or a bool, not {progress!r}.")
    contents, mere = channel.share(_WHAT, lambda: _contents(arrays, priority), root)
    names = {entry.name for entry in contents}
    containers = None if mere else _containers(channel, arrays, names, world.rank in ranks, root)
    total, node_of = sum(entry.nbytes for entry in contents), channel.topology.node_of
    held: dict[Any, Any] | None = None
    landed, entries = dict[Any, Any](), {entry.name: entry for entry in contents}

    def land(name: Any, host: Any) -> None:
        landed[name] = kind_named(entries[name].kind).from_host(host, entries[name].note)
        if on_tensor:
            on_tensor(name, landed[name])

    with channel.together(_WHAT):
        if world.rank in ranks:
            need = total * sum(node_of[rank] == world.node for rank in ranks)
            if need > (room := node_room(channel.topology)).free:
                raise CapacityError(
                    f"The receivers of a node need {size_text(need)}, but {room.source} leaves "
                    f"{size_text(room.free)} free."
                )
            held = {entry.name: entry.empty() for entry in contents}
        elif world.rank == root:
            given = by_name(arrays)
            landed = {entry.name: given[entry.name] for entry in contents}
            held = {name: to_host(array) for name, array in landed.items()}
    # Node by node, so that the data crosses into each node once.
    chain = [root, *sorted(ranks, key=lambda r: (node_of[r] != node_of[root], node_of[r], r))]
    with channel.together(_WHAT), contextlib.ExitStack() as stack:
        if held is not None and ranks:
            if progress is True and world.rank == root:
                bar = stack.enter_context(tqdm(desc=_WHAT, total=total, unit="B", unit_scale=True))
                progress = lambda done: bar.update(done.bytes - bar.n)  # noqa: E731
            report = progress if callable(progress) else None
            Relay(channel, chain, held, chunk_bytes, window, ends).run(
                land, report, bool(on_tensor)
            )
    if held is None:
        return None
    return landed if mere else walk.fill(containers, landed)
