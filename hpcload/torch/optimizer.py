"""Any PyTorch optimizer, stepping on the weighted mean gradient of all ranks."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from hpcload import reproducibility
from hpcload.comm.allreduce import ALGORITHMS
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError, ArgumentTypeError, HpcloadError, amount, integer
from hpcload.exchange.replicas import copy_from
from hpcload.gate import Gate
from hpcload.gradients.options import Options
from hpcload.streams.rank_streams import STREAMS
from hpcload.torch import closures, compat, zeroed
from hpcload.torch.backends.choice import choose_backend
from hpcload.torch.checks import Checks, check_arguments
from hpcload.torch.exchange import Exchange
from hpcload.torch.optimizer_state import align_state
from hpcload.torch.shared_parameters import SharedParameters
from hpcload.torch.update import Update, parameters_of
from hpcload.trees import walk

_WHAT = "DistributedOptimizer"


def _reseed(key: int) -> None:
    torch.default_generator.manual_seed(key)  # torch.manual_seed takes 100 times as long
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed_all(key)  # the model may not be on the current one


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
    - `shard` has each rank step a slice of the parameters, and hold the state of that alone.
    - `algorithm="torch"` leaves gradients on their device, and takes FSDP2 models.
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
        shard: bool = False,
    ) -> None:
        self.optimizer, self._world, self._model = optimizer, world, model
        with (channel := channel_of(world)).together(_WHAT) as details:
            options = Options(max_norm, algorithm, reproducible, compression, nonfinite)
            self._options = options = options.checked((*ALGORITHMS, "torch"))
            check_arguments(model, optimizer, algorithm, shard := bool(shard))
            self._accumulate = integer("accumulate", accumulate, 1)
            if accumulate > 1 and isinstance(optimizer, torch.optim.LBFGS):
                raise ArgumentError("LBFGS calls its closure again, so accumulate within that.")
            details.update(options._asdict(), accumulate=self._accumulate)
            details.update(overlap=(overlap := bool(overlap)), shard=shard)
        self._shared = context_of(world).attribute(SharedParameters)
        params = parameters_of(model, optimizer)
        self._backend = choose_backend(world, model, params, options, overlap)
        self._copy_weights(_WHAT)
        if world.size > 1 and not self._backend.shards_model:
            state = channel.share(_WHAT, lambda: walk.map_leaves(_on_host, optimizer.state_dict()))
            with channel.together(_WHAT):
                if world.rank:
                    optimizer.load_state_dict(state)
            del state
        align_state(optimizer)
        self._checks = checks = Checks(channel, model, optimizer, options.reproducible)
        checks.clips_too_early |= accumulate > 1
        self._update = Update(
            world, model, optimizer, options, self._backend, shard, checks.compare
        )
        self._window = self.__participant__ = self._update.window
        self._scaled = self._closed = False
        self._weighted = False  # since the last step
        self._zeroed = False  # in place, since the last update
        self._gate = context_of(world).attribute(Gate)
        self._gate.trainers.add(self)
        STREAMS.add_trainer(self)
        if reproducible:
            context_of(world).attribute(reproducibility.Reproducibility).reseed = _reseed

    def _copy_weights(self, what: str) -> None:
        state, params = self._model.state_dict(), parameters_of(self._model, self.optimizer)
        self._copy_first(what, {"model": state, "params": params})
        self._backend.copy_first_replica()

    def _copy_first(self, what: str, tensors: Any) -> None:
        """Give all ranks rank 0's values. Those that a node shares are left as they are by it."""
        copy_from(channel_of(self._world), what, tensors, 0)
        copied = [each for _, each in walk.leaves(tensors) if isinstance(each, torch.Tensor)]
        self._shared.accept([*self._model.parameters(), *copied])

    @property
    def _exchange(self) -> Exchange:
        return self._update.exchange

    def _follow(self) -> Exchange:
        if self._closed:
            raise HpcloadError("The optimizer has been closed.")
        return self._update.follow()

    @property
    def accumulated(self) -> int:
        """How many steps have passed since the last update: 0 right after one."""
        return self._window.steps

    @property
    def norm(self) -> float | None:
        """The L2 norm of the last mean gradient, before clipping."""
        return self._window.norm

    @property
    def skipped(self) -> int:
        """How many updates were dropped because a gradient was not finite."""
        return self._window.skipped

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. Those accumulated by earlier steps stay.

        With `set_to_none=False`, a parameter that goes unused steps on zeros, as in one process.
        """
        STREAMS.on_zero_grad()
        self._exchange.carried, self._zeroed = None, not set_to_none
        if set_to_none:
            for group in self.optimizer.param_groups:
                for param in group["params"]:
                    param.grad = None
                group.pop(zeroed.KEY, None)
        else:
            self.optimizer.zero_grad(False)
            zeroed.begin(self.param_groups, self._exchange, bool(self._window.steps))
        if not self._window.steps and self._window.adds:
            self._window.clear()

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
        if not weight and not self._backend.shards_model:
            self._window.weightless += 1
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
        STREAMS.before_update()
        loss = self._step(None if closure is None else STREAMS.owning(closure))
        STREAMS.after_update()
        return loss

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        self._window.updates.on_update()
        self._gate.on_training(self)
        self._checks.on_step(self._window.steps > 0)
        if closure is not None:
            if closures.calls_closure(self.optimizer):
                if self._update.sharding or self._backend.shards_model:
                    raise ArgumentError(
                        f"{type(self.optimizer).__name__} may call its closure between changes of "
                        "the parameters, which shard=True and FSDP forbid. Call it before the step."
                    )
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
        def reduce(carry: bool) -> tuple[float, bool | None]:
            (exchange := self._follow()).add_left(None)
            weight, skipped, self._weighted = self._window.weight, self.skipped, False
            found = self._reduce()
            exchange.remember()
            if carry and found:
                exchange.carried = weight, 1 / self._options.clip(self.norm or 0)
            return weight, None if self.skipped > skipped else found

        if self._options.reproducible and self._world.rank == 0:
            reproducibility.warn("the loss that a closure returns is rounded on each rank.")
        try:
            result, weight, taken = closures.step(self._world, self.optimizer, closure, reduce)
        finally:
            self._exchange.carried = None
        self._finish(taken, weight)
        return result

    def flush(self) -> None:
        """Update the model now from the gradients accumulated so far, if any. Collective."""
        if self._window.steps:
            self._window.steps, weight = 0, self._window.weight
            if found := self._reduce():
                self._update.apply()
            self._finish(found, weight)

    def _reduce(self) -> bool:
        self._checks.before_exchange()
        if self._zeroed:
            zeroed.add(self.param_groups, self._exchange)
        self._window.stamp = hash(self._checks.rates)
        return self._update.reduce(tolerant=self._scaled)

    def _finish(self, updated: bool, weight: float) -> None:
        if updated:
            by_optimizer, self._zeroed = self._zeroed, False
            if name := zeroed.note(self.param_groups, self._exchange, by_optimizer):
                self._checks.warn(
                    "zeroed",
                    f"The gradient of {name!r} was zeroed in place and no rank has used it since, "
                    "so it takes no step, unlike in one process. Call "
                    "opt.zero_grad(set_to_none=False) for that.",
                )
            self._exchange.remember()
            changed = self._update.buffers.average(weight)
            self._checks.after_update(self._window.stamps_agree, changed)
        else:
            self._update.buffers.recover()

    @contextlib.contextmanager
    def edit_parameters(self) -> Iterator[None]:
        """Change the model in this block, without autograd; all ranks get rank 0's. Collective.

        With `shard=True` this is the only way to change parameters, and each rank has its own
        copy of them meanwhile.
        """
        channel, what = channel_of(self._world), "opt.edit_parameters"
        if self._shared.editing:
            raise ArgumentError("One block of opt.edit_parameters() cannot be within another.")
        if self._update.sharding:
            self._update.sharding.check(what)
        self._backend.reshard()
        params = dict(self._model.named_parameters()) | parameters_of(self._model, self.optimizer)
        with self._shared.private(channel, what, params):
            with channel.together(what), torch.no_grad():
                yield
            self._copy_weights(what)
        self._update.buffers.accept()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, and give all ranks rank 0's values of them. Collective.

        A group that a checkpoint has brought back already is left as it is.
        """
        with channel_of(self._world).together("opt.add_param_group"):
            self.optimizer.add_param_group(param_group)
        self._copy_first("opt.add_param_group", self.param_groups[-1]["params"])
        self._follow()

    def close(self) -> None:
        """Free the gradients, accumulated ones too, and the threads and hooks. Collective.

        The state can still be read. Dropping the optimizer on all ranks frees them too, at the
        latest when the next one is made.
        """
        channel_of(self._world).agree("opt.close")
        if not self._closed:
            self._closed = True
            STREAMS.remove_trainer(self)
            self._checks.stop_watching()
            self.zero_grad()
            self._update.close()

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state. With `shard` it is gathered, and so collective."""
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the wrapped optimizer's state."""
        self.optimizer.load_state_dict(state_dict)
        self._zeroed = any(zeroed.KEY in group for group in self.param_groups)
        align_state(self.optimizer)
        compat.mark_stepped(self.optimizer)  # a resume may come to scheduler.step() first
        self._update.buffers.accept()  # the model has been restored with it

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
            if self._shared.editing and self._update.sharding:
                raise ArgumentError(
                    f"With shard=True, {name} would see the state of only this rank's slices."
                )
            if self._exchange.pending():
                self._checks.bypassed(name)
            return found(*args, **kwargs)

        return watched


def _on_host(_: walk.Path, value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value
