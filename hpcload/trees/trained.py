"""Notice a program that trains JAX's immutable arrays in variables of its own, beside the state."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.trees.arrays import kind_of, numbers
from hpcload.trees.walk import Path

_LEAST_MEANS = 2  # a single one may serve only to look at the gradient
_SAMPLED_ARRAYS, _SAMPLED_VALUES = 8, 1024  # the smallest arrays, and the first values of each
_NEARER = 4  # times: no step undoes that much of all before it

Arrays = Mapping[Path, Any]


class Trained:
    """The immutable `arrays` that gradients are taken of, and how many `means` have been given."""

    def __init__(self, arrays: Iterable[Any]) -> None:
        self.means = 0
        self.arrays = weakref.WeakValueDictionary(
            {id(each): each for each in arrays if kind_of(each).NAME == "jax"}
        )
        if self.arrays:
            _living.add(self)


_living: weakref.WeakSet[Trained] = weakref.WeakSet()


def _sample(arrays: Arrays, paths: list[Path]) -> NDArray[Any]:
    found = (numbers(arrays[k]).ravel()[:_SAMPLED_VALUES] for k in paths if k in arrays)
    return np.concatenate([np.empty(0), *found])


class Staleness:
    """Follows the places of one state that have held trained arrays, and keeps no array alive."""

    def __init__(self) -> None:
        self._seen: weakref.WeakKeyDictionary[Trained, tuple[int, dict[Path, weakref.ref[Any]]]]
        self._seen = weakref.WeakKeyDictionary()
        self._resumed: tuple[list[Path], NDArray[Any], NDArray[Any]] | None = None

    def unreplaced(self, arrays: Arrays) -> list[Path]:
        """Return the places whose arrays have stayed, though there have been means for them.

        Replacing any of them will do, since others may be frozen, or a reference model.
        """
        stale: list[Path] = []
        for trained in list(_living):
            means, held = self._seen.get(trained, (0, {}))
            if held and all(arrays.get(path, ()) is was() for path, was in held.items()):
                stale += held if trained.means - means >= _LEAST_MEANS else ()
            else:
                # After an update, only a frozen copy would still hold the first arrays.
                first = () if trained.means else trained.arrays
                now = {k: x for k, x in arrays.items() if k in held or id(x) in first}
                self._seen[trained] = trained.means, {k: weakref.ref(x) for k, x in now.items()}
        return stale

    def note_resume(self, first: Arrays, restored: Arrays) -> None:
        """Keep a few values of the trained arrays, from before and after a restore."""
        paths = [k for k, x in first.items() if any(id(x) in each.arrays for each in _living)]
        whole = (k for k in paths if not kind_of(first[k]).flaw(first[k], False))
        paths = sorted(whole, key=lambda path: first[path].size)[:_SAMPLED_ARRAYS]
        self._resumed = (paths, _sample(first, paths), _sample(restored, paths)) if paths else None

    def set_back(self, arrays: Arrays) -> list[Path]:
        """Return the places that the first update after a resume has put near their first values.

        No identity shows which arrays the new ones were made from, so their distance must.
        """
        if self._resumed is None:
            return []
        paths, first, restored = self._resumed
        if np.array_equal(now := _sample(arrays, paths), restored):
            return []
        self._resumed = None
        if not first.shape == restored.shape == now.shape:
            return []
        near = _NEARER * np.linalg.norm(now - first) < np.linalg.norm(now - restored)
        return paths if near else []
