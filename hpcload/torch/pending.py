"""Weight the gradients that wait in `param.grad`, so that the update equals one process's.

Plain `loss.backward()` gives no weight, so each gradient counts by this rank's fraction of the
global batch. `opt.backward` moves gradients straight into the window, and leaves placeholders.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from hpcload.comm.world import World, channel_of, context_of
from hpcload.gradients.review import Review
from hpcload.steps import Share, Updates
from hpcload.torch import fsdp, refusals
from hpcload.torch.exchange import Exchange
from hpcload.torch.fsdp_weights import ModuleWeights
from hpcload.torch.passes import BackwardPasses
from hpcload.torch.tracker import GradientTracker

# The weight of a rank that has gradients of earlier batches, but no rows in the last. It must add
# to the sum of the gradients, and nothing to that of the weights.
_NEGLIGIBLE_WEIGHT = 2.0**-60


class PendingGradients:
    """The gradients of one optimizer's parameters, between backward and step.

    Call `cover` before an `Exchange` hooks the parameters. `accumulates` says that one step's
    gradient is only part of an update's, even on one rank.
    """

    def __init__(
        self, world: World, model: torch.nn.Module, review: Review, accumulates: bool
    ) -> None:
        context = context_of(world)
        passes = context.attribute(BackwardPasses)
        self._passes = passes
        passes.updates = context.attribute(Updates)
        passes.size = world.size
        self._channel = channel_of(world)
        self._review = review
        self._is_partial = accumulates or world.size > 1
        self._has_spent = False
        self._last_serial: int | None = None  # of the share that last weighted a step
        self._trackers: list[GradientTracker] = []
        self._tracker_set: set[GradientTracker] = set()
        self._hook_tables: list[dict[int, Any]] = []
        self._modules: list[ModuleWeights] = []
        for module in fsdp.units(model).values():
            if id(module) not in passes.sharded_modules:
                passes.sharded_modules[id(module)] = ModuleWeights(passes, module)
            self._modules.append(passes.sharded_modules[id(module)])
            self._modules[-1].users += 1

    def cover(self, params: Iterable[torch.Tensor]) -> None:
        """Start tracking those of `params` that are not yet tracked."""
        trackers = self._passes.trackers
        for param in params:
            if not (param.is_floating_point() or param.is_complex()):
                continue
            if id(param) not in trackers:
                trackers[id(param)] = GradientTracker(self._passes, param)
            tracker = trackers[id(param)]
            if tracker not in self._tracker_set:
                tracker.users += 1
                tracker.is_guarding |= self._is_partial
                self._tracker_set.add(tracker)
                self._trackers.append(tracker)
                self._hook_tables.append(tracker.hook_table)

    def _end_tracking(self, is_weighted: bool = False) -> None:
        """Leave plain tensors or None in `grad`, and have the next update raise any misuse."""
        for tracker in self._trackers:
            if tracker.is_active:
                refusal = tracker.settle()
                if refusal is None or (is_weighted and refusal in refusals.OF_NO_WEIGHT):
                    continue
                if self._is_partial or refusal is refusals.TAKEN:
                    self._review.object(refusal())
        for module in self._modules:
            if module.refusal is not None:
                self._review.object(module.refusal())

    def discard(self) -> None:
        """Forget the gradients, which `zero_grad` is about to clear."""
        for tracker in self._trackers:
            if tracker.is_active:
                tracker.settle()
                tracker.fraction = None
        for module in self._modules:
            module.forget()

    def add(
        self, exchange: Exchange, loss: Any, weight: float, last: bool, retain_graph: bool
    ) -> None:
        """Add the gradient of `loss` with `weight`. With None, add what is in `grad` already."""
        passes = self._passes
        self._end_tracking(is_weighted=True)
        if loss is None:
            exchange.add_pending(weight)
        else:
            passes.taken = self._tracker_set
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
        for tracker in self._trackers:
            tracker.fraction = None
            if tracker.param.requires_grad:
                tracker.set_placeholder(is_spent=False)

    def set_spent_placeholders(self, exchange: Exchange) -> None:
        """After a sharded step, which leaves no gradient, put in one that the program can zero."""
        self._has_spent = True
        trackers = self._passes.trackers
        for stage in exchange.used():
            if stage.param.grad is None:
                trackers[id(stage.param)].set_placeholder(is_spent=True)

    def zeroed(self) -> set[int]:
        """Return the ids of the parameters whose spent gradients have been zeroed since."""
        found: set[int] = set()
        if not self._has_spent:
            return found
        for tracker in self._trackers:
            if tracker.was_zeroed:
                tracker.was_zeroed = False
                found.add(id(tracker.param))
        return found

    def weigh(self, exchange: Exchange) -> tuple[float | None, float]:
        """Rescale the gradients to one common weight, and return `add_pending`'s weight and scale.

        The weight is None if there is no new gradient.
        """
        passes = self._passes
        self._end_tracking()
        passes.stop_listening()
        tracked = [each for each in self._trackers if each.fraction is not None]
        try:
            if not exchange.has_new():
                return None, 1.0
            share = passes.updates.share()
            if tracked:
                self._review.note(passes.weighed)
            if share is None and tracked and not self._modules:
                share = passes.last_share
            if share is not None and not share.total:
                # All its samples were bad, so the step is of the batches before it, if any are new.
                share = share.earlier
                if share is None or share.serial == self._last_serial:
                    return self._drop(exchange)
            self._last_serial = None
            if share is not None:
                self._last_serial = share.serial
            if self._modules:
                return self._weigh_shards(share)
            return self._weigh_replicated(exchange, tracked, share)
        finally:
            for tracker in tracked:
                tracker.fraction = None
            for module in self._modules:
                module.forget()

    @staticmethod
    def _drop(exchange: Exchange) -> tuple[None, float]:
        """Discard the new gradients, which were computed on no rows."""
        for stage in exchange.stages:
            if stage.is_new():
                stage.param.grad = None
        return None, 1.0

    def _weigh_shards(self, share: Share | None) -> tuple[float, float]:
        """Return a weight and scale that cancel: FSDP has formed the weighted mean already."""
        if share is None:
            return 1.0, 1.0
        had_rows = any(module.has_rows for module in self._modules)
        weight: float = share.rows
        if not weight and had_rows:
            weight = _NEGLIGIBLE_WEIGHT * share.total
        return weight, share.total / self._passes.size

    def _weigh_replicated(
        self, exchange: Exchange, tracked: list[GradientTracker], share: Share | None
    ) -> tuple[float | None, float]:
        common = self._passes.fraction(share)
        if not common:  # no rows in the last batch, though earlier ones may have had some
            common = max((each.fraction or 0.0 for each in tracked), default=0.0)
        if not common:
            return self._drop(exchange)
        for tracker in tracked:
            tracker.convert(common)
        if share is None:
            return 1.0, 1.0
        if share.rows:
            return float(share.rows), 1.0
        if any(tracker.was_added_to for tracker in tracked):
            self._review.object(refusals.ADDED_WITHOUT_ROWS())
        return _NEGLIGIBLE_WEIGHT * share.total, common / _NEGLIGIBLE_WEIGHT

    @contextlib.contextmanager
    def unused(self, method: str) -> Iterator[None]:
        """Raise on all ranks if `method`, in this block, uses gradients before the reduction."""
        before = [tracker.uses() for tracker in self._trackers]
        yield
        if before != [tracker.uses() for tracker in self._trackers]:
            self._channel.fail(method, refusals.BYPASSED(method=method))

    def remove_placeholders(self) -> None:
        """Leave only real gradients in `grad`."""
        for tracker in self._trackers:
            tracker.remove_placeholder()

    def close(self) -> None:
        """Stop tracking the parameters and modules that no other optimizer uses."""
        self.discard()
        for tracker in self._trackers:
            tracker.users -= 1
        for module in self._modules:
            module.users -= 1
        self._trackers = []
        self._tracker_set = set()
        self._hook_tables = []
        self._modules = []
        for known in self._passes.trackers, self._passes.sharded_modules:
            for key in [key for key, each in known.items() if not each.users]:
                known.pop(key).close()
