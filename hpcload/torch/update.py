"""The way from gradients to new parameters, as the options and the optimizer choose it."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.choice import make_reducer
from hpcload.gradients.window import Window
from hpcload.torch import compat, fsdp, fused
from hpcload.torch.backends.backend import Backend
from hpcload.torch.buffers import Buffers, DeviceBuffers
from hpcload.torch.device_reducer import DeviceReducer
from hpcload.torch.exchange import Exchange
from hpcload.torch.sharding import Sharding
from hpcload.torch.shared_parameters import Named, SharedParameters
from hpcload.torch.staging import DeviceStaging, Staging

_WHAT = "DistributedOptimizer"


def parameters_of(model: torch.nn.Module, optimizer: Any) -> Named:
    """Return the optimizer's parameters, in the model's order and by its names."""
    ours = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    named = {k: ours.pop(id(p)) for k, p in model.named_parameters() if id(p) in ours}
    return named | {f"parameter {k}": p for k, p in enumerate(ours.values(), len(named))}


class Update:
    """Covers the parameters that have ever been trained. Collective to make.

    `before_save` is the caller's own check, which must not refer to the caller.
    """

    def __init__(
        self,
        world: World,
        model: torch.nn.Module,
        optimizer: Any,
        options: Options,
        backend: Backend,
        shard: bool,
        before_save: Callable[[], None],
    ) -> None:
        self._world, self._model, self._optimizer = world, model, optimizer
        self._options, self._overlap = options, backend.overlap
        self._shared = context_of(world).attribute(SharedParameters)
        self._group = backend.group
        group, self._fsdp = self._group, fsdp.is_sharded(model)
        self.buffers = DeviceBuffers(world, model, group) if group else Buffers(world, model)
        self.sharding = sharding = Sharding(world, optimizer, options, group) if shard else None
        if sharding:  # nothing would guard the parameters of an optimizer that has been dropped
            weakref.finalize(self, sharding.close).atexit = False

        def check() -> None:
            if sharding:
                sharding.check()
            before_save()

        self.window, self._covered, self._additions = Window(world, check), set[int](), -1
        self._cover()

    def _cover(self) -> None:
        params = parameters_of(self._model, self._optimizer)
        self._covered |= {id(p) for p in params.values() if p.requires_grad}
        self._frozen = [p for p in params.values() if id(p) not in self._covered]
        self.groups = len(self._optimizer.param_groups)
        # Backward reaches the last layers first.
        self._trained = {k: params[k] for k in reversed(params) if id(params[k]) in self._covered}
        # With slices, whether a step is ours or PyTorch's would depend on the rank count.
        suits = not self._group and not (self.sharding and self._options.reproducible)
        suits = suits and fused.suits(self._optimizer)
        everywhere, _ = channel_of(self._world).agree(_WHAT, suits)
        self._fused = fused.FusedAdam(self._optimizer) if everywhere else None
        options = self._options._replace(max_norm=None) if everywhere else self._options
        self.exchange = self._make_exchange(options)

    def _make_exchange(self, options: Options) -> Exchange:
        world, trained, group, slices = self._world, self._trained, self._group, None
        with channel_of(world).together(_WHAT):
            copies = fsdp.copies(world, self._model, trained) if self._fsdp else 0
            for name in (name for name in trained if group and trained[name].is_complex()):
                raise ArgumentError(f'{name!r} is complex, so not algorithm="torch".')
        if group and copies:
            return fsdp.FsdpExchange(world, self.window, trained, options, group, copies)
        if self.sharding:
            params = self._model.named_parameters()
            slices = self.sharding.cover(trained, {k: p for k, p in params if not p.requires_grad})
        make: Any = functools.partial(DeviceReducer, group=group) if group else make_reducer
        stages = [(DeviceStaging if group else Staging)(*each) for each in trained.items()]
        make = functools.partial(make, options=options, overlap=self._overlap, slices=slices)
        return Exchange(world, self.window, stages, functools.partial(make, world, "opt.step"))

    def follow(self) -> Exchange:
        """Take in parameters that have been added or unfrozen."""
        thawed = self._frozen and any(p.requires_grad for p in self._frozen)
        if thawed or len(self._optimizer.param_groups) != self.groups:
            old = self.exchange
            if old.sums.adds or self.window.steps:
                raise ArgumentError("Add or unfreeze parameters between updates, not within one.")
            old.close()
            self._cover()
            self.exchange.sums.skipped, self._additions = old.sums.skipped, -1
        return self.exchange

    def reduce(self, tolerant: bool) -> bool:
        """Form the mean gradient, if there is one. Collective."""
        if self._shared.editing:
            raise ArgumentError("opt.step() cannot be called within opt.edit_parameters().")
        skip = tolerant and not self.exchange.sums.finite
        replaced = self._fused is not None and compat.step_is_replaced(self._optimizer)
        if self.sharding:
            return self.sharding.reduce(self.exchange, skip, replaced)
        if self._additions != self._shared.additions:  # every rank is about to write to these
            self._additions = self._shared.additions
            self._shared.release(self._trained.values())
        return self.exchange.reduce(skip, replaced)

    def apply(self) -> None:
        """Have the optimizer step. Collective."""
        with self.sharding.stepping() if self.sharding else contextlib.nullcontext():
            if self._fused:
                sums = self.exchange.sums
                self._fused.step(self._options.clip(sums.norm or 0), sums.marked)
                return
            if isinstance(self._optimizer, torch.optim.SparseAdam):
                for param in self._trained.values():
                    param.grad = None if param.grad is None else param.grad.to_sparse(1)
            self._optimizer.step()

    def close(self) -> None:
        """Free the gradients, with any open window, and the threads and hooks. Collective."""
        old, self.window.steps, self._fused, self._group = self.exchange, 0, None, None
        old.close()
        sharding = self.sharding
        self.sharding, self._fsdp, self._trained, self._overlap = None, False, {}, False
        self.buffers = Buffers(self._world, torch.nn.Module())
        self.exchange = self._make_exchange(self._options._replace(algorithm="auto"))
        self.exchange.sums.skipped, self.exchange.sums.norm = old.sums.skipped, old.sums.norm
        if sharding:
            with contextlib.closing(sharding):
                sharding.check("opt.close")
