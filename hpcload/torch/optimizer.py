"""Any PyTorch optimizer, stepping on the weighted mean gradient of all ranks."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from hpcload import reproducibility
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError, ArgumentTypeError, HpcloadError, amount, integer
from hpcload.exchange.replicas import copy_from
from hpcload.gradients.reducers.reducer import Options
from hpcload.gradients.window import Window
from hpcload.torch import closures, compat, fused
from hpcload.torch.buffers import Buffers
from hpcload.torch.checks import Checks, check_arguments
from hpcload.torch.exchange import Exchange
from hpcload.trees import walk
from hpcload.trees.optimizer_state import align_state

_WHAT = "DistributedOptimizer"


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
            check_arguments(model, optimizer)
            options = Options(max_norm, algorithm, reproducible, compression, nonfinite).checked()
            self._options, self._overlap = options, bool(overlap)
            self._accumulate = integer("accumulate", accumulate, 1)
            if accumulate > 1 and isinstance(optimizer, torch.optim.LBFGS):
                raise ArgumentError("LBFGS calls its closure again, so accumulate within that.")
            details.update(options._asdict(), accumulate=self._accumulate, overlap=self._overlap)
        copy_from(channel, _WHAT, {"model": model.state_dict(), "params": self._named()}, 0)
        if world.size > 1:
            state = channel.share(_WHAT, lambda: walk.map_leaves(_on_host, optimizer.state_dict()))
            with channel.together(_WHAT):
                if world.rank:
                    optimizer.load_state_dict(state)
        align_state(optimizer)
        self._buffers = Buffers(world, model)
        self._checks = Checks(channel, model, optimizer, options.reproducible)
        self._checks.clips_too_early |= accumulate > 1
        self._window = self.__participant__ = Window(world, self._checks.compare)
        self._restored: list[set[int]] = []  # groups that came from a checkpoint
        self._scaled, self._covered = False, set[int]()
        self._closed = False
        self._weighted = False  # since the last step
        self._exchange = self._cover()
        if reproducible:
            context_of(world).attribute(reproducibility.Reproducibility).reseed = _reseed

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
        self._weighted = self._checks.clips_too_early = True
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
        """Reduce the gradients and update the model, unless it is accumulating. Collective.

        LBFGS and optimizers that are not PyTorch's own get the `closure`, and after each call of
        it the mean of all ranks' gradients and losses.
        """
        loss = None
        self._checks.on_step(self._window.steps > 0)
        if closure is not None:
            if closures.calls_closure(self.optimizer):
                if self._accumulate == 1:
                    return self._step_with(closure)
                self._checks.warn(
                    "closure",
                    "With accumulate, a closure is called once a step, and not handed on. For "
                    "a second pass, accumulate within the closure.",
                )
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
        if self._scaled:
            agree = channel_of(self._world).agree
            compat.share_overflow(self, lambda found: bool(agree("scaler.step", found)[1]))
        exchange.add_left(None, 1.0 if scale is None else 1 / scale)
        self._window.steps += 1
        if self._window.steps == self._accumulate:
            self.flush()
        return loss

    def _step_with(self, closure: Callable[[], Any]) -> Any:
        def reduce() -> tuple[float, bool | None]:
            (exchange := self._follow()).add_left(None)
            weight, skipped, self._weighted = exchange.sums.weight, self.skipped, False
            found = self._reduce()
            exchange.remember()
            return weight, None if self.skipped > skipped else found

        if self._options.reproducible and self._world.rank == 0:
            reproducibility.warn("the loss that a closure returns is rounded on each rank.")
        result, weight, taken = closures.step(self._world, self.optimizer, closure, reduce)
        self._finish(taken, weight)
        return result

    def flush(self) -> None:
        """Update the model now from a short accumulation window, if one is open. Collective."""
        if self._window.steps:
            self._window.steps, weight = 0, self._exchange.sums.weight
            if found := self._reduce():
                self._update()
            self._finish(found, weight)

    def _reduce(self) -> bool:
        self._checks.before_exchange()
        (sums := self._exchange.sums).stamp = hash(self._checks.rates)
        replaced = self._fused is not None and compat.step_is_replaced(self.optimizer)
        return self._exchange.reduce(self._scaled and not sums.finite, replaced)

    def _finish(self, updated: bool, weight: float) -> None:
        if updated:
            self._exchange.remember()
            changed = self._buffers.average(weight)
            self._checks.after_update(self._exchange.sums.stamps_agree, changed)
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
        """Add parameters, and give all ranks rank 0's values of them. Collective.

        A group that a checkpoint has brought back already is left as it is.
        """
        with (channel := channel_of(self._world)).together("opt.add_param_group"):
            given = param_group["params"] if isinstance(param_group, dict) else None
            if isinstance(given, Iterator):
                param_group["params"] = given = list(given)
            listed = given if isinstance(given, list | tuple) else [given]
            if (ids := {id(p[1] if type(p) is tuple else p) for p in listed}) in self._restored:
                self._restored.remove(ids)
            else:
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
            self._checks.stop_watching()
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
        self._restored = [set(map(id, g["params"])) for g in self.param_groups[self._groups :]]
        align_state(self.optimizer)
        self._buffers.accept()  # the model has been restored with it

    def __getstate__(self) -> NoReturn:
        raise ArgumentTypeError("A DistributedOptimizer cannot be copied. Use its state_dict().")

    def __getattr__(self, name: str) -> Any:
        # The hooks, too, are the wrapped optimizer's.
        if name == "optimizer":
            raise AttributeError(name)
        found = getattr(self.optimizer, name)
        if name[0] == "_" or not inspect.ismethod(found):
            return found

        @functools.wraps(found)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._exchange.pending():
                self._checks.bypassed(name)
            return found(*args, **kwargs)

        return watched


def _on_host(_: walk.Path, value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value
