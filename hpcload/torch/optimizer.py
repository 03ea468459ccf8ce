"""Any PyTorch optimizer, stepping on the weighted mean gradient of all ranks."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from hpcload import reproducibility
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError, ArgumentTypeError, HpcloadError, amount, integer
from hpcload.exchange.replicas import copy_from
from hpcload.gradients.reducers.reducer import Options
from hpcload.gradients.window import Window
from hpcload.torch import compat, fused
from hpcload.torch.buffers import Buffers
from hpcload.torch.exchange import Exchange
from hpcload.trees import walk
from hpcload.trees.arrays import align_state

_WHAT = "DistributedOptimizer"
_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


def _reseed(key: int) -> None:
    torch.default_generator.manual_seed(key)  # torch.manual_seed takes 100 times as long
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(key)


class _Theirs:
    """An attribute that is read from and written to the wrapped optimizer."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type) -> Any:
        return self if wrapper is None else getattr(wrapper.optimizer, self._name)

    def __set__(self, wrapper: Any, value: Any) -> None:
        setattr(wrapper.optimizer, self._name, value)


class DistributedOptimizer(compat.Scaled):
    """Wraps `optimizer`, and gives all ranks rank 0's model and its state. Collective to make.

    - `accumulate=k` updates the model only at every k-th `step`.
    - `overlap` sends gradients between nodes while the last `backward` still runs.
    - The other options are those of `Gradients`.
    """

    param_groups, state, defaults = _Theirs(), _Theirs(), _Theirs()

    def __init__(
        self,
        world: World,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        max_norm: float | None = None,
        accumulate: int = 1,
        algorithm: str = "auto",
        reproducible: bool = False,
        compression: str | None = None,
        nonfinite: str = "raise",
        overlap: bool = True,
    ) -> None:
        self.optimizer, self._world, self._model = optimizer, world, model
        with (channel := channel_of(world)).together(_WHAT) as details:
            _check(model, optimizer)
            options = Options(max_norm, algorithm, reproducible, compression, nonfinite).checked()
            self._options, self._overlap = options, bool(overlap)
            self._accumulate = integer("accumulate", accumulate, 1)
            details.update(options._asdict(), accumulate=self._accumulate, overlap=self._overlap)
        copy_from(channel, _WHAT, {"model": model.state_dict(), "params": self._named()}, 0)
        if world.size > 1:
            state = channel.share(_WHAT, lambda: walk.map_leaves(_on_host, optimizer.state_dict()))
            with channel.together(_WHAT):
                if world.rank:
                    optimizer.load_state_dict(state)
        align_state(optimizer)
        self._buffers = Buffers(world, model)
        self._window = self.__participant__ = Window(world)
        self._scaled, self._covered = False, set[int]()
        self._closed = False
        self._weighted = False  # since the last step
        self._exchange = self._cover()
        if reproducible:
            context_of(world).attribute(reproducibility.Reproducibility).reseed = _reseed
            if world.rank == 0 and any(map(compat.tracks_statistics, model.modules())):
                reproducibility.warn(
                    "BatchNorm's running statistics do, though the weights do not."
                )

    def _named(self) -> dict[str, torch.Tensor]:
        """Return the optimizer's parameters, in the model's order and by its names."""
        ours = {id(p): p for group in self.param_groups for p in group["params"]}
        named = {k: ours.pop(id(p)) for k, p in self._model.named_parameters() if id(p) in ours}
        return named | {f"parameter {k}": p for k, p in enumerate(ours.values(), len(named))}

    def _cover(self) -> Exchange:
        params = self._named()
        self._covered |= {id(p) for p in params.values() if p.requires_grad}
        self._frozen = [p for p in params.values() if id(p) not in self._covered]
        self._groups = len(self.param_groups)
        covered = {name: p for name, p in params.items() if id(p) in self._covered}
        everywhere, _ = channel_of(self._world).agree(_WHAT, fused.suits(self.optimizer))
        self._fused = fused.FusedAdam(self.optimizer) if everywhere else None
        options = self._options._replace(max_norm=None) if everywhere else self._options
        return Exchange(self._world, self._window, covered, options, self._overlap)

    def _follow(self) -> Exchange:
        """Take in parameters that have been added or unfrozen."""
        if self._closed:
            raise HpcloadError("The optimizer has been closed.")
        thawed = self._frozen and any(p.requires_grad for p in self._frozen)
        if thawed or len(self.optimizer.param_groups) != self._groups:
            old = self._exchange
            if old.sums.adds or self._window.steps:
                raise ArgumentError("Add or unfreeze parameters between updates, not within one.")
            old.close()
            self._exchange = self._cover()
            self._exchange.sums.skipped = old.sums.skipped
        return self._exchange

    @property
    def accumulated(self) -> int:
        """How many steps have passed since the last update: 0 right after one."""
        return self._window.steps

    @property
    def norm(self) -> float | None:
        """The L2 norm of the last mean gradient, before clipping."""
        return self._exchange.sums.norm

    @property
    def skipped(self) -> int:
        """How many updates were dropped because a gradient was not finite."""
        return self._exchange.sums.skipped

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. Those of earlier steps of an accumulation window stay."""
        if set_to_none:
            for group in self.optimizer.param_groups:
                for param in group["params"]:
                    param.grad = None
        else:
            self.optimizer.zero_grad(False)
            self._exchange.remember()
        if not self._window.steps and self._exchange.sums.adds:
            self._exchange.sums.clear()

    def backward(
        self,
        loss: torch.Tensor | None,
        weight: float = 1.0,
        last: bool = True,
        *,
        retain_graph: bool = False,
    ) -> None:
        """Add the gradient of `loss`, a mean over `weight` samples. Weight 0 adds nothing.

        With `last=False` another backward may follow before `step`, so no exchange starts.
        With `loss=None` it adds the gradients that another optimizer's backward has left.
        """
        weight, exchange = amount("weight", weight, zero=True), self._follow()
        self._weighted = True
        if not weight:
            exchange.sums.weightless += 1
        elif isinstance(loss, torch.Tensor):
            last = last and self._window.steps == self._accumulate - 1
            exchange.backward(loss, weight, last, retain_graph=retain_graph)
        elif loss is None:
            exchange.add_left(weight)
        else:
            raise ArgumentTypeError(f"loss must be a tensor, not {type(loss).__name__}.")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Reduce the gradients and update the model, unless it is accumulating. Collective."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        exchange, scale = self._follow(), compat.loss_scale(self)
        self._scaled = scale is not None
        weighted, self._weighted = self._weighted, False
        if weighted and self._scaled:
            raise ArgumentError(
                "A GradScaler cannot see the gradients of opt.backward. Call "
                "scaler.scale(loss).backward(), or use bfloat16, which needs no scaler."
            )
        exchange.add_left(None, 1.0 if scale is None else 1 / scale)
        self._window.steps += 1
        if self._window.steps == self._accumulate:
            self.flush()
        return loss

    def flush(self) -> None:
        """Update the model now from a short accumulation window, if one is open. Collective."""
        if not self._window.steps:
            return
        self._window.steps, exchange = 0, self._exchange
        weight = exchange.sums.weight
        replaced = self._fused is not None and compat.step_is_replaced(self.optimizer)
        if exchange.reduce(self._scaled and not exchange.sums.finite, replaced):
            self._update()
            exchange.remember()
            changed = self._buffers.average(weight)
            if changed and self._options.reproducible and self._world.rank == 0:
                _warn_of(changed)
        else:
            self._buffers.recover()

    def _update(self) -> None:
        if self._fused:
            sums = self._exchange.sums
            self._fused.step(self._options.clip(sums.norm or 0), sums.marked)
            return
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            for param in self._named().values():
                param.grad = None if param.grad is None else param.grad.to_sparse(1)
        self.optimizer.step()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, and give all ranks rank 0's values of them. Collective."""
        with (channel := channel_of(self._world)).together("opt.add_param_group"):
            self.optimizer.add_param_group(param_group)
        copy_from(channel, "opt.add_param_group", self.param_groups[-1]["params"], 0)
        self._follow()

    def close(self) -> None:
        """Free the gradients, with any open window, and the threads and hooks. Collective.

        The state can still be read. Dropping the optimizer on all ranks frees them too, at the
        latest when the next one is made.
        """
        channel_of(self._world).agree("opt.close")
        if not self._closed:
            old, self._closed, self._window.steps, self._fused = self._exchange, True, 0, None
            old.close()
            self.zero_grad()
            self._exchange = Exchange(self._world, self._window, {}, self._options, False)
            self._exchange.sums.skipped, self._exchange.sums.norm = old.sums.skipped, old.sums.norm

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the wrapped optimizer's state."""
        self.optimizer.load_state_dict(state_dict)
        align_state(self.optimizer)
        self._buffers.accept()  # the model has been restored with it

    def __getstate__(self) -> NoReturn:
        raise ArgumentTypeError("A DistributedOptimizer cannot be copied. Use its state_dict().")

    def __getattr__(self, name: str) -> Any:
        # The hooks, too, are the wrapped optimizer's.
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)


def _check(model: Any, optimizer: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ArgumentTypeError(f"optimizer must be PyTorch's, not {type(optimizer).__name__}.")
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    wrapped = isinstance(model, (torch.nn.parallel.DistributedDataParallel, fsdp))
    wrapped |= any(hasattr(param, "device_mesh") for param in model.parameters())
    if wrapped or isinstance(optimizer, DistributedOptimizer):
        raise ArgumentError("The gradients would be exchanged twice. Pass the bare objects.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ArgumentError("LBFGS searches on one rank's loss, so the ranks would part ways.")
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise ArgumentError("Run the model once first, so that its lazy layers have a shape.")


def _warn_of(buffers: list[str]) -> None:
    if names := [name for name in buffers if not name.endswith(_STATISTICS)]:
        reproducibility.warn(f"the buffer {names[0]!r} changes with each rank's forward passes.")


def _on_host(_: walk.Path, value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value
