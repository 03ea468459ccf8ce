"""Keep FSDP2 right when the ranks' batches use different parts of the model.

FSDP matches its collectives by their order alone. It reduces those parameters of a unit that have
a gradient on this rank, and gathers whichever unit this rank runs next.
"""

import functools
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import ArgumentError
from hpcload.torch import fsdp
from hpcload.torch.backends.backend import STEP
from hpcload.trees import walk
from hpcload.trees.arrays import is_sharded

_FORWARD = "a forward pass under FSDP"
_FIX = (
    "Apply fully_shard to a module that every rank runs and whose output every rank's loss uses, "
    "such as the one that holds all heads or experts."
)


class _Record:
    """What this rank's backward passes have done, kept apart from what the hooks must not hold."""

    def __init__(self) -> None:
        self.used: set[int] = set()  # ids of sharded parameters
        self.watched: set[int] = set()
        self.order = 0  # a hash of the units that backward has come to
        self.hooks: list[Any] = []


class Usage:
    """Has FSDP reduce zeros for unused parameters, and tells which were used all the same.

    It refuses ranks that run different units, whose weights FSDP would mix.
    """

    def __init__(self, channel: Channel, model: torch.nn.Module) -> None:
        self._channel = channel
        self._record = _Record()
        self._pads = True
        units = fsdp.units(model)
        for number, unit in enumerate(units.values()):
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            else:
                self._pads = False
            _Unit(channel, self._record, list(units), number, unit)
        # The model must not keep a dropped optimizer's checks.
        self.close = weakref.finalize(self, _remove, self._record.hooks)

    def take(self, param: torch.Tensor) -> bool:
        """Tell whether a backward pass may have used `param` since this was last asked."""
        record = self._record
        is_used = id(param) in record.used or id(param) not in record.watched
        record.used.discard(id(param))
        if not self._pads:  # an older PyTorch, under which all ranks must use the same
            record.order = hash((record.order, is_used))
        return is_used

    def check_order(self) -> None:
        """Raise if the ranks' backward passes have met in different collectives. Collective."""
        least, most = self._channel.agree(STEP, self._record.order % (1 << 62))
        self._record.order = 0
        if least != most:
            fix = _FIX if self._pads else "Leave no parameter unused, or use PyTorch 2.13."
            text = (
                "The ranks' backward passes left different parts of the model unused, so FSDP has "
                f"mixed the gradients of different parameters. {fix}"
            )
            raise shared_by_all(ArgumentError(text))


class _Unit:
    """The hooks on one module that `fully_shard` was applied to."""

    def __init__(
        self, channel: Channel, record: _Record, names: list[str], number: int, unit: Any
    ) -> None:
        self._channel = channel
        self._record = record
        self._names = names
        self._number = number
        self._places = fsdp.places(unit)
        self._hooked: Any = WeakIdKeyDictionary()
        plain: Any = torch.compiler.disable
        record.hooks += [
            unit.register_forward_pre_hook(plain(self._before_gather), prepend=True),
            unit.register_forward_pre_hook(plain(self._after_gather)),
            unit.register_forward_hook(plain(self._after_forward)),
        ]

    def _before_gather(self, *_: object) -> None:
        if not self._places or not torch.is_grad_enabled():
            return
        module, name, _param = self._places[0]
        if is_sharded(getattr(module, name)):
            least, most = self._channel.agree(_FORWARD, self._number)
            if least != most:
                text = (
                    f"Some ranks run {self._names[least]!r} while others run "
                    f"{self._names[most]!r}, so FSDP would mix their weights and gradients. {_FIX}"
                )
                raise shared_by_all(ArgumentError(text))

    def _after_gather(self, *_: object) -> None:
        """Hook the gathered parameters, which FSDP has just put in the sharded ones' places."""
        record = self._record
        for module, name, param in self._places:
            gathered = getattr(module, name)
            if gathered.requires_grad and gathered not in self._hooked and not is_sharded(gathered):
                self._hooked[gathered] = True
                hook = functools.partial(self._on_gradient, id(param))
                record.hooks.append(gathered.register_post_accumulate_grad_hook(hook))
                record.watched.add(id(param))

    def _on_gradient(self, key: int, _: torch.Tensor) -> None:
        self._record.used.add(key)

    def _after_forward(self, _module: object, _inputs: object, output: Any) -> None:
        leaves = (each for _, each in walk.leaves(output) if isinstance(each, torch.Tensor))
        tensors = [each for each in leaves if each.requires_grad]
        if tensors and self._places and torch.is_grad_enabled():
            torch.autograd.graph.register_multi_grad_hook(tensors, self._on_backward, mode="any")

    def _on_backward(self, _: object) -> None:
        self._record.order = hash((self._record.order, self._number))


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
