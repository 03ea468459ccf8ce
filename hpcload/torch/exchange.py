"""Move a model's gradients into the accumulation window, and their mean back to `grad`."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hpcload.comm.world import World, channel_of
from hpcload.gradients.window import Sums, Window
from hpcload.torch.staging import Staging, WideSum, give_all

_BYTES_A_HOOK = 1 << 20  # a hook costs about as much as copying a small tensor


class _Listener:
    """Puts gradients into the window as backward computes them, so that sending can overlap.

    Autograd calls `on_gradient`, on its own thread, between `begin` and `end`. Small tensors have
    no hook of their own, and are taken at a later tensor's. The model's hooks keep this object
    alive, so it refers to the window only during a pass.
    """

    def __init__(self) -> None:
        self._put: Callable[[int, Any], None] | None = None
        self._stages: list[Staging] = []
        self._reached = 0  # all stages before it have been put, but for the stragglers
        self._stragglers: list[int] = []

    def begin(self, stages: list[Staging], put: Callable[[int, Any], None]) -> None:
        """Call this as a backward pass of ours begins."""
        self._stages = stages
        self._put = put
        self._reached = 0
        self._stragglers = []

    def end(self) -> None:
        """Call this once it has ended."""
        self._stages = []
        self._put = None

    def on_gradient(self, last: int, _: torch.Tensor) -> None:
        if self._put is None:
            return
        due = [*self._stragglers, *range(self._reached, last + 1)]
        self._reached = max(self._reached, last + 1)
        self._stragglers = []
        for k in due:
            values = self._stages[k].take()
            if values is None:
                self._stragglers.append(k)
            else:
                self._put(k, values)


class Exchange:
    """The gradients of a fixed set of parameters, in the order that backward reaches them.

    `make` gives the sums for them, which `window` takes. Collective to make.
    """

    def __init__(
        self, world: World, window: Window, stages: list[Staging], make: Callable[[], Sums]
    ) -> None:
        self.window = window
        self.stages = stages
        with channel_of(world).together("DistributedOptimizer") as details:
            details.update({f"the memory order of {s.name}": s.order for s in stages})
            details["trainable parameters"] = [stage.name for stage in reversed(stages)]
        window.take(make)
        self._hooks: list[Any] = []
        self._listener = _Listener()
        self.carried: tuple[float, float] | None = None  # see `_carry_over`
        # The model must not keep a dropped optimizer's buffers alive through its hooks.
        self._unhook = weakref.finalize(window, _remove, self._hooks)
        unhooked_bytes = 0
        for k, (stage, flat) in enumerate(zip(self.stages, self.window.results, strict=True)):
            stage.attach(flat)
            param = stage.param
            trainable = param.requires_grad
            param.requires_grad_(True)  # hooks need it, and it may be frozen just for now
            if param.itemsize < 4:
                self._hooks += WideSum(param).hooks
            unhooked_bytes += window.slots[k].nbytes
            if unhooked_bytes >= _BYTES_A_HOOK and (window.takes_at_once or window.overlaps):
                unhooked_bytes = 0
                hook = functools.partial(self._listener.on_gradient, k)
                self._hooks.append(param.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
            param.requires_grad_(trainable)

    def _collect(self, put: Callable[[int, Any], None]) -> None:
        for k, stage in enumerate(self.stages):
            values = stage.take()
            if values is not None:
                put(k, values)
        if self.window.takes_at_once:
            self.window.flush()

    def backward(self, loss: torch.Tensor, weight: float, last: bool, retain_graph: bool) -> None:
        """Add the gradient of `loss`, and start the exchange if it is the `last`."""
        self._carry_over()
        for stage in self.stages:
            stage.drop_stale()
        is_early = last and self.window.overlaps and self.window.expects_no_more()
        if is_early or self.window.takes_at_once:
            self.window.begin(weight)
            if is_early:
                self.window.start()
            self._listener.begin(self.stages, self.window.put)
            try:
                loss.backward(retain_graph=retain_graph)  # type: ignore[no-untyped-call]
            finally:
                self._listener.end()
        else:
            loss.backward(retain_graph=retain_graph)  # type: ignore[no-untyped-call]
            self.window.begin(weight)
        if last:
            self._collect(self.window.put_stable)
        else:
            self._collect(self.window.put)

    def has_new(self) -> bool:
        """Tell whether any parameter has a gradient other than the one that the last step left."""
        for stage in self.stages:  # noqa: SIM110 - a generator would cost a call a parameter
            if stage.param.grad is not None and stage.is_new():
                return True
        return False

    def add_pending(self, weight: float | None, scale: float = 1.0) -> None:
        """Add the gradients that are in `grad`. With no `weight`, any that there are weigh 1."""
        self._carry_over()
        has_gradient = False
        for stage in self.stages:
            if stage.param.grad is not None:
                stage.drop_stale()
                has_gradient |= stage.param.grad is not None
        if weight is None:
            if not has_gradient:
                return
            weight = 1.0
        self.window.begin(weight)
        self._collect(lambda k, values: self.window.put(k, values, scale))

    def _carry_over(self) -> None:
        """Add the last mean again with the weight and scale in `carried`, unless it was cleared.

        This serves closures that do not zero the gradients: in one process they would accumulate.
        """
        if self.carried is None:
            return
        weight, scale = self.carried
        self.carried = None
        untouched = [stage for stage in self.stages if stage.is_untouched()]
        if not weight or not untouched:
            return
        added_to = self.has_new()
        for stage in untouched:
            stage.forget()
        if not added_to:
            self.add_pending(weight, scale)

    def reduce(self, tolerant: bool, mark: bool) -> bool:
        """Give the parameters the mean, if there is one. Collective."""
        reduced = self.window.reduce(tolerant=tolerant, mark=mark)
        if reduced:
            give_all(self.used())
        return reduced

    def used(self) -> Iterator[Staging]:
        """Yield the stages for which some rank had a gradient in the last step."""
        return itertools.compress(self.stages, self.window.used)

    def remember(self) -> None:
        """Note the gradients that a step has used, so that no later add counts them."""
        for stage in self.stages:
            stage.remember()

    def close(self) -> None:
        """Remove the hooks and close the window. Collective."""
        self._unhook()
        self.window.close()


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
