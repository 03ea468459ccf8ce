"""What loaders and steps tell each other: that a step has come, and which rows have fed it."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray


class Share(NamedTuple):
    """This rank's part of a global batch, or one micro-batch of that part."""

    serial: int  # tells batches and micro-batches apart; a batch's is equal on all ranks
    rows: int  # this rank's real rows, in the batch or the micro-batch
    total: int  # of the whole global batch, which is 0 if all its samples were bad
    micro: int | None = None  # this micro-batch's number among those of the global batch
    micro_batches: int = 0  # in the global batch, or 0 if the loader makes none
    stepped: bool = False  # a step has been taken since it was delivered
    mixed: bool = False  # a zipped loader gave this rank another fraction of its batch
    ahead: bool = False  # the program reads ahead, so it may be at work on an earlier batch
    unsure: bool = False  # it may be at work on other rows, and the ranks' shares are uneven
    earlier: "Share | None" = None  # if `total` is 0, that of the last batch that had rows


class Listener(Protocol):
    """What must know when the program is done with a share."""

    def before_delivery(self) -> None:
        """Hear that a loader is asked for a batch or a micro-batch, of which there may be none."""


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
        """Tell `listener` of each request on the thread of the steps, for as long as it lives."""
        self.ignore(listener)
        self.listeners.append(weakref.ref(listener))

    def ignore(self, listener: Listener) -> None:
        """Undo `listen`."""
        self.listeners = [k for k in self.listeners if k() is not None and k() is not listener]

    def before_delivery(self) -> None:
        """Call this as a loader is asked for more, while `share` is still the one before."""
        if threading.get_ident() != self.thread:
            return
        for reference in self.listeners:
            listener = reference()
            if listener is not None:
                listener.before_delivery()
