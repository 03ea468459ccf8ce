"""Track one parameter's `grad` from plain `loss.backward()` to the step.

Until the reduction a gradient is only this rank's, so clipping it would be wrong. The tracker wraps
it in a `Guarded` tensor to notice that. Where `opt.backward` has taken the gradient away, it leaves
a placeholder, which notices reads as well.
"""

from typing import Any

import torch

from hpcload.torch import compat, guards, refusals
from hpcload.torch.clipping_hooks import ClippingHooks
from hpcload.torch.guards import Uses
from hpcload.torch.passes import BackwardPasses
from hpcload.torch.refusals import Refusal
from hpcload.trees.arrays import is_sharded


class GradientTracker:
    """Shared by all optimizers of the parameter. Its gradient counts with the weight `fraction`.

    The gradient stays in `grad` until the step, so a program can discard it in any way. Autograd
    calls the hooks on its own thread, while the program's waits in `backward`. All else runs on the
    program's thread.
    """

    def __init__(self, passes: BackwardPasses, param: torch.Tensor) -> None:
        self.users = 0  # optimizers
        self.param = param
        self.is_guarding = passes.size > 1
        self.is_active = False  # there is something to `settle`
        self.fraction: float | None = None
        self.was_zeroed = False  # the program has zeroed a spent placeholder
        self.was_added_to = False  # by the program, as of the last `settle`
        self._passes = passes
        self._refusal: Refusal | None = None
        self._uses = Uses(param.numel())
        self._guarded: torch.Tensor | None = None
        self._placeholder: torch.Tensor | None = None
        self._placeholder_uses = Uses(param.numel())
        self._is_spent = False  # the placeholder is for a gradient that a step has used
        self._is_clipped = False  # by a hook
        self._clipping_hooks = ClippingHooks(param, self._on_clipping)
        self._hooks: list[Any] = []
        self.hook_table: dict[int, Any] = {}  # all hooks on the parameter, if it has ours
        if not is_sharded(param):  # FSDP's gradients are those of all ranks already
            self._hooks.append(compat.hook_gradient(param, self._before_accumulation))
            self.hook_table = compat.gradient_hooks(param)
        if passes.size > 1:
            self._clipping_hooks.watch()

    def _before_accumulation(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        """Autograd's hook, before it adds `grad` to `param.grad`. A result replaces `grad`."""
        passes = self._passes
        if passes.size > 1:
            self._clipping_hooks.watch()
        if self in passes.taken or grad is None:
            return None
        is_never_zeroed = self._is_spent and self._holds_untouched_placeholder()
        self.remove_placeholder()
        if not self.is_guarding:
            return None
        if len(self._hooks) == 1:  # a program that only uses opt.backward never pays for it
            hook = self._after_accumulation
            self._hooks.append(self.param.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
        self._check_replaced()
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
        guards.guard(returned, Uses(grad.numel()), is_gradient=True, is_placeholder=False)
        return returned

    def _holds_untouched_placeholder(self) -> bool:
        is_there = self._placeholder is not None and self.param.grad is self._placeholder
        return is_there and not self._placeholder_uses.zeroed

    def _on_clipping(self) -> None:
        if self._passes.is_for_whole_share():
            self.is_active = True
            self._is_clipped = True

    def _after_accumulation(self, param: torch.Tensor) -> None:
        """Autograd's hook, once `param.grad` is up to date. It puts the guard on."""
        passes = self._passes
        if self in passes.taken or param.grad is None:
            return
        if self._refusal is None:
            self._refusal = passes.refusal(passes.share())
        self._unguard()
        self._uses.read = False
        if type(param.grad) is torch.Tensor:
            self._guarded = param.grad
            guards.guard(param.grad, self._uses, is_gradient=True, is_placeholder=False)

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

    def _check_replaced(self) -> None:
        """Forget a gradient that was discarded. One that was read and replaced counts as edited."""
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

    def set_placeholder(self, is_spent: bool) -> None:
        """Put the placeholder in `grad`. `is_spent` says that a step has used the real one."""
        self.is_active = True
        self._is_spent = is_spent
        try:
            if self._placeholder is not None:
                self.param.grad = self._placeholder
                return
        except RuntimeError:  # the parameter has another dtype or device by now
            pass
        self._placeholder = guards.placeholder_for(self.param, self._placeholder_uses)
        self.param.grad = self._placeholder

    def remove_placeholder(self) -> None:
        """Set `grad` to None if it holds the placeholder."""
        if self._placeholder is not None and self.param.grad is self._placeholder:
            self.param.grad = None
            self.was_zeroed |= self._is_spent and self._placeholder_uses.zeroed

    def settle(self) -> Refusal | None:
        """Leave a plain tensor or None in `grad`. Return the refusal for any misuse of it."""
        self.is_active = False
        self.remove_placeholder()
        found = None
        if self.fraction is not None:
            self._check_replaced()
            self._unguard()
            grad = self.param.grad
            if isinstance(grad, guards.Guarded):  # a multiple, or what `autograd.grad` returned
                self._uses.edited |= grad.uses.edited
                guards.unguard(grad)
            self.was_added_to = self._uses.added_to
            found = self._refusal
            if self._uses.edited:
                found = refusals.EDITED
            self._uses = Uses(self._uses.length)
            self._refusal = None
        if self._is_clipped:
            self._is_clipped = False
            found = refusals.CLIPPED_IN_HOOK
        uses = self._placeholder_uses
        if uses.read or uses.edited or uses.zeroed:
            if (uses.read or uses.edited) and not self._is_spent:
                found = refusals.TAKEN
            uses.read = False
            uses.edited = False
            uses.zeroed = False
        return found

    def uses(self) -> tuple[bool, ...]:
        """Return flags that change once the gradient has been read or edited."""
        taken = self._placeholder_uses
        touched = (taken.read or taken.edited) and not self._is_spent
        return self._uses.read, self._uses.edited, touched

    def close(self) -> None:
        """Remove the hooks and any guard."""
        self.settle()
        self._clipping_hooks.close()
        for hook in self._hooks:
            hook.remove()
