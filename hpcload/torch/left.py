"""The gradients that lie in `grad` at a step, weighted so that the update is one process's."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from hpcload.comm.world import World, channel_of, context_of
from hpcload.gradients.review import Review
from hpcload.steps import Share, Updates
from hpcload.torch import fsdp, refusals
from hpcload.torch.exchange import Exchange
from hpcload.torch.follower import Follower
from hpcload.torch.fsdp_weights import ModuleWeights
from hpcload.torch.passes import Passes

# The weight of a rank that has gradients of earlier batches, but no rows in the last. It must add
# to the sum of the gradients, and nothing to that of the weights.
_NO_ROWS = 2.0**-60


class Left:
    """What one optimizer's parameters hold. Call `cover` before an `Exchange` hooks them.

    `accumulates` says that a step's gradient is not the update's, even on one rank.
    """

    def __init__(
        self, world: World, model: torch.nn.Module, review: Review, accumulates: bool
    ) -> None:
        context = context_of(world)
        self._passes = passes = context.attribute(Passes)
        passes.updates = context.attribute(Updates)
        passes.size = world.size
        self._channel = channel_of(world)
        self._review = review
        self._is_partial = accumulates or world.size > 1
        self._has_spent = False
        self._last_serial: int | None = None  # of the share that last weighted a step
        self._followers: list[Follower] = []
        self._set: set[Follower] = set()
        self._hook_tables: list[dict[int, Any]] = []
        self._modules: list[ModuleWeights] = []
        for module in fsdp.units(model).values():
            if id(module) not in passes.sharded_modules:
                passes.sharded_modules[id(module)] = ModuleWeights(passes, module)
            self._modules.append(passes.sharded_modules[id(module)])
            self._modules[-1].users += 1

    def cover(self, params: Iterable[torch.Tensor]) -> None:
        """Follow those of `params` that are new."""
        followers = self._passes.followers
        for param in params:
            if not (param.is_floating_point() or param.is_complex()):
                continue
            if id(param) not in followers:
                followers[id(param)] = Follower(self._passes, param)
            follower = followers[id(param)]
            if follower not in self._set:
                follower.users += 1
                follower.is_guarding |= self._is_partial
                self._set.add(follower)
                self._followers.append(follower)
                self._hook_tables.append(follower.hook_table)

    def _settle(self, is_weighted: bool = False) -> None:
        for follower in self._followers:
            if follower.is_active:
                refusal = follower.settle()
                if refusal is None or (is_weighted and refusal in refusals.OF_NO_WEIGHT):
                    continue
                if self._is_partial or refusal is refusals.TAKEN:
                    self._review.object(refusal())
        for module in self._modules:
            if module.refusal is not None:
                self._review.object(module.refusal())

    def discard(self) -> None:
        """Hear that the gradients are about to be cleared."""
        for follower in self._followers:
            if follower.is_active:
                follower.settle()
                follower.fraction = None
        for module in self._modules:
            module.forget()

    def add(
        self, exchange: Exchange, loss: Any, weight: float, last: bool, retain_graph: bool
    ) -> None:
        """Add the gradient of `loss`, or with None what is left, with a given weight."""
        passes = self._passes
        self._settle(is_weighted=True)
        if loss is None:
            exchange.add_left(weight)
        else:
            passes.taken = self._set
            passes.weight = weight
            # Our hooks have no work in this pass. Those beside a program's own stay, in order.
            paused = [(table, table.popitem()) for table in self._hook_tables if len(table) == 1]
            try:
                exchange.backward(loss, weight, last, retain_graph)
            finally:
                for table, (key, hook) in paused:
                    table[key] = hook
                passes.taken = set()
                passes.weight = None
        for follower in self._followers:
            follower.fraction = None
            if follower.param.requires_grad:
                follower.leave_stand_in(is_spent=False)

    def leave_spent(self, exchange: Exchange) -> None:
        """Give what a step has left with no gradient something that the program can zero."""
        self._has_spent = True
        followers = self._passes.followers
        for stage in exchange.used():
            if stage.param.grad is None:
                followers[id(stage.param)].leave_stand_in(is_spent=True)

    def zeroed(self) -> set[int]:
        """Return the ids of the parameters whose spent gradients have been zeroed since."""
        found: set[int] = set()
        if not self._has_spent:
            return found
        for follower in self._followers:
            if follower.was_zeroed:
                follower.was_zeroed = False
                found.add(id(follower.param))
        return found

    def weigh(self, exchange: Exchange) -> tuple[float | None, float]:
        """Make the gradients ready for `add_left`, and return its weight and scale."""
        passes = self._passes
        self._settle()
        passes.stop_listening()
        followed = [each for each in self._followers if each.fraction is not None]
        try:
            if not exchange.has_new():
                return None, 1.0
            share = passes.updates.share()
            if followed:
                self._review.note(passes.weighed)
            if share is None and followed and not self._modules:
                share = passes.last_share
            if share is not None and not share.total:
                # All its samples were bad, so the step is of the batches before it, if any are new.
                share = share.earlier
                if share is None or share.serial == self._last_serial:
                    return self._drop(exchange)
            self._last_serial = None if share is None else share.serial
            if self._modules:
                return self._weigh_shards(share)
            return self._weigh_parts(exchange, followed, share)
        finally:
            for follower in followed:
                follower.fraction = None
            for module in self._modules:
                module.forget()

    @staticmethod
    def _drop(exchange: Exchange) -> tuple[None, float]:
        """Discard gradients that are of no rows."""
        for stage in exchange.stages:
            if stage.is_new():
                stage.param.grad = None
        return None, 1.0

    def _weigh_shards(self, share: Share | None) -> tuple[float, float]:
        """FSDP has formed the weighted mean already, which these two leave as it is."""
        if share is None:
            return 1.0, 1.0
        had_rows = any(module.has_rows for module in self._modules)
        weight = share.rows or had_rows * _NO_ROWS * share.total
        return weight, share.total / self._passes.size

    def _weigh_parts(
        self, exchange: Exchange, followed: list[Follower], share: Share | None
    ) -> tuple[float | None, float]:
        fraction = self._passes.fraction(share)
        common = fraction or max((each.fraction or 0.0 for each in followed), default=0.0)
        if not common:
            return self._drop(exchange)
        for follower in followed:
            follower.convert(common)
        if share is None:
            return 1.0, 1.0
        if share.rows:
            return float(share.rows), 1.0
        if any(follower.was_added_to for follower in followed):
            self._review.object(refusals.ADDED_WITHOUT_ROWS())
        return _NO_ROWS * share.total, common / _NO_ROWS

    @contextlib.contextmanager
    def unused(self, method: str) -> Iterator[None]:
        """Raise on all ranks if a method, in this block, uses gradients that are no means."""
        before = [follower.uses() for follower in self._followers]
        yield
        if before != [follower.uses() for follower in self._followers]:
            self._channel.fail(method, refusals.BYPASSED(method=method))

    def lift_stand_ins(self) -> None:
        """Leave only real gradients in `grad`."""
        for follower in self._followers:
            follower.lift_stand_in()

    def close(self) -> None:
        """Let go of the parameters and modules that no other optimizer has."""
        self.discard()
        for follower in self._followers:
            follower.users -= 1
        for module in self._modules:
            module.users -= 1
        self._followers = []
        self._set = set()
        self._hook_tables = []
        self._modules = []
        for known in self._passes.followers, self._passes.sharded_modules:
            for key in [key for key, each in known.items() if not each.users]:
                known.pop(key).close()
