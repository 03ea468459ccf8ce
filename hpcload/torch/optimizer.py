"""`DistributedOptimizer`: any PyTorch optimizer, stepping on all ranks' weighted mean gradient.

It drives the rest of this package. `PendingGradients` weights what backward leaves in `param.grad`,
`Exchange` adds that to the accumulation window, and `Update` reduces it and steps. All runs on the
program's thread.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from hpcload import reproducibility
from hpcload.comm.allreduce import ALGORITHMS
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import amount, choice, integer
from hpcload.exchange.replicas import copy_from
from hpcload.gate import Gate
from hpcload.gradients.options import Options
from hpcload.gradients.review import Review
from hpcload.steps import Updates
from hpcload.streams.rank_streams import STREAMS
from hpcload.torch import closures, compat, refusals, scaler, zeroed
from hpcload.torch.backends.choice import choose_backend
from hpcload.torch.checks import ChangingBuffers, DirectStepGuard, OurStep, ReplicaCheck
from hpcload.torch.exchange import Exchange
from hpcload.torch.global_batch.coupling import Coupling
from hpcload.torch.optimizer_state import align_state
from hpcload.torch.pending import PendingGradients
from hpcload.torch.shared_parameters import SharedParameters
from hpcload.torch.update import Update, parameters_of
from hpcload.trees import walk

_WHAT = "DistributedOptimizer"


def _reseed(key: int) -> None:
    torch.default_generator.manual_seed(key)  # torch.manual_seed takes 100 times as long
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed_all(key)  # the model may not be on the current device


class _Delegated:
    """An attribute that is read from and written to the wrapped optimizer."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type) -> Any:
        if wrapper is None:
            return self
        return getattr(wrapper.optimizer, self._name)

    def __set__(self, wrapper: Any, value: Any) -> None:
        setattr(wrapper.optimizer, self._name, value)


