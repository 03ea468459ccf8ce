"""Refuse a program that updates the weights of a `Gradients` somewhere else than in the state.

All evidence is exact: which array lies at a path, and whether any of its bits has changed.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hpcload.checkpoint.fit import saved_leaves
from hpcload.errors import CheckpointError
from hpcload.trees import walk
from hpcload.trees.arrays import (
    digest,
    dtype_name,
    is_array,
    is_sharded,
    kind_of,
    numbers,
    replica_digest,
    to_host,
)
from hpcload.trees.trained import Trained

Arrays = Mapping[walk.Path, Any]
# How many steps may reduce gradients and leave the weights unchanged. A warm-up may begin with a
# rate of 0. Where other arrays of those shapes change, the program may be accumulating in them.
_PATIENCE = 3
_PATIENCE_IF_ACCUMULATING = 8


def _shares_memory(one: Any, other: Any) -> bool:
    if one is other:
        return True
    plain = isinstance(one, np.ndarray) and isinstance(other, np.ndarray)
    return plain and bool(np.may_share_memory(one, other))


def _is_among(array: Any, others: Iterable[Any]) -> bool:
    return any(_shares_memory(array, each) for each in others)


def _is_readable(array: Any) -> bool:
    return not (is_sharded(array) or kind_of(array).flaw(array, False))


def _is_copy(array: Any, original: Any) -> bool:
    """Tell whether `original` has the values of `array`, perhaps in a narrower dtype."""
    if array.shape != original.shape or "float" not in dtype_name(array):
        return False
    if not (_is_readable(array) and _is_readable(original)):
        return False
    values = np.asarray(original)
    found = to_host(array)
    if not isinstance(found, np.ndarray):
        found = numbers(found)
    # Most differ from the start, and a model may have hundreds of arrays of one shape.
    if not np.array_equal(found.flat[:8].astype(values.dtype), values.flat[:8]):
        return False
    return np.array_equal(found.astype(values.dtype, copy=False), values)


class _ArrayVersion:
    """Tells whether a place still has the same array, with the same bits."""

    def __init__(self, array: Any) -> None:
        self._array = weakref.ref(array)
        self._bits = self._digest(array)

    @staticmethod
    def _digest(array: Any) -> int | None:
        if isinstance(array, np.ndarray):
            return digest(array)
        return None

    def replaced(self, array: Any) -> bool:
        """Tell whether `array` is another one."""
        return self._array() is not array

    def written(self, array: Any) -> bool:
        """Tell whether `array` is the same one, with other bits."""
        return not self.replaced(array) and self._digest(array) != self._bits


class Weights:
    """Follows the places in a state's `arrays` that hold the weights of one `Gradients`.

    Make it while the state still has the arrays that the `Gradients` was made from.
    """

    def __init__(self, trained: Trained, arrays: Arrays) -> None:
        like = dict(trained.arrays)
        self._shapes = set(trained.shapes.values())
        self._places = self._find(like, arrays)
        self._own = [k for k in self._places if _is_among(arrays[k], like.values())]
        self._outside: dict[Any, _ArrayVersion] | None = (
            None  # the arrays `like`, if the state has none
        )
        if not self._places:
            self._outside = {}
            self._places = self._same_names(trained, arrays)
        self._versions: dict[walk.Path, _ArrayVersion] | None = None
        self._means = 0
        self.mean_at = -2  # the Run's step when the last mean was given
        self._idle_steps = 0
        self._accumulating = False

    @staticmethod
    def _find(like: Mapping[Any, Any], arrays: Arrays) -> list[walk.Path]:
        ids = set(map(id, like.values()))
        places = [path for path, array in arrays.items() if id(array) in ids]
        missing = ids - {id(arrays[path]) for path in places}
        views = [each for each in like.values() if id(each) in missing]
        # Zeros show nothing: an optimizer's first state is equal to weights that begin at zero.
        originals = [each for each in like.values() if _is_readable(each) and numbers(each).any()]
        for path, array in arrays.items():
            if id(array) in ids:
                continue
            if _is_among(array, views) or any(_is_copy(array, each) for each in originals):
                places.append(path)
        return places

    @staticmethod
    def _same_names(trained: Trained, arrays: Arrays) -> list[walk.Path]:
        """Return the places that have the names and shapes of a `Gradients` made from a model."""
        return [
            path
            for path, array in arrays.items()
            for start in range(len(path) + 1)
            if trained.shapes.get(walk.name_of(path[start:])) == tuple(array.shape)
        ]

    @property
    def started(self) -> bool:
        """Whether `start` has been called."""
        return self._versions is not None

    def start(self, trained: Trained, arrays: Arrays) -> None:
        """Note the arrays as they are, at the first mean within the Run."""
        self._means = trained.means - 1
        trained.in_run = True
        self._record(arrays)
        if self._outside is not None:
            self._outside = {name: _ArrayVersion(each) for name, each in trained.arrays.items()}

    def _record(self, arrays: Arrays) -> None:
        self._versions = {
            path: _ArrayVersion(array)
            for path, array in arrays.items()
            if path in self._places or tuple(array.shape) in self._shapes
        }

    def candidates(self, arrays: Arrays) -> list[dict[Any, int]]:
        """Return groups of digests by name. In each group, some array should be a replica.

        An array with the weights' values or names may be something else, such as a rank's own
        residual.
        """
        groups: dict[Any, dict[Any, int]] = {}
        for path in self._own or self._places:
            if path in arrays and _is_readable(arrays[path]):
                key = arrays[path].shape
                if self._own:
                    key = path
                group = groups.setdefault(key, {})
                group[walk.name_of(path)] = replica_digest(arrays[path])
        return list(groups.values())

    def check(
        self, trained: Trained, arrays: Arrays, captured: Mapping[str, Any], in_place: set[str]
    ) -> bool:
        """Raise `CheckpointError` if the state misses the updates. Return whether it may.

        `in_place` names the places that have ever been written to, and gains those that are now.
        They are trusted, since a rate of 0 or converged weights leave the same bits too.
        """
        if self._versions is None or trained.means == self._means:
            return False
        self._means = trained.means
        self._check_outside(trained, captured)
        names = {path: str(walk.name_of(path)) for path in self._places}
        if not names or not in_place.isdisjoint(names.values()):
            return False
        written = {
            k for k, version in self._versions.items() if version.written(arrays.get(k, version))
        }
        replaced = {
            k for k, version in self._versions.items() if version.replaced(arrays.get(k, version))
        }
        in_place.update(names[path] for path in written if path in names)
        changed = written | replaced
        if changed:
            self._record(arrays)
        identified = self._outside is None
        if not changed.isdisjoint(names) or (changed and not identified):
            self._idle_steps = 0
            self._accumulating = False
            return False
        self._idle_steps += 1
        self._accumulating |= bool(changed)
        patience = _PATIENCE
        if self._accumulating:
            patience = _PATIENCE_IF_ACCUMULATING
        if self._idle_steps < patience:
            return True
        key = self._places[0][0]
        raise CheckpointError(
            f"state[{key!r}] has kept the same arrays over {self._idle_steps} steps that reduced "
            "their gradients, so checkpoints would hold old weights. Update them in place, or "
            f"assign the new ones to state[{key!r}] before each run.step(). To update only every "
            "few steps, call grads.add at each step, and grads.reduce at the update."
        )

    def _check_outside(self, trained: Trained, captured: Mapping[str, Any]) -> None:
        """Raise if the arrays `like` are written to, and no object of the state has them."""
        if not self._outside or trained.are_buffers:
            return
        like = dict(trained.arrays)
        written = [k for k in like if k in self._outside and self._outside[k].written(like[k])]
        if not written:
            return
        self._outside = {}
        held = [each for each in saved_leaves(captured).values() if is_array(each)]
        for weights in map(like.get, written):
            if any(_shares_memory(each, weights) or _is_copy(each, weights) for each in held):
                self._places = []
                return
        raise CheckpointError(
            f"The array {written[0]!r} of a Gradients is trained within the Run, but is not in "
            "its state, so a resume would lose the weights. Put the arrays in the state."
        )
