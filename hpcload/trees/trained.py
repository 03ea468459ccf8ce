"""Notice a state that keeps JAX's old arrays, while the program trains new ones."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from hpcload.trees.arrays import kind_of
from hpcload.trees.walk import Path

_LEAST_MEANS = 2  # a single one may serve only to look at the gradient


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


class Staleness:
    """Follows the places of one state that have held trained arrays, and keeps no array alive.

    Replacing any of them will do, since others may be frozen, or a reference model.
    """

    def __init__(self) -> None:
        self._seen: weakref.WeakKeyDictionary[Trained, tuple[int, dict[Path, weakref.ref[Any]]]]
        self._seen = weakref.WeakKeyDictionary()

    def look(self, arrays: Mapping[Path, Any]) -> list[Path]:
        """Return the places whose arrays have stayed, though there have been means for them."""
        stale: list[Path] = []
        for trained in list(_living):
            means, held = self._seen.get(trained, (0, {}))
            if held and all(arrays.get(path, ()) is was() for path, was in held.items()):
                stale += held if trained.means - means >= _LEAST_MEANS else ()
            else:
                now = {k: x for k, x in arrays.items() if k in held or id(x) in trained.arrays}
                self._seen[trained] = trained.means, {k: weakref.ref(x) for k, x in now.items()}
        return stale
