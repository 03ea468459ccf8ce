"""Follow one parameter's `grad` from plain `loss.backward()` to the step."""

from typing import Any

import torch

from hpcload.torch import compat, guards, refusals
from hpcload.torch.clipping_hooks import ClippingHooks
from hpcload.torch.guards import Uses
from hpcload.torch.passes import Passes
from hpcload.torch.refusals import Refusal
from hpcload.trees.arrays import is_sharded


class Follower:
    """The gradient counts in the update times its `fraction`.

    It stays in `grad` until the step, so that a program can discard it in any way that it likes.
    """

    def __init__(self, passes: Passes, param: torch.Tensor) -> None:
        self.users = 0  # optimizers
        self.param = param
        self.is_guarding = passes.size > 1
        self.is_active = False  # there is something to `settle`
        self.fraction: float | None = None
        self.was_zeroed = False  # the stand-in for a gradient that a step has used
        self.was_added_to = False  # by the program, as of the last `settle`
        self._passes = passes
        self._refusal: Refusal | None = None
        self._uses = Uses(param.numel())
        self._guarded: torch.Tensor | None = None
        self._stand_in: torch.Tensor | None = None
        self._stand_in_uses = Uses(param.numel())
        self._is_spent = False
        self._is_clipped = False  # by a hook
        self._clipping_hooks = ClippingHooks(param, self._on_clipping)
        self._hooks: list[Any] = []
        self.hook_table: dict[int, Any] = {}  # of all hooks on the parameter, if it has ours
        if not is_sharded(param):  # FSDP's gradients are those of all ranks already
            self._hooks.append(compat.hook_gradient(param, self._before))
            self.hook_table = compat.gradient_hooks(param)
        if passes.size > 1:
            self._clipping_hooks.watch()

    def _before(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        passes = self._passes
        if passes.size > 1:
            self._clipping_hooks.watch()
        if self in passes.taken or grad is None:
            return None
        is_never_zeroed = self._is_spent and self._holds_untouched_stand_in()
        self.lift_stand_in()
        if not self.is_guarding:
            return None
        if len(self._hooks) == 1:  # a program that only uses opt.backward never pays for it
            self._hooks.append(self.param.register_post_accumulate_grad_hook(self._after))  # type: ignore[no-untyped-call]
        self._look_at_gradient()
        self.is_active = True
        if is_never_zeroed:
            self._refusal = refusals.NEVER_ZEROED
        fraction = passes.fraction(passes.share())
        if self.fraction and not fraction:
            return torch.zeros_like(grad)  # a mean over no rows may be NaN
        self.convert(fraction)
        if not passes.returns(self.param) or grad.requires_grad or not compat.is_plain(grad):
            return None
        returned = grad.detach()  # by `autograd.grad`, to a program that may put it into `grad`
        guards.guard(returned, Uses(grad.numel()), is_gradient=True, stands_in=False)
        return returned

    def _holds_untouched_stand_in(self) -> bool:
        is_there = self._stand_in is not None and self.param.grad is self._stand_in
        return is_there and not self._stand_in_uses.zeroed

    def _on_clipping(self) -> None:
        if self._passes.is_for_whole_share():
            self.is_active = True
            self._is_clipped = True

    def _after(self, param: torch.Tensor) -> None:
        passes = self._passes
        if self in passes.taken or param.grad is None:
            return
        self._refusal = self._refusal or passes.refusal(passes.share())
        self._unguard()
        self._uses.read = False
        if type(param.grad) is torch.Tensor:
            self._guarded = param.grad
            guards.guard(param.grad, self._uses, is_gradient=True, stands_in=False)

    def convert(self, fraction: float) -> None:
        """Rescale the gradient, so that it counts the same with another `fraction`."""
        grad = self.param.grad
        if grad is not None and self.fraction is not None and self.fraction != fraction:
            self._passes.rescalings += 1
            with torch.no_grad(), compat.unguarded():
                if self.fraction:
                    grad.mul_(self.fraction / fraction)
                else:
                    grad.zero_()
        self.fraction = fraction

    def _look_at_gradient(self) -> None:
        """Forget a gradient that has been discarded, and judge one that has been replaced."""
        grad = self.param.grad
        uses = self._uses
        if grad is None or uses.zeroed:
            self._unguard()
            self._uses = Uses(uses.length)
            self._refusal = None
            self.fraction = None
        elif self._guarded is not None and grad is not self._guarded:
            uses.edited |= uses.read

    def _unguard(self) -> None:
        if self._guarded is not None:
            guards.unguard(self._guarded)
            self._guarded = None

    def leave_stand_in(self, is_spent: bool) -> None:
        """Put something in `grad` for a gradient that has been taken, or that a step has spent."""
        self.is_active = True
        self._is_spent = is_spent
        try:
            if self._stand_in is not None:
                self.param.grad = self._stand_in
                return
        except RuntimeError:  # the parameter has another dtype or device by now
            pass
        self._stand_in = guards.stand_in_for(self.param, self._stand_in_uses)
        self.param.grad = self._stand_in

    def lift_stand_in(self) -> None:
        """Take the stand-in out of `grad`, if it is there."""
        if self._stand_in is not None and self.param.grad is self._stand_in:
            self.param.grad = None
            self.was_zeroed |= self._is_spent and self._stand_in_uses.zeroed

    def settle(self) -> Refusal | None:
        """Leave a plain tensor or None in `grad`. Return what was wrong with its use."""
        self.is_active = False
        self.lift_stand_in()
        found = None
        if self.fraction is not None:
            self._look_at_gradient()
            self._unguard()
            grad = self.param.grad
            if isinstance(grad, guards.Guarded):  # a multiple, or what `autograd.grad` returned
                self._uses.edited |= grad.uses.edited
                guards.unguard(grad)
            self.was_added_to = self._uses.added_to
            found = refusals.EDITED if self._uses.edited else self._refusal
            self._uses = Uses(self._uses.length)
            self._refusal = None
        if self._is_clipped:
            self._is_clipped = False
            found = refusals.CLIPPED_IN_HOOK
        uses = self._stand_in_uses
        if uses.read or uses.edited or uses.zeroed:
            if (uses.read or uses.edited) and not self._is_spent:
                found = refusals.TAKEN
            uses.read = uses.edited = uses.zeroed = False
        return found

    def uses(self) -> tuple[bool, ...]:
        """Return what differs once the gradient has been read or changed."""
        taken = self._stand_in_uses
        touched = (taken.read or taken.edited) and not self._is_spent
        return self._uses.read, self._uses.edited, touched

    def close(self) -> None:
        """Let go of the parameter."""
        self.settle()
        self._clipping_hooks.close()
        for hook in self._hooks:
            hook.remove()
