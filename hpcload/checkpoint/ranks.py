"""State that differs between the ranks that saved it, on a resume with another number of them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from hpcload.checkpoint.fit import same_leaf, saved_leaves, summary, value_at
from hpcload.checkpoint.framework import Leaves
from hpcload.checkpoint.stored import Stored
from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import CheckpointError
from hpcload.gate import JobWide, participant_of
from hpcload.generators import (
    capture_generators,
    generator_state,
    is_generator,
    restore_generators,
    seed_global_generator,
    seeded_state,
)
from hpcload.loader.position.stored import MARKS
from hpcload.trees import walk
from hpcload.trees.arrays import is_array, is_sharded, kind_of, restore, to_host

WHAT = "entering a Run"
GLOBAL = None  # stands for an entry's name in the path of a global generator
_ABSENT = object()

Read = Callable[[int, Any], Any]  # gives an entry as a rank has saved it, with arrays not yet read


def _fingerprint(tree: Any) -> int:
    found = [summary(each) for each in saved_leaves(tree).values()]
    return xxhash.xxh3_64_intdigest(repr(found).encode())


def _is_key(leaf: Any) -> bool:
    if isinstance(leaf, Stored) and leaf.shape == (2,):
        leaf = leaf.alone().whole()
    return is_array(leaf) and kind_of(leaf).is_random_key(leaf) and not is_sharded(leaf)


def stream_fingerprints(leaves: Leaves) -> dict[walk.Path, int]:
    """Hash each random stream of a state, and each global one, as it is now."""
    streams: dict[walk.Path, Any] = {(GLOBAL, k): x for k, x in capture_generators().items()}
    for path, each in leaves.items():
        if is_generator(each):
            streams[path] = generator_state(each)
        elif _is_key(each):
            streams[path] = each
    return {path: _fingerprint(each) for path, each in streams.items()}


def _differences(ours: Any, theirs: Any) -> set[walk.Path]:
    one = saved_leaves(ours)
    other = saved_leaves(theirs)
    paths = one.keys() | other.keys()
    return {k for k in paths if not same_leaf(one.get(k, _ABSENT), other.get(k, _ABSENT))}


def _within(path: walk.Path, roots: Collection[walk.Path]) -> walk.Path | None:
    """Return the shortest prefix of `path` that is in `roots`, if any."""
    return next((path[:n] for n in range(1, len(path) + 1) if path[:n] in roots), None)


def contrast(
    first: Any, other: Any, leaves: Leaves, from_first_rank: set[walk.Path]
) -> tuple[set[walk.Path], set[walk.Path]]:
    """Compare two ranks' entries. Return the paths of differing random streams, and of others."""
    generators = {path for path, each in leaves.items() if is_generator(each)}
    settled = {path for path, x in leaves.items() if isinstance(participant_of(x), JobWide)}
    settled |= from_first_rank
    streams: set[walk.Path] = set()
    values: set[walk.Path] = set()
    for path in _differences(first, other):
        if path[0] is GLOBAL:
            streams.add(path[:2])
        elif _within(path, generators):
            streams.add(_within(path, generators) or path)
        elif all(_is_key(value_at(x, path)) for x in (first, other)):
            streams.add(path)
        elif not _within(path, settled) and MARKS not in path:  # one rank alone may have peeked
            values.add(path)
    return streams, values


def listing(paths: Collection[walk.Path]) -> str:
    """Name the first few of `paths`."""
    names = sorted(repr(walk.name_of(path)) for path in paths)
    listed = ", ".join(names[:5])
    if len(names) > 5:
        listed += f" and {len(names) - 5:,} more"
    return listed


class Regrouping:
    """Decides what each rank gets of a checkpoint that another number of ranks has saved.

    A random stream that was a rank's own goes back to that rank, and a new rank gets a new one.
    In a split world this is about one part, and `savers` are the ranks of the part that it takes.
    """

    def __init__(self, channel: Channel, savers: Sequence[int], step: int, read: Read) -> None:
        self._channel = channel
        self._savers = len(savers)
        self._step = step
        self._read: Read = lambda rank, name: read(savers[rank], name)
        self._own_streams: set[walk.Path] = set()

    def find_own_streams(
        self,
        names: Collection[str],
        leaves: Leaves,
        first_streams: Mapping[walk.Path, int],
        from_first_rank: set[walk.Path],
    ) -> None:
        """Look at the entries `names`, which differed between the ranks. Collective.

        Raises `CheckpointError` on every rank if they differ in more than random streams.
        """
        if self._savers == 1:
            # One rank cannot show whether its streams are its own, but the program's seeds do.
            first = self._channel.share(WHAT, lambda: first_streams)
            own = {path for path, each in first_streams.items() if first.get(path) != each}
            self._own_streams = self._channel.merge(WHAT, own, set.union)
            return
        others: set[walk.Path] = set()
        with self._channel.together(WHAT):
            first_entries = {name: self._read(0, name) for name in (GLOBAL, *names)}
            for rank in range(1 + self._channel.rank, self._savers, self._channel.size):
                entries = {name: self._read(rank, name) for name in first_entries}
                streams, values = contrast(first_entries, entries, leaves, from_first_rank)
                self._own_streams |= streams
                others |= values
        self._own_streams = self._channel.merge(WHAT, self._own_streams, set.union)
        others = self._channel.merge(WHAT, others, set.union)
        if others:
            raise shared_by_all(self._refusal(others))

    def _refusal(self, paths: set[walk.Path]) -> CheckpointError:
        listed = listing(paths)
        return CheckpointError(
            f"{listed} differed between the {self._savers} ranks that saved the checkpoint, so "
            f"{self._channel.size} cannot take it over. Resume on {self._savers} ranks. To resume "
            "on any number, keep sums in a Metrics, and make other values equal on all ranks, as "
            "with world.allreduce."
        )

    def _seed(self, stream: Any) -> int:
        """Derive a new rank's seed. With the step in it, a later regrouping gives another."""
        parts = _fingerprint(stream), self._channel.rank, self._step
        return xxhash.xxh3_64_intdigest(repr(parts).encode())

    def own_values(self, leaves: Leaves, names: Collection[str]) -> dict[walk.Path, Any]:
        """Return this rank's value of each stream in the entries `names` that is a rank's own."""
        rank = self._channel.rank
        paths = [path for path in self._own_streams if path[0] in names]
        entries = {name: self._read(rank % self._savers, name) for name in {k[0] for k in paths}}
        values = {}
        for path in paths:
            stream = value_at(entries, path)
            if rank < self._savers:
                values[path] = stream
            elif is_generator(leaves.get(path)):
                values[path] = seeded_state(leaves[path], self._seed(stream))
            elif _is_key(stream):
                key = stream
                if isinstance(stream, Stored):
                    key = stream.whole()
                source = np.random.default_rng(self._seed(key))
                words = source.integers(2**32, size=to_host(key).shape, dtype=np.uint32)
                values[path] = restore(key, words)
        return values

    def restore_global_generators(self, load: Callable[[Any], Any]) -> None:
        """Set this rank's global generators. `load` reads the arrays of a tree."""
        rank = self._channel.rank
        saved = load(self._read(rank % self._savers, GLOBAL))
        restore_generators(saved)
        if rank < self._savers:
            return
        own = {path[1] for path in self._own_streams if path[0] is GLOBAL}
        # A job of one rank may have begun to use its GPU only after its streams were hashed.
        if "torch" in own:
            own.add("cuda")
        for name in own & saved.keys():
            seed_global_generator(name, self._seed(saved[name]))
