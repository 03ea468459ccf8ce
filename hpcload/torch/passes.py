"""Which rows a backward pass is for, as all optimizers of a world must know it."""

from typing import Any

import torch

from hpcload.steps import Share, Updates
from hpcload.torch import compat, refusals
from hpcload.torch.refusals import Refusal


class Passes:
    """One for a world, since optimizers may have parameters in common, or one model."""

    def __init__(self) -> None:
        self.updates = Updates()
        self.size = 1
        self.followers: dict[int, Any] = {}  # by the id of a parameter
        self.sharded_modules: dict[int, Any] = {}  # by the id of a module of FSDP
        self.taken: set[Any] = set()  # the followers of the optimizer in whose `backward` we are
        self.weight: float | None = None  # of that
        self.last_share: Share | None = None  # of a plain pass, or a later one of its epoch
        self.rescalings = 0  # of gradients whose batches divide differently among the ranks
        self._share: Share | None = None
        self._shared_in = -1  # the number of a backward pass
        self._lifted_in = -1
        self._judged_in = -1
        self._returns = False
        self._is_listening = False

    def share(self) -> Share | None:
        """Within a plain backward pass, return the share that it is for."""
        number = compat.backward_pass()
        if number != self._shared_in:
            self._shared_in = number
            self._share = self.last_share = self.updates.weighed_share()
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
        if number != self._judged_in:
            self._judged_in = number
            self._returns = compat.will_return_gradient(param)
        return self._returns

    def is_for_whole_share(self) -> bool:
        """Tell whether the pass under way is over rows that depend on the rank count."""
        share = self.updates.share()
        if share is None:
            return self.weight is None
        return share.micro is None and self.weight in (None, share.rows)

    def lift_stand_ins(self) -> None:
        """Within a backward pass, take all stand-ins out of `grad`."""
        number = compat.backward_pass()
        if number != self._lifted_in:
            self._lifted_in = number
            for follower in list(self.followers.values()):
                follower.lift_stand_in()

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
