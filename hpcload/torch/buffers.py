"""Keep a model's buffers, such as an observer's ranges, equal on all ranks.

They are read as a few flat tensors, so a step's operations do not grow with their number.
"""

import itertools

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from hpcload.comm.world import World, channel_of
from hpcload.errors import NonFiniteError
from hpcload.exchange.federated import federated_average
from hpcload.torch import compat
from hpcload.torch.process_group import Group
from hpcload.trees.arrays import bits

_WHAT = "opt.step"
_LARGE_BYTES = 1 << 20  # on the host, such a buffer is read where it lies
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Named = dict[str, torch.Tensor]


class _Pack:
    """Buffers of one dtype and device, as one flat tensor. `agreed` is what all ranks last had."""

    def __init__(self, buffers: Named) -> None:
        self.names = list(buffers)
        self.bounds = np.cumsum([0, *(each.numel() for each in buffers.values())])
        self._places: list[tuple[int, tuple[int, ...]]] = []
        self.follow(buffers)
        self.agreed = self.read().clone()

    def follow(self, buffers: Named) -> None:
        """Pick up buffers that the model has replaced by tensors of the same shape and dtype."""
        ours = [buffers[name] for name in self.names]
        places = [(each.data_ptr(), each.stride()) for each in ours]
        if places != self._places:
            self._places = places
            self._buffers = [each.detach() for each in ours]
            self._views = [
                each.view(-1) if each.is_contiguous() else None for each in self._buffers
            ]
            self._scratch: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        """Return the values, perhaps in the buffer's own memory."""
        pairs = zip(self._buffers, self._views, strict=True)
        parts = [each.reshape(-1) if view is None else view for each, view in pairs]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts)

    def write(self, values: torch.Tensor) -> None:
        """Give the buffers these values, which all ranks have."""
        if self._scratch is None:
            self._scratch = torch.empty_like(self.agreed)
            spans = zip(self._buffers, itertools.pairwise(self.bounds.tolist()), strict=True)
            self._slots = [self._scratch[a:b].view(each.shape) for each, (a, b) in spans]
        self._scratch.copy_(values)
        compat.copy_each(self._buffers, self._slots)
        self.agreed.copy_(self._scratch)

    def differences(self, values: torch.Tensor) -> torch.Tensor:
        """Return which of `values` have other bits than was agreed."""
        # Kernels update statistics without raising a tensor's version, so only a copy can tell.
        kind = _INTEGERS[min(values.itemsize, 8)]
        differ = values.view(kind) != self.agreed.view(kind)
        if values.itemsize > 8:
            return differ.view(-1, 2).any(1)
        return differ

    def names_of(self, mask: torch.Tensor) -> list[str]:
        """Return the buffers that have an element in a mask on the host."""
        found = np.logical_or.reduceat(mask.numpy(), self.bounds[:-1])
        return list(itertools.compress(self.names, found))


def _pack(buffers: Named) -> list[_Pack]:
    groups: dict[object, Named] = {}
    for name, each in buffers.items():
        is_alone = each.is_cpu and each.nbytes > _LARGE_BYTES
        if not each.numel():
            continue
        if is_alone:
            groups[name] = {name: each}
        else:
            groups.setdefault((each.device, each.dtype), {})[name] = each
    return [_Pack(group) for group in groups.values()]


def _forms(buffers: Named) -> dict[str, tuple[torch.Size, torch.dtype, torch.device]]:
    return {name: (each.shape, each.dtype, each.device) for name, each in buffers.items()}


