"""Check that a saved state fits the program's, before a restore changes anything."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcload.checkpoint.stored import Stored
from hpcload.errors import CheckpointError
from hpcload.generators import is_generator
from hpcload.trees import walk
from hpcload.trees.arrays import describe, digest, is_array, kind_of
from hpcload.trees.pieces import Lazy


def misfit(path: walk.Path, problem: str) -> CheckpointError:
    """Return the error for an entry that cannot be restored."""
    name = walk.name_of(path)
    return CheckpointError(f"The checkpoint does not fit the program: {name!r} {problem}.")


def has_state(value: Any) -> bool:
    """Tell whether `value` saves and loads itself."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_object(value: Any) -> bool:
    """Tell whether `value` has a state of its own, which is not walked."""
    return has_state(value) or is_generator(value)


def parts(node: Any) -> walk.Children | None:
    """Return what a container of the state holds."""
    if is_object(node):
        return None
    return walk.state_children(node)


def saved_leaves(tree: Any) -> dict[walk.Path, Any]:
    """Return the leaves of a captured or saved tree, by path."""
    return dict(walk.leaves(tree, walk.state_children))


def value_at(tree: Any, path: walk.Path) -> Any:
    """Return what a captured or saved tree has at `path`, or None."""
    for key in path:
        tree = (walk.state_children(tree) or {}).get(key)
    return tree


def holds_references(value: Any) -> bool:
    """Tell whether there are arrays or objects in `value`."""
    return any(is_array(each) or is_object(each) for _, each in walk.leaves(value, parts))


def fits(ours: Any, saved: Any) -> bool:
    """Tell whether an array can take `saved` as it is."""
    if not (is_array(saved) or isinstance(saved, np.generic | Lazy)):
        return False
    structures = kind_of(ours).structure(ours), kind_of(saved).structure(saved)
    alike = structures[0] == structures[1] or structures == ("masked", "")
    return alike and describe(saved) == describe(ours)


def summary(leaf: Any) -> Any:
    """Return a value that is equal for equal leaves. Reading a stored array is not collective."""
    if isinstance(leaf, Stored):
        leaf = leaf.alone().whole()
    if isinstance(leaf, np.ma.MaskedArray):
        return digest(leaf.data), digest(np.ma.getmaskarray(leaf))
    if is_array(leaf):
        return digest(leaf)
    if isinstance(leaf, set | frozenset):
        return sorted(map(repr, leaf))
    return repr(leaf)


def same_leaf(one: Any, other: Any) -> bool:
    """Tell whether two leaves of one checkpoint are equal, bit for bit."""
    if isinstance(one, Stored) and isinstance(other, Stored) and one.name == other.name:
        return True
    return bool(summary(one) == summary(other))


def compare_keys(ours: Any, saved: Any, path: walk.Path) -> None:
    """Raise, naming a key that only one of the two has."""
    for key in (*ours, *saved):
        if key not in saved:
            raise misfit((*path, key), "is only in the program")
        if key not in ours:
            raise misfit((*path, key), "is only in the checkpoint")


def compare(ours: Any, saved: Any, path: walk.Path) -> None:
    """Raise, naming the key, unless `saved` has the arrays of `ours`, in the same containers."""
    if is_array(ours):
        number = type(ours) is np.ndarray and not ours.ndim and np.isscalar(saved)
        if not number and not fits(ours, saved):  # 0-d arithmetic gives a number
            theirs = f"a {type(saved).__name__}"
            if is_array(saved) or isinstance(saved, Lazy):
                theirs = describe(saved)
            raise misfit(path, f"is {describe(ours)}, but was saved as {theirs}")
        return
    mine = parts(ours)
    if mine is None or (len(path) > 1 and not holds_references(ours)):
        return
    items = walk.state_children(saved)
    pairs = (ours, saved), (saved, ours)
    crossed = any(isinstance(a, Mapping) and isinstance(b, list | tuple) for a, b in pairs)
    if items is None or crossed:
        was = f"a {type(saved).__name__}"
        if isinstance(saved, Lazy):
            was = "an array"
        raise misfit(path, f"is a {type(ours).__name__}, but was {was}")
    if holds_references(ours):
        compare_keys(mine, items, path)
    for key, each in items.items():
        compare(mine.get(key), each, (*path, key))
