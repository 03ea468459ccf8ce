"""Keep a model's buffers, such as BatchNorm's running statistics, equal on all ranks."""

import numpy as np
import torch
import torch.distributed as dist

from hpcload.comm.world import World, channel_of
from hpcload.exchange.federated import federated_average
from hpcload.torch import compat
from hpcload.torch.process_group import Group
from hpcload.trees.arrays import bits

_RESIZED = 2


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
        changed = np.array([_change(now[key], self._agreed[key]) for key in now], np.uint8)
        if self._world.allreduce(changed, "max").max() == _RESIZED:
            now = self._resize(now)
        if chosen := {key: now[key] for key, differs in zip(now, changed, strict=True) if differs}:
            federated_average(self._world, chosen, weight=weight)
            self._agreed.update({key: tensor.clone() for key, tensor in chosen.items()})
        return list(chosen)

    def _resize(self, now: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Give a buffer that a forward pass has resized, as in QAT, to ranks that ran none."""
        mine = {k: x.cpu() for k, x in now.items() if x.shape != self._agreed[k].shape}
        resized = channel_of(self._world).merge("opt.step", mine, dict.__or__)
        for key in resized.keys() - mine.keys():
            self._set(key, resized[key])
        return self._now()

    def _set(self, key: str, values: torch.Tensor) -> None:
        with torch.no_grad():
            buffer = getattr(*self._places[key])
            (buffer if buffer.shape == values.shape else buffer.resize_(values.shape)).copy_(values)

    def recover(self) -> None:
        """After a step with no gradient, undo what is not finite and average the rest."""
        for key, tensor in self._now().items():
            if _change(tensor, self._agreed[key]) and not tensor.isfinite().all():
                self._set(key, self._agreed[key])
        self.average(1.0)


def _change(new: torch.Tensor, old: torch.Tensor) -> int:
    if new.shape != old.shape:
        return _RESIZED
    return not (torch.equal(new, old.to(new.device)) or np.array_equal(bits(new), bits(old)))


class DeviceBuffers(Buffers):
    """Averages on the device, where the host cannot know which have changed: so all travel."""

    def __init__(self, world: World, model: torch.nn.Module, group: Group) -> None:
        super().__init__(world, model)
        self._group = group

    def average(self, weight: float) -> list[str]:
        if not (now := self._now()):
            return []
        device, backend = self._group.device, self._group.backend
        plain = all(
            (x.shape, x.device) == (self._agreed[key].shape, device) and not x.is_complex()
            for key, x in now.items()
        )
        if not (channel := channel_of(self._world)).agree("opt.step", plain)[0]:
            return super().average(weight)
        floats = {key: x for key, x in now.items() if x.is_floating_point()}
        counts = {key: x for key, x in now.items() if key not in floats}
        changed = [(now[key] != self._agreed[key]).any().view(1) for key in floats]
        greatest = torch.cat([x.flatten().long() for x in (*changed, *counts.values())])
        total = torch.ones(1, dtype=torch.float64, device=device)
        sums = torch.cat([total, *(x.flatten().double() for x in floats.values())])
        sums.mul_(weight) if weight else sums.zero_()
        with channel:
            works = backend.allreduce(greatest, dist.ReduceOp.MAX), backend.allreduce(sums)
            for work in works:
                work.wait()
        means = torch.split(sums[1:] / sums[0], [x.numel() for x in floats.values()])
        flags, *maxima = torch.split(greatest, [len(floats), *map(torch.numel, counts.values())])
        for x, mean, flag in zip(floats.values(), means, flags, strict=True):
            x.copy_(mean.view(x.shape).where(flag.bool(), x))
        for x, most in zip(counts.values(), maxima, strict=True):
            x.copy_(most.view(x.shape))
        self.accept()
        return []