class Buffers:
    """The buffers that are part of the model's state. They are equal when this is made."""

    def __init__(self, world: World, model: torch.nn.Module) -> None:
        self._world = world
        self._channel = channel_of(world)
        self._places = {
            f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if compat.is_saved(module, name) and buffer.layout == torch.strided and world.size > 1
        }
        self.accept()

    def accept(self) -> None:
        """Record the present values as the ones that all ranks have."""
        now = self._now()
        self._forms = _forms(now)
        self._packs = _pack(now)

    def _now(self) -> Named:
        return {key: getattr(*place) for key, place in self._places.items()}

    def _follow(self) -> bool:
        """Return whether the buffers still have their forms, and so fit the packs."""
        now = self._now()
        if _forms(now) != self._forms:
            return False
        for pack in self._packs:
            pack.follow(now)
        return True

    def average(self, weight: float) -> None:
        """Replace what changed on any rank by its weighted mean. Collective."""
        if not self._places:
            return
        fits, _ = self._channel.agree(_WHAT, self._follow())
        if fits:
            self._average(weight)
        else:
            self._average_resized(weight)

    def _average(self, weight: float) -> None:
        changes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        digest = xxhash.xxh3_64()
        for k, pack in enumerate(self._packs):
            values = pack.read()
            mask = pack.differences(values).cpu()
            if mask.numpy().any():
                changes[k] = values.cpu(), mask
                digest.update(repr(k).encode())
                digest.update(bits(changes[k][0]).data)
        least, most = self._channel.agree(_WHAT, digest.intdigest() >> 1)
        if least == most:  # as BatchNorm's are, over the global batch
            for k, (values, _) in changes.items():
                self._packs[k].agreed.copy_(values)
            return
        changed = self._world.allreduce(np.isin(range(len(self._packs)), list(changes)), "max")
        for k in np.flatnonzero(changed).tolist():
            self._average_pack(self._packs[k], changes.get(k), weight)

    def _average_pack(
        self, pack: _Pack, change: tuple[torch.Tensor, torch.Tensor] | None, weight: float
    ) -> None:
        if change is None:
            change = (
                pack.agreed.cpu(),
                torch.zeros(len(pack.agreed), dtype=torch.bool, device="cpu"),
            )
        values = change[0].clone()
        mask = change[1]
        self._world.allreduce(mask.numpy(), "max")
        with self._channel.together(_WHAT):
            invalid = pack.names_of(values.isnan() & mask)
            if weight and invalid:
                raise NonFiniteError(
                    f"The buffer {invalid[0]!r} holds NaN. Check that rank's data."
                )
        names = pack.names_of(mask)
        label = names[0]
        if len(names) > 1:
            label += ", or a later buffer"
        values[mask] = federated_average(self._world, {label: values[mask]}, weight=weight)[label]
        pack.write(values)

    def _average_resized(self, weight: float) -> None:
        """Give a buffer that a forward pass has resized, as in QAT, to ranks that ran none."""
        now = self._now()
        mine = {k: x.detach().cpu() for k, x in now.items() if x.shape != self._forms[k][0]}
        resized = self._channel.merge(_WHAT, mine, dict.__or__)
        for key in resized.keys() - mine.keys():
            self._set(key, resized[key])
        now = {key: each.detach() for key, each in self._now().items()}
        federated_average(self._world, now, weight=weight)
        self.accept()

    def _set(self, key: str, values: torch.Tensor) -> None:
        with torch.no_grad():
            buffer = getattr(*self._places[key])
            if buffer.shape != values.shape:
                buffer.resize_(values.shape)
            buffer.copy_(values)

    def recover(self) -> None:
        """After a step with no gradient, undo what is not finite and average the rest."""
        fits = self._follow()
        for pack in self._packs:
            names = pack.names
            if fits:
                values = pack.read()
                names = pack.names_of((pack.differences(values) & ~values.isfinite()).cpu())
            for name in names:
                self._undo(pack, name)
        self.average(1.0)

    def _undo(self, pack: _Pack, name: str) -> None:
        if not getattr(*self._places[name]).isfinite().all():
            k = pack.names.index(name)
            before = pack.agreed[pack.bounds[k] : pack.bounds[k + 1]]
            self._set(name, before.view(self._forms[name][0]))


class DeviceBuffers(Buffers):
    """Averages on the device. The host cannot tell which have changed, so all are reduced."""

    def __init__(self, world: World, model: torch.nn.Module, group: Group) -> None:
        super().__init__(world, model)
        self._group = group

    def _average(self, weight: float) -> None:
        device = self._group.device
        if any(x.agreed.device != device or x.agreed.is_complex() for x in self._packs):
            super()._average(weight)
            return
        for pack in self._packs:
            values = pack.read()
            if values.is_floating_point():
                pack.write(self._mean(values, pack.differences(values), weight))
            else:
                pack.write(self._reduce(values.to(torch.int64, copy=True), dist.ReduceOp.MAX))

    def _mean(self, values: torch.Tensor, changed: torch.Tensor, weight: float) -> torch.Tensor:
        weighted = torch.cat([values.new_ones(1), values]).double()
        if weight:
            weighted = weighted * weight
        else:  # they may be NaN
            weighted = torch.zeros_like(weighted)
        sums = self._reduce(torch.cat([weighted, changed]), dist.ReduceOp.SUM)
        total, weighted, changes = torch.split(sums, [1, len(values), len(values)])
        return torch.where(changes > 0, weighted / total, values)

    def _reduce(self, values: torch.Tensor, op: "dist.ReduceOp.RedOpType") -> torch.Tensor:
        with self._channel:
            self._group.backend.allreduce(values, op).wait()
        return values
