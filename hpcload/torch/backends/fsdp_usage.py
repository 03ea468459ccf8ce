"""Keep FSDP2 right when the ranks' batches use different parts of the model.

FSDP matches its collectives by their order alone. It reduces those parameters of a unit that have
a gradient on this rank, and gathers whichever unit this rank comes to next.

A *unit* is a module that `fully_shard` was applied to. `FsdpBackend` makes one `Usage`, whose hooks
on the units run within the forward and backward passes, and check collectively that all ranks are
at the same unit.
"""

import functools
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.comm.world import World, channel_of, context_of
from hpcload.torch import fsdp, refusals
from hpcload.torch.backends.backend import STEP
from hpcload.trees import walk
from hpcload.trees.arrays import is_sharded


class _Record:
    """What the hooks share. The model holds it through them, so it must not refer to its owner."""

    def __init__(self, channel: Channel, names: list[str]) -> None:
        self._channel = channel
        self._names = names
        self.watched: set[int] = set()  # ids of sharded parameters
        self.used: set[int] = set()
        self.hooks: list[Any] = []

    def require_same_unit(self, which_pass: str, unit: int) -> None:
        """Raise unless all ranks have come to the same unit. Collective."""
        least, most = self._channel.agree(f"the {which_pass} pass of an FSDP model", unit)
        if least != most:
            names = {"one": self._names[least], "other": self._names[most]}
            raise shared_by_all(refusals.FSDP_UNITS(which=which_pass, **names))

    def unhook(self) -> None:
        for hook in self.hooks:
            hook.remove()


class Usage:
    """Has FSDP reduce zeros for unused parameters, and tells which were used all the same."""

    def __init__(self, world: World, model: torch.nn.Module) -> None:
        units = fsdp.units(model)
        self._context = context_of(world)
        self._channel = channel_of(world)
        self._record = _Record(self._channel, list(units))
        self._pads = True
        self._pattern = 0  # a hash of the answers of `take`
        for number, unit in enumerate(units.values()):
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            else:
                self._pads = False
            places = fsdp.places(unit)
            if places:
                _Unit(self._record, number, places).hook(unit)
        # The hooks are collective, so no finaliser may remove them from one rank alone.
        self._context.on_close(self._record.unhook, self)

    def close(self) -> None:
        """Remove the hooks. Collective."""
        self._context.forget(self._record.unhook)
        self._record.unhook()

    def take(self, param: torch.Tensor) -> bool:
        """Tell whether a backward pass may have used `param` since this was last asked."""
        is_used = id(param) in self._record.used or id(param) not in self._record.watched
        self._record.used.discard(id(param))
        self._pattern = hash((self._pattern, is_used))
        return is_used

    def check(self) -> None:
        """Under a PyTorch that cannot reduce zeros, raise if that was needed. Collective."""
        pattern = self._pattern % (1 << 62)
        self._pattern = 0
        if self._pads:
            return
        least, most = self._channel.agree(STEP, pattern)
        if least != most:
            raise shared_by_all(refusals.FSDP_UNUSED(version=torch.__version__))


class _Unit:
    """The hooks on one module that `fully_shard` was applied to."""

    def __init__(self, record: _Record, number: int, places: list[fsdp.Place]) -> None:
        self._record = record
        self._number = number
        self._places = places
        self._hooked: Any = WeakIdKeyDictionary()

    def hook(self, unit: torch.nn.Module) -> None:
        uncompiled: Any = torch.compiler.disable
        self._record.hooks += [  # `prepend` puts them before FSDP's own
            unit.register_forward_pre_hook(uncompiled(self._before_gather), prepend=True),
            unit.register_forward_pre_hook(uncompiled(self._after_gather)),
            unit.register_forward_hook(uncompiled(self._after_forward), prepend=True),
        ]

    def _before_gather(self, *_: object) -> None:
        module, name, _param = self._places[0]
        if torch.is_grad_enabled() and is_sharded(getattr(module, name)):
            self._record.require_same_unit("forward", self._number)

    def _after_gather(self, *_: object) -> None:
        """Hook the gathered parameters, which FSDP has just put in the sharded ones' places."""
        for module, name, param in self._places:
            gathered = getattr(module, name)
            if gathered.requires_grad and gathered not in self._hooked and not is_sharded(gathered):
                self._hooked[gathered] = True
                hook = functools.partial(self._on_gradient, id(param))
                self._record.hooks.append(gathered.register_post_accumulate_grad_hook(hook))
                self._record.watched.add(id(param))

    def _on_gradient(self, key: int, _: torch.Tensor) -> None:
        self._record.used.add(key)

    def _after_forward(self, _module: object, _inputs: object, output: Any) -> None:
        leaves = (each for _, each in walk.leaves(output) if isinstance(each, torch.Tensor))
        tensors = [each for each in leaves if each.grad_fn is not None]
        if tensors:
            torch.autograd.graph.register_multi_grad_hook(tensors, self._on_backward, mode="any")

    def _on_backward(self, _: object) -> None:
        self._record.require_same_unit("backward", self._number)
