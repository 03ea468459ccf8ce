"""Whether what was saved fits the program's state, told before anything is changed."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcload.checkpoint.modules import misfit, renamed
from hpcload.generators import is_generator
from hpcload.trees import walk
from hpcload.trees.arrays import describe, is_array
from hpcload.trees.pieces import Lazy


def has_state(value: Any) -> bool:
    """Tell whether `value` saves and loads itself."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_object(value: Any) -> bool:
    """Tell whether `value` has a state of its own, which is not walked."""
    return has_state(value) or is_generator(value)


def parts(node: Any) -> walk.Children | None:
    """Return what a container of the state holds."""
    return None if is_object(node) else walk.children(node)


def holds_references(value: Any) -> bool:
    """Tell whether there are arrays or objects in `value`."""
    return any(is_array(each) or is_object(each) for _, each in walk.leaves(value, parts))


def fits(ours: Any, saved: Any) -> bool:
    """Tell whether an array can take `saved` as it is."""
    shaped = is_array(saved) or isinstance(saved, np.generic | Lazy)
    return shaped and describe(saved) == describe(ours)


def _compare_keys(ours: Any, saved: Any, path: walk.Path) -> None:
    for key in (*ours, *saved):
        if (key in ours) != (key in saved):
            where = "the program" if key in ours else "the checkpoint"
            raise misfit((*path, key), f"is only in {where}")


def compare(ours: Any, saved: Any, path: walk.Path = (), strict: bool = True) -> None:
    """Raise, naming the key, unless `saved` can be restored into `ours`.

    Unless `strict`, arrays may have come, gone or changed their shape.
    """
    if is_array(ours):
        number = type(ours) is np.ndarray and not ours.ndim and np.isscalar(saved)
        if strict and not number and not fits(ours, saved):  # 0-d arithmetic gives a number
            shaped = is_array(saved) or isinstance(saved, Lazy)
            theirs = describe(saved) if shaped else f"a {type(saved).__name__}"
            raise misfit(path, f"is {describe(ours)}, but was saved as {theirs}")
    elif has_state(ours):
        if hasattr(ours, "named_parameters") and isinstance(saved, Mapping):
            # PyTorch would load the layers that fit before it complained.
            _compare_keys(mine := ours.state_dict(), saved := renamed(mine, saved), path)
            for name, _ in ours.named_parameters():
                if name in mine and not sys.modules["torch"].nn.parameter.is_lazy(mine[name]):
                    compare(mine[name], saved[name], (*path, name))
    elif (mine := parts(ours)) is not None and (len(path) < 2 or holds_references(ours)):
        items = walk.children(saved)
        pairs = (ours, saved), (saved, ours)
        crossed = any(isinstance(a, Mapping) and isinstance(b, list | tuple) for a, b in pairs)
        if strict and (items is None or crossed):
            was = "an array" if isinstance(saved, Lazy) else f"a {type(saved).__name__}"
            raise misfit(path, f"is a {type(ours).__name__}, but was {was}")
        if strict and (not path or holds_references(ours)):
            _compare_keys(mine, items, path)
        for key, each in (items or {}).items():
            compare(mine.get(key), each, (*path, key), strict)
