"""Copy saved values into the program's arrays, containers and objects, in place if possible."""

from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterator, Mapping, MutableMapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

from hpcload.checkpoint.encoding import LostFactory
from hpcload.checkpoint.fit import fits, is_object, misfit, parts, same_leaf, saved_leaves, value_at
from hpcload.checkpoint.stored import Stored
from hpcload.generators import is_generator, set_generator_state
from hpcload.trees import walk
from hpcload.trees.arrays import (
    is_array,
    is_sharded,
    kind_of,
    mutable_kind,
    restore,
    state_of,
    to_host,
)

_ByPath = Mapping[walk.Path, Any]
_NONE: _ByPath = MappingProxyType({})
_GROWING = MutableMapping, list, deque, SimpleNamespace


def _fill(ours: Any, saved: Any) -> Any:
    """Return an array with the values of `saved`: itself, unless it is immutable."""
    if not isinstance(saved, Stored):
        return restore(ours, saved)
    if is_sharded(ours):
        return kind_of(ours).restore_pieces(ours, saved)
    if to_host(ours) is not ours or kind_of(ours).structure(ours):
        return restore(ours, saved.whole())
    saved.fill(ours)
    return ours


def _read_anew(leaf: Any, twin: Any) -> Any:
    """Read a new array, onto the device of `twin`, or else the type of device it was saved from."""
    array = leaf
    if isinstance(leaf, Stored):
        array = leaf.whole()
    if not is_array(array) or to_host(array) is not array:
        return array
    kind = mutable_kind(array)
    if is_array(twin) and kind_of(twin) is kind:
        return kind.on_device(array, kind.device_of(twin))
    if isinstance(leaf, Stored):
        return kind.on_device(array, leaf.device)
    return array


def read(saved: Any, places: _ByPath = _NONE, twins: _ByPath = _NONE) -> Any:
    """Return `saved` with its arrays read: into those of `places` that fit, or else new ones.

    A new one lies on the device of the array that has its path in `twins`.
    """
    done: set[tuple[str, Hashable]] = set()

    def convert(path: walk.Path, leaf: Any) -> Any:
        place = places.get(path)
        if not isinstance(leaf, Stored) or not is_array(place) or not fits(place, leaf):
            return _read_anew(leaf, twins.get(path, place))
        if not is_sharded(place) and to_host(place) is place:
            tie = leaf.name, mutable_kind(place).identity(place)
            if tie in done:
                return place
            done.add(tie)
        return _fill(place, leaf)

    return walk.map_leaves(convert, saved, walk.state_children, walk.update)


def _skip(saved: Any) -> None:
    """Join the collective reads of arrays that this rank has already, but others may not."""
    for each in saved_leaves(saved).values():
        if isinstance(each, Stored) and each.stage:
            each.whole()


def _equal(one: Any, other: Any) -> bool:
    ours = saved_leaves(one)
    theirs = saved_leaves(other)
    if type(one) is not type(other) or list(ours) != list(theirs):
        return False
    return all(same_leaf(ours[path], theirs[path]) for path in ours)


class Assignment:
    """Copies saved values into the program's arrays and containers, and lists its `objects`.

    The containers named in `retyped` take their saved type. All others keep the program's.
    """

    def __init__(self, retyped: Container[Any]) -> None:
        self.objects: list[tuple[Any, Any, walk.Path]] = []
        self._retyped = retyped
        # By id: the object, its saved value, and the result.
        self._done: dict[int, tuple[Any, Any, Any]] = {}

    def assign(self, ours: Any, saved: Any, path: walk.Path, taken: bool = False) -> Any:
        """Return what belongs at `path`: `ours` itself, where that can take `saved`.

        If `ours` is `taken` by another entry, it is left as it is.
        """
        if is_object(ours):
            self.objects.append((ours, saved, path))
            return ours
        if id(ours) in self._done:  # two entries may begin as one object
            _, given, result = self._done[id(ours)]
            if _equal(given, saved):
                _skip(saved)
                return result
            taken = True
        if parts(ours) is not None:
            result = self._assign_container(ours, saved, path, taken)
        elif taken:
            result = read(saved)
        else:
            result = _assign_leaf(ours, saved)
        if is_array(ours) or isinstance(ours, set | bytearray) or parts(ours) is not None:
            self._done.setdefault(id(ours), (ours, saved, result))
        return result

    def _assign_container(self, ours: Any, saved: Any, path: walk.Path, taken: bool) -> Any:
        before = parts(ours) or {}
        after = walk.state_children(saved)
        if after is None:
            return read(saved)
        retyped = str(walk.name_of(path)) in self._retyped
        growing = any(isinstance(ours, kind) and isinstance(saved, kind) for kind in _GROWING)
        if not (retyped or growing or before.keys() == after.keys()):
            return read(saved)
        items = {k: self.assign(before.get(k), x, (*path, k), taken) for k, x in after.items()}
        if retyped or (type(ours) is tuple and walk.is_named_tuple(saved)):
            return walk.rebuild(saved, items)
        if taken:
            return walk.rebuild(ours, items)
        return walk.update(ours, items)


def _assign_leaf(ours: Any, saved: Any) -> Any:
    read_only = isinstance(ours, np.ndarray) and not ours.flags.writeable
    if is_array(ours) and fits(ours, saved) and not read_only:
        return _fill(ours, saved)
    if isinstance(ours, set) and isinstance(saved, set):
        ours.clear()
        ours.update(saved)
        return ours
    if isinstance(ours, bytearray) and isinstance(saved, bytearray):
        ours[:] = saved
        return ours
    return read(saved, twins={(): ours})


def _without_factory(saved: Any, path: walk.Path = ()) -> Iterator[tuple[walk.Path, Any]]:
    if isinstance(saved, defaultdict) and isinstance(saved.default_factory, LostFactory):
        yield path, saved
    for key, each in (walk.state_children(saved) or {}).items():
        yield from _without_factory(each, (*path, key))


def give(ours: Any, contents: Any, path: walk.Path) -> None:
    """Hand an object its saved state, which has been read. Raises `CheckpointError`."""
    try:
        if is_generator(ours):
            set_generator_state(ours, contents)
        else:
            ours.load_state_dict(contents)
    except Exception as error:
        raise misfit(path, f"refuses it: {str(error).rstrip('.')}") from error


def _unstaged(_: walk.Path, leaf: Any) -> Any:
    if isinstance(leaf, Stored):
        return leaf.alone()
    return leaf


def load(ours: Any, saved: Any, path: walk.Path) -> None:
    """Have a generator, or an object of the user's own, take its saved state."""
    if hasattr(ours, "__sharded__"):  # each rank reads what it owns, alone
        give(ours, walk.map_leaves(_unstaged, saved), path)
        return
    incomplete = dict(_without_factory(saved))
    has_arrays = any(isinstance(x, Stored) or is_array(x) for x in saved_leaves(saved).values())
    present = None
    if (incomplete or has_arrays) and not is_generator(ours):
        present = state_of(ours)
    for place, each in incomplete.items():
        twin = value_at(present, place)
        if isinstance(twin, defaultdict):
            each.default_factory = twin.default_factory
    # An object may keep what it is given, so only its sharded arrays are filled in place.
    twins = saved_leaves(present)
    places = {k: x for k, x in twins.items() if is_array(x) and is_sharded(x)}
    give(ours, read(saved, places, twins), path)
