"""Reduce the gradients and step the optimizer: plainly, with our fused Adam, or sharded."""

import contextlib
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hpcload.comm.world import World, channel_of, context_of
from hpcload.gradients.options import Options
from hpcload.gradients.window import Window
from hpcload.probe.probe import PROBE
from hpcload.torch import compat, fused, probing, refusals
from hpcload.torch.backends.backend import STEP, Backend
from hpcload.torch.backends.host import HostBackend
from hpcload.torch.exchange import Exchange
from hpcload.torch.sharding import Sharding
from hpcload.torch.shared_parameters import Named, SharedParameters

_WHAT = "DistributedOptimizer"


def parameters_of(model: torch.nn.Module, optimizer: Any) -> Named:
    """Return the optimizer's parameters, in the model's order and by its names."""
    ours = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    named = {k: ours.pop(id(p)) for k, p in model.named_parameters() if id(p) in ours}
    return named | {f"parameter {k}": p for k, p in enumerate(ours.values(), len(named))}


class Update:
    """Owns the window and the exchange of all parameters that have ever been trained.

    Collective to make. `before_save` runs before each checkpoint. It must not refer to the caller,
    which could then not be freed by dropping it.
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
        self._world = world
        self._model = model
        self._optimizer = optimizer
        self._options = options
        self._backend = backend
        self._shared = context_of(world).attribute(SharedParameters)
        self.buffers = backend.buffers()
        sharding = None
        if shard:
            sharding = Sharding(world, optimizer, options, backend.replica())
        self.sharding = sharding
        if sharding:  # unshare the parameters once this is dropped, since nothing guards them then
            weakref.finalize(self, sharding.close).atexit = False

        def check() -> None:
            if sharding:
                sharding.check()
            before_save()

        self.window = Window(world, STEP, options, check)
        self._covered: set[int] = set()  # ids of the parameters that have ever been trained
        self._fused: fused.FusedAdam | None = None
        self._cover()
        if PROBE is not None:
            probing.wrap(PROBE, optimizer)

    def _cover(self) -> None:
        """Build the exchange for the parameters as they are now. Collective."""
        params = parameters_of(self._model, self._optimizer)
        self._covered |= {id(p) for p in params.values() if p.requires_grad}
        self._frozen = [p for p in params.values() if id(p) not in self._covered]
        self.groups = len(self._optimizer.param_groups)
        # Backward reaches the last layers first.
        self._trained = {k: params[k] for k in reversed(params) if id(params[k]) in self._covered}
        everywhere, _ = channel_of(self._world).agree(_WHAT, self._can_fuse())
        self._fused = None
        if everywhere:
            self._fused = fused.FusedAdam(self._optimizer)
        options = self._options
        if self._fused or self.sharding:  # they clip as they go
            options = options._replace(max_norm=None)
        slices = None
        if self.sharding:
            named = self._model.named_parameters()
            frozen: Named = {name: param for name, param in named if not param.requires_grad}
            slices = self.sharding.cover(self._trained, frozen)
        self.exchange = self._backend.exchange(self.window, self._trained, options, slices)
        self._additions = -1

    def _can_fuse(self) -> bool:
        """Tell whether our Adam kernel may take this rank's steps."""
        if self._backend.group is not None:
            return False
        if self.sharding and self._options.reproducible:
            return False  # which kernel steps would depend on the slices, and so on the rank count
        if PROBE is not None:
            return False  # ours clips only as it steps, so the probe would see unclipped gradients
        return fused.suits(self._optimizer)

    def follow(self) -> Exchange:
        """Rebuild the exchange if parameters were added or unfrozen, and return it."""
        thawed = self._frozen and any(p.requires_grad for p in self._frozen)
        if thawed or len(self._optimizer.param_groups) != self.groups:
            if self.window.adds or self.window.steps:
                raise refusals.ADDED_IN_WINDOW()
            self.exchange.close()
            self._cover()
        return self.exchange

    def reduce(self, tolerant: bool) -> bool:
        """Form the mean gradient, if there is one. Collective."""
        found = self._reduce(tolerant)
        if found and PROBE is not None:
            mean_of: Callable[[torch.Tensor], Any] = operator.attrgetter("grad")
            if self.sharding:
                mean_of = self.sharding.mean_of
            means = {stage.name: mean_of(stage.param) for stage in self.exchange.used()}
            probing.report(PROBE, self, means, self.window.norm)
        return found

    def _reduce(self, tolerant: bool) -> bool:
        if self._shared.editing:
            raise refusals.STEP_IN_EDIT()
        replaced = self._fused is not None and compat.step_is_replaced(self._optimizer)
        if self.sharding:
            self.sharding.check(STEP)
            if not self.window.reduce(tolerant=tolerant, mark=replaced):
                return False
            clip = 1.0
            if not self._fused:
                clip = self._options.clip(self.window.norm or 0)
            self.sharding.give(self.exchange, clip)
            return True
        # Another optimizer may have put these in shared memory, where the ranks' steps would race.
        if self._additions != self._shared.additions:
            self._additions = self._shared.additions
            self._shared.release(self._trained.values())
        return self.exchange.reduce(tolerant, replaced)

    def apply(self) -> None:
        """Have the optimizer step. Collective."""
        if self.sharding is None:
            self._step()
            return
        with self.sharding.stepping():
            self._step()

    def _step(self) -> None:
        if self._fused:
            self._fused.step(self._options.clip(self.window.norm or 0), self.window.marked)
            return
        if isinstance(self._optimizer, torch.optim.SparseAdam):
            for param in self._trained.values():
                if param.grad is not None:
                    param.grad = param.grad.to_sparse(1)
        self._optimizer.step()

    def close(self) -> None:
        """Free the gradients, with any open window, and the threads and hooks. Collective."""
        sharding = self.sharding
        norm = self.window.norm
        self.window.steps = 0
        self.exchange.close()
        self._backend.close()
        self.sharding = None
        self._fused = None
        self._trained = {}
        self._backend = HostBackend(self._world, torch.nn.Module(), overlap=False)
        self.buffers = self._backend.buffers()
        options = self._options._replace(algorithm="auto")
        self.exchange = self._backend.exchange(self.window, {}, options, None)
        self.window.norm = norm
        if sharding:
            with contextlib.closing(sharding):
                sharding.check("opt.close")