class DistributedOptimizer(compat.Scaled):
    """Wraps `optimizer`, and gives all ranks rank 0's model and its state. Collective to make.

    - `accumulate=k` updates the model only at every k-th `step`.
    - `overlap` sends gradients between nodes while the last `backward` still runs.
    - `shard` has each rank step a slice of the parameters, and hold the state of that alone.
    - `algorithm="torch"` leaves gradients on their device, and takes FSDP2 models.
    - `batch_norm="local"` has BatchNorm use each rank's own rows, and not the global batch.
    - The other options are those of `Gradients`.
    """

    param_groups = _Delegated()
    state = _Delegated()
    defaults = _Delegated()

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
        batch_norm: str = "global",
    ) -> None:
        self.optimizer = optimizer
        self._world = world
        self._model = model
        channel = channel_of(world)
        with channel.together(_WHAT) as details:
            options = Options(max_norm, algorithm, reproducible, compression, nonfinite)
            options = options.checked((*ALGORITHMS, "torch"))
            self._options = options
            shard = bool(shard)
            self._accumulate = integer("accumulate", accumulate, 1)
            refusals.check_arguments(model, optimizer, options, self._accumulate, shard)
            is_global = choice("batch_norm", batch_norm, ("global", "local")) == "global"
            refusals.check_batch_norms(model, is_global, options.reproducible, world.size)
            details.update(options._asdict(), accumulate=self._accumulate, batch_norm=batch_norm)
            overlap = bool(overlap)
            details.update(overlap=overlap, shard=shard)
        self._shared = context_of(world).attribute(SharedParameters)
        params = parameters_of(model, optimizer)
        self._backend = choose_backend(world, model, params, options, overlap)
        self._copy_weights(_WHAT)
        if world.size > 1 and not self._backend.shards_model:
            self._copy_optimizer_state()
        align_state(optimizer)
        updates = context_of(world).attribute(Updates)
        self._review = Review(channel, updates, "opt.step")
        self._pending = PendingGradients(world, model, self._review, self._accumulate > 1)
        weakref.finalize(self, self._pending.close).atexit = False
        self._pending.cover(params.values())
        self._groups = len(optimizer.param_groups)
        self._replicas = ReplicaCheck(channel, model, optimizer)
        self._update = Update(
            world, model, optimizer, options, self._backend, shard, self._replicas.compare
        )
        self._window = self._update.window
        self.__participant__ = self._window  # a Run's saves wait for it
        self._direct_steps = DirectStepGuard(channel, optimizer, self._window, self._pending)
        self._changing_buffers: ChangingBuffers | None = None
        if options.reproducible:
            self._changing_buffers = ChangingBuffers(model, updates)
        self._coupling = Coupling(
            world, model, optimizer, is_global, options.reproducible, self._backend
        )
        self._closed = False
        self._has_stepped = False
        self._scaled = False  # the last step came through a GradScaler
        self._weighted = False  # `backward` has been called since the last step
        self._zeroed = False  # in place by `zero_grad`, since the last update
        self._any_zeroed = False  # also by other code, at the last reduction
        self._gate = context_of(world).attribute(Gate)
        self._gate.trainers.add(self)
        self._gate.model_wide[self] = options.model_wide()
        STREAMS.add_trainer(self)
        if reproducible:
            context_of(world).attribute(reproducibility.Reproducibility).reseed = _reseed

    def _copy_optimizer_state(self) -> None:
        """Give all ranks the state of rank 0's optimizer. Collective."""
        channel = channel_of(self._world)
        optimizer = self.optimizer
        state = channel.share(_WHAT, lambda: walk.map_leaves(_on_host, optimizer.state_dict()))
        with channel.together(_WHAT):
            if channel.rank:
                optimizer.load_state_dict(state)

    def _copy_weights(self, what: str) -> None:
        state = self._model.state_dict()
        params = parameters_of(self._model, self.optimizer)
        self._copy_first(what, {"model": state, "params": params})
        self._backend.copy_first_replica()

    def _copy_first(self, what: str, tensors: Any) -> None:
        """Broadcast rank 0's tensors. Parameters in shared memory take the result as valid."""
        copy_from(channel_of(self._world), what, tensors, 0)
        copied = [each for _, each in walk.leaves(tensors) if isinstance(each, torch.Tensor)]
        self._shared.accept([*self._model.parameters(), *copied])

    def _follow(self) -> Exchange:
        """Pick up parameters that were added or unfrozen, and return the current exchange."""
        if self._closed:
            raise refusals.CLOSED()
        if len(self.optimizer.param_groups) != self._groups:
            self._groups = len(self.param_groups)
            self._pending.cover(parameters_of(self._model, self.optimizer).values())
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
        self._update.exchange.carried = None
        self._zeroed = not set_to_none
        self._pending.discard()
        if set_to_none:
            for group in self.optimizer.param_groups:
                for param in group["params"]:
                    param.grad = None
                group.pop(zeroed.KEY, None)
        else:
            self.optimizer.zero_grad(False)
            zeroed.begin(self.param_groups, self._update.exchange, bool(self._window.steps))
        if not self._window.steps and self._window.adds:
            self._window.clear()
            self._review.forget_adds()

    def backward(
        self,
        loss: torch.Tensor | None,
        weight: float | None = None,
        last: bool = True,
        *,
        retain_graph: bool = False,
    ) -> None:
        """Add the gradient of `loss`, a mean over `weight` samples. Weight 0 adds nothing.

        By default those are the rows of the batch or micro-batch that a loader has just delivered.
        With `last=False` another backward may follow before `step`, so no exchange starts.
        With `loss=None` it adds the gradients that another optimizer's backward has left.
        """
        if weight is None:
            weight = self._review.default_weight()
        else:
            weight = amount("weight", weight, zero=True)
        exchange = self._follow()
        self._weighted = True
        if loss is not None and not isinstance(loss, torch.Tensor):
            if weight or self._backend.shards_model:
                raise refusals.NO_LOSS(kind=type(loss).__name__)
            loss = None
        if not self._coupling.links.count:  # no operation has spanned the ranks' batches
            counts = weight > 0 or self._backend.shards_model
            self._add(exchange, loss, weight, counts, last, retain_graph)
            return
        with self._coupling.backward(exchange, loss, weight) as (counts, root):
            self._add(exchange, root, weight, counts, last, retain_graph)

    def _add(
        self,
        exchange: Exchange,
        loss: torch.Tensor | None,
        weight: float,
        counts: bool,
        last: bool,
        retain_graph: bool,
    ) -> None:
        """Run one backward pass into the window. Unless it `counts`, only note the call."""
        if not counts:
            self._window.weightless += 1
            return
        self._check_buffers()
        is_last_step = self._window.steps == self._accumulate - 1
        self._pending.add(exchange, loss, weight, last and is_last_step, retain_graph)

    def _check_buffers(self) -> None:
        if self._changing_buffers is None:
            return
        name = self._changing_buffers.changed()
        if name:
            self._review.object(refusals.REPRODUCIBLE_BUFFER(name=name))

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scaler: Any = None) -> Any:
        """Reduce the gradients and update the model, unless it is accumulating. Collective.

        What plain `loss.backward()` has left is weighted by the rows that the loader delivered.
        LBFGS and optimizers that are not PyTorch's own get the `closure`, and after each call of
        it the mean of all ranks' gradients and losses. `grad_scaler` is for `scaler.step` to pass.
        """
        STREAMS.before_update()
        if closure is not None:
            closure = STREAMS.owning(closure)
        loss = self._step(closure, grad_scaler)
        STREAMS.after_update()
        return loss

    def _step(self, closure: Callable[[], Any] | None, grad_scaler: Any) -> Any:
        self._coupling.on_step()
        self._window.updates.on_update()
        self._gate.on_training(self)
        if not self._has_stepped:
            # A wrapper that is dropped before its first step keeps its guard: the program may think
            # that wrapping has changed `optimizer` in place, and call that one's `step`.
            self._has_stepped = True
            weakref.finalize(self, self._direct_steps.close).atexit = False
        if compat.is_scaled_unseen(self):
            raise refusals.UNKNOWN_SCALER()
        loss = None
        if closure is not None:
            if closures.calls_closure(self.optimizer):
                return self._step_with(closure)
            with torch.enable_grad():
                loss = closure()
        self._add_pending(grad_scaler)
        self._window.steps += 1
        if self._window.steps == self._accumulate:
            self.flush()
        return loss

    def _add_pending(self, grad_scaler: Any = None) -> None:
        """Add to the window what plain `loss.backward()` has left in `param.grad`."""
        exchange = self._follow()
        weighted = self._weighted
        self._weighted = False
        self._scaled = grad_scaler is not None
        weight, scale = self._pending.weigh(exchange)
        if self._scaled:
            if weighted:
                raise refusals.SCALED_BACKWARD()
            scale /= scaler.share_overflow(channel_of(self._world), grad_scaler, self, exchange)
        exchange.add_pending(weight, scale)
        if self._changing_buffers is not None:
            if weight:
                self._check_buffers()
            self._changing_buffers.after_step()

    def _step_with(self, closure: Callable[[], Any]) -> Any:
        """Step an optimizer that calls the closure itself, with a reduction after each call."""
        kind = type(self.optimizer).__name__
        if self._update.sharding or self._backend.shards_model:
            raise refusals.SHARDED_CLOSURE(kind=kind)
        if self._accumulate > 1:
            raise refusals.ACCUMULATED_CLOSURE(kind=kind)

        def watched() -> Any:
            loss = closure()
            if self._options.reproducible and loss is not None:
                self._review.object(refusals.REPRODUCIBLE_CLOSURE(kind=kind))
            return loss

        def reduce(carry: bool) -> tuple[float, bool | None]:
            self._add_pending()
            weight = self._window.weight
            skipped = self.skipped
            found = self._reduce()
            self._update.exchange.remember()
            if carry and found:
                self._update.exchange.carried = weight, 1 / self._options.clip(self.norm or 0)
            if self.skipped > skipped:
                return weight, None
            return weight, found

        try:
            with OurStep():
                result, weight, taken = closures.step(self._world, self.optimizer, watched, reduce)
        finally:
            self._update.exchange.carried = None
        self._finish(taken, weight)
        return result

    def flush(self) -> None:
        """Update the model now from the gradients accumulated so far, if any. Collective."""
        if self._window.steps:
            self._window.steps = 0
            weight = self._window.weight
            if self._weighted:  # since the last step
                self._pending.remove_placeholders()
            found = self._reduce()
            if found:
                with OurStep():
                    self._update.apply()
            self._finish(found, weight)

    def _reduce(self) -> bool:
        """Form the mean gradient, and return whether there is one. Collective."""
        spent = self._pending.zeroed()
        groups = self.optimizer.param_groups
        self._any_zeroed = zeroed.add(groups, self._update.exchange, self._zeroed, spent)
        self._window.stamp = self._review.stamp(self._replicas.rates())
        found = self._update.reduce(tolerant=self._scaled)
        if not self._review.settle(self._window.stamps_agree):
            self._replicas.compare_rates()
        return found

    def _finish(self, updated: bool, weight: float) -> None:
        """Tidy up after a reduction, and average the model's buffers. Collective."""
        self._coupling.reset_clock()
        if not updated:
            self._update.buffers.recover()
            return
        self._zeroed = False
        zeroed.note(self.optimizer.param_groups, self._update.exchange, self._any_zeroed)
        self._update.exchange.remember()
        if self._update.sharding or self._backend.shards_model:
            self._pending.set_spent_placeholders(self._update.exchange)
        self._update.buffers.average(weight)
        self._replicas.after_update()
        self._coupling.after_update()

    @contextlib.contextmanager
    def edit_parameters(self) -> Iterator[None]:
        """Change the model in this block, without autograd; all ranks get rank 0's. Collective.

        With `shard=True` this is the only way to change parameters, and each rank has its own
        copy of them meanwhile.
        """
        channel = channel_of(self._world)
        what = "opt.edit_parameters"
        if self._shared.editing:
            raise refusals.NESTED_EDIT()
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
            self._gate.model_wide.pop(self, None)
            self._replicas.is_closed = True
            self._direct_steps.close()
            self.zero_grad()
            self._pending.close()
            self._update.close()
            self._coupling.close()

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
        raise refusals.COPIED()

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
                raise refusals.SHARDED_METHOD(method=name)
            with self._pending.unused(f"{type(self.optimizer).__name__}.{name}"):
                return found(*args, **kwargs)

        return watched


def _on_host(_: walk.Path, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return value
