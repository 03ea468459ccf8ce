"""The arrays that a `Gradients` was made from, by which a Run finds the weights in its state."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any


class Trained:
    """Describes the arrays `like`, and holds only weak references to them."""

    def __init__(self, like: Mapping[Any, Any]) -> None:
        self.arrays = weakref.WeakValueDictionary(like)
        self.shapes = {name: tuple(array.shape) for name, array in like.items()}
        self.means = 0  # how many reductions have given a gradient that is not zero
        self.are_buffers = False  # whether the program computes its gradients into the arrays
        self.in_run = False  # whether a Run follows the weights in its state

    def note_gradients(self, gradients: Iterable[Any]) -> None:
        """Note whether the gradients of an add are the very arrays that this describes."""
        ours = set(map(id, self.arrays.values()))
        self.are_buffers |= not ours.isdisjoint(map(id, gradients))
