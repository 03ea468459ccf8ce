"""Weight a rank's gradient by its rows before FSDP2 averages it, which it does within backward."""

from typing import Any

import torch

from hpcload.torch import compat, fsdp
from hpcload.torch.passes import BackwardPasses
from hpcload.torch.refusals import Refusal
from hpcload.trees.arrays import is_sharded


class ModuleWeights:
    """The gradient hooks of one module that `fully_shard` was applied to. Autograd calls them."""

    def __init__(self, passes: BackwardPasses, module: torch.nn.Module) -> None:
        self.users = 0  # optimizers
        self.refusal: Refusal | None = None
        self.has_rows = False  # in any plain pass since the last step
        self._passes = passes
        self._places = fsdp.places(module)
        uncompiled: Any = torch.compiler.disable
        self._hooks: list[Any] = [module.register_forward_pre_hook(uncompiled(self._on_gathered))]

    def _on_gathered(self, *_: object) -> None:
        """Hook the gathered parameters, which are the same objects in every later pass."""
        self._hooks[0].remove()
        gathered = {getattr(module, name) for module, name, _ in self._places}
        for param in gathered:
            if param.is_floating_point() and not is_sharded(param):
                self._hooks.append(compat.hook_gradient(param, self._weigh))

    def _weigh(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        passes = self._passes
        passes.remove_placeholders()
        if passes.weight is not None:  # opt.backward has put it in the loss
            factor = float(passes.weight > 0)
        else:
            share = passes.share()
            if self.refusal is None:
                self.refusal = passes.refusal(share)
            factor = 1.0
            if share is not None:
                factor = passes.size * share.rows / max(share.total, 1)
            self.has_rows |= factor > 0
        if grad is None or factor == 1:
            return None
        if factor == 0:
            return torch.zeros_like(grad)  # a mean over no rows may be NaN
        return grad * factor

    def forget(self) -> None:
        """Reset, once the gradients have been taken or discarded."""
        self.refusal = None
        self.has_rows = False

    def close(self) -> None:
        """Remove the hooks."""
        for hook in self._hooks:
            hook.remove()
