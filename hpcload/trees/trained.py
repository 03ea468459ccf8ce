"""The arrays that a `Gradients` was made from, by which a Run finds the weights in its state."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


class Trained:
    """Describes the arrays `like`, and keeps none of them alive."""

    def __init__(self, like: Mapping[Any, Any]) -> None:
        self.arrays = weakref.WeakValueDictionary(like)
        self.shapes = {name: tuple(array.shape) for name, array in like.items()}
        self.means = 0  # how many that were not zero have been given
        self.are_buffers = False  # whether the program computes its gradients into the arrays

    def note_gradients(self, gradients: Iterable[Any]) -> None:
        """Hear of the arrays of an add."""
        ours = {id(each) for each in self.arrays.values() if isinstance(each, np.ndarray)}
        self.are_buffers |= not ours.isdisjoint(map(id, gradients))
