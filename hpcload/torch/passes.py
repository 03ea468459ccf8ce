"""Which rows the current backward pass is for. All optimizers of a world share this state."""

from typing import Any

import torch

from hpcload.steps import Share, Updates
from hpcload.torch import compat, refusals
from hpcload.torch.refusals import Refusal


class BackwardPasses:
    """One for each world, since optimizers may have parameters or a model in common.

    Gradient hooks call it on autograd's thread, while the program's waits. It is not thread-safe.
    Results are cached by autograd's number for the pass, since every parameter asks.
    """

    def __init__(self) -> None:
        self.updates = Updates()
        self.size = 1
        self.trackers: dict[int, Any] = {}  # by the id of a parameter
        self.sharded_modules: dict[int, Any] = {}  # by the id of a module of FSDP
        self.taken: set[Any] = set()  # the trackers of the optimizer whose `backward` is running
        self.weight: float | None = None  # given to that `backward`
        # Of the last plain pass, or of a later batch of its epoch.
        self.last_share: Share | None = None
        self.rescalings = 0  # how often a gradient was converted to another fraction
        self._share: Share | None = None
        self._share_pass = -1  # the pass for which `_share` was looked up
        self._removal_pass = -1
        self._returns_pass = -1
        self._returns = False
        self._is_listening = False

    def share(self) -> Share | None:
        """Within a plain backward pass, return the share that it is for."""
        number = compat.backward_pass()
        if number != self._share_pass:
            self._share_pass = number
            self._share = self.updates.weighed_share()
            self.last_share = self._share
            if self._share is not None and not self._is_listening:
                self._is_listening = True
                self.updates.listen(self)
        return self._share

    def before_delivery(self) -> None:
        """Note the last share of an epoch, for a step that comes after the loop."""
        share = self.updates.share()
        if share is None:
            self.stop_listening()
        else:
            self.last_share = share

    def stop_listening(self) -> None:
        """Ignore the loaders until the next plain backward pass."""
        if self._is_listening:
            self._is_listening = False
            self.updates.ignore(self)

    def returns(self, param: torch.Tensor) -> bool:
        """In a hook of `param`, tell whether the pass is `autograd.grad`, which sets no `grad`."""
        number = compat.backward_pass()
        if number != self._returns_pass:
            self._returns_pass = number
            self._returns = compat.will_return_gradient(param)
        return self._returns

    def is_for_whole_share(self) -> bool:
        """Tell whether the pass under way is over rows that depend on the rank count."""
        share = self.updates.share()
        if share is None:
            return self.weight is None
        return share.micro is None and self.weight in (None, share.rows)

    def remove_placeholders(self) -> None:
        """Within a backward pass, take all placeholders out of `grad`."""
        number = compat.backward_pass()
        if number != self._removal_pass:
            self._removal_pass = number
            for tracker in list(self.trackers.values()):
                tracker.remove_placeholder()

    @property
    def weighed(self) -> Share | None:
        """The share of the last plain backward pass."""
        return self._share

    def fraction(self, share: Share | None) -> float:
        """Return how much of the global batch this rank has."""
        if share is not None and not share.total:  # all its samples were bad
            return 0.0
        if self.size == 1 or share is None:
            return 1 / self.size
        return share.rows / share.total

    def refusal(self, share: Share | None) -> Refusal | None:
        """Return why a plain backward pass for `share` cannot be weighted, if so."""
        if share is None or self.size == 1:
            return None
        if share.mixed:
            return refusals.MIXED_LOADERS
        if share.unsure:
            return refusals.UNSURE_ROWS
        # The loss may or may not have been divided by this rank's rows or micro-batches.
        if share.micro is not None and share.micro_batches > 1:
            return refusals.PLAIN_MICRO_BATCHES
        return None
