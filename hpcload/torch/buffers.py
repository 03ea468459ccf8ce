"""Keep a model's buffers, such as BatchNorm's running statistics, equal on all ranks."""

import numpy as np
import torch

from hpcload.comm.world import World
from hpcload.exchange.federated import federated_average
from hpcload.torch import compat
from hpcload.trees.arrays import bits


class Buffers:
    """The buffers that are part of the model's state. They are equal when this is made."""

    def __init__(self, world: World, model: torch.nn.Module) -> None:
        self._world = world
        self._places = {
            f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if compat.is_saved(module, name) and world.size > 1
        }
        self.accept()

    def accept(self) -> None:
        """Take the present values for those of all ranks."""
        # Kernels update statistics without raising a tensor's version, so only a copy can tell.
        self._agreed = {key: tensor.clone() for key, tensor in self._now().items()}

    def _now(self) -> dict[str, torch.Tensor]:
        return {key: getattr(*place).detach() for key, place in self._places.items()}

    def average(self, weight: float) -> list[str]:
        """Replace those that changed on any rank by their weighted mean; name them. Collective."""
        if not self._places:
            return []
        now = self._now()
        changed = np.array([not _same(now[key], self._agreed[key]) for key in now])
        self._world.allreduce(changed, "max")
        if chosen := {key: now[key] for key, differs in zip(now, changed, strict=True) if differs}:
            federated_average(self._world, chosen, weight=weight)
            self._agreed.update({key: tensor.clone() for key, tensor in chosen.items()})
        return list(chosen)

    def recover(self) -> None:
        """After a step with no gradient, undo what is not finite and average the rest."""
        for key, tensor in self._now().items():
            if not _same(tensor, self._agreed[key]) and not tensor.isfinite().all():
                tensor.copy_(self._agreed[key])
        self.average(1.0)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one, other.to(one.device)) or np.array_equal(bits(one), bits(other))
