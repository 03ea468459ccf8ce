"""The hooks between loaders and optimizers, which do not import each other.

A loader learns that a step was taken, and an optimizer which rows its gradient was computed from.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray


class Share(NamedTuple):
    """This rank's part of a global batch, or one micro-batch of that part."""

    serial: int  # identifies the batch or micro-batch; a batch's is equal on all ranks
    rows: int  # this rank's real rows, in the batch or the micro-batch
    total: int  # rows of the whole global batch, which is 0 if all its samples were bad
    micro: int | None = None  # this micro-batch's number among those of the global batch
    micro_batches: int = 0  # in the global batch, or 0 if the loader makes none
    stepped: bool = False  # a step has been taken since it was delivered
    mixed: bool = False  # a zipped loader gave this rank another fraction of its batch
    ahead: bool = False  # the program reads ahead, so it may be training on an earlier batch
    unsure: bool = False  # it may be training on other rows, and the ranks' shares are uneven
    earlier: "Share | None" = None  # if `total` is 0, the share of the last batch that had rows


class Listener(Protocol):
    """An object that must know when the program has finished with a share.

    Loaders call it through `Updates`, and only on the thread that takes the steps.
    """

    def before_delivery(self) -> None:
        """Act on the current share: a loader was asked for the next, though there may be none."""


def _ignore() -> None:
    pass


class Updates:
    """A world's hooks between loaders and the layers that cannot import them. Loaders set them.

    - `opt.step` and `grads.reduce` call `on_update`.
    - `share` returns what the program is training on, or else what the last step has consumed,
      until that pass ends. It is None if no loader feeds the step. Call it only once the program
      has worked on a batch: the first call in a pass shows how far a DataLoader reads ahead.
    - `weighed_share` is `share` for a gradient that names no weight. Its first call in a pass shows
      whether the program itself reads ahead, and then it outlasts the pass.
    - A new optimizer or `Gradients` calls `on_trainer`.
    - `newest_share` is that of the batch last delivered, be it for training or not, while its pass
      goes on. It is the same object throughout a batch or micro-batch.
    - A loader calls `after_micro_batches` at the end of a loop over a batch's micro-batches.
    - Each of `on_indices` gets this rank's samples of every batch that a loader hands out.
    """

    def __init__(self) -> None:
        self.on_update: Callable[[], None] = _ignore
        self.share: Callable[[], Share | None] = lambda: None
        self.weighed_share: Callable[[], Share | None] = lambda: None
        self.on_trainer: Callable[[], None] = _ignore
        self.newest_share: Callable[[], Share | None] = lambda: None
        self.after_micro_batches: Callable[[], None] = _ignore
        self.on_indices: list[Callable[[NDArray[Any]], None]] = []
        self.listeners: list[weakref.ref[Listener]] = []
        self.thread = threading.get_ident()  # that takes the steps

    def listen(self, listener: Listener) -> None:
        """Register `listener`, by a weak reference."""
        self.ignore(listener)
        self.listeners.append(weakref.ref(listener))

    def ignore(self, listener: Listener) -> None:
        """Undo `listen`."""
        self.listeners = [k for k in self.listeners if k() is not None and k() is not listener]

    def before_delivery(self) -> None:
        """Notify the listeners. A loader calls it on each request, before `share` changes."""
        if threading.get_ident() != self.thread:
            return
        for reference in self.listeners:
            listener = reference()
            if listener is not None:
                listener.before_delivery()
