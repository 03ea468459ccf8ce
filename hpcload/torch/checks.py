"""Checks that raise on every rank if the replicas of a model would diverge."""

import contextvars
import weakref
from typing import Any

import torch

from hpcload import replicas
from hpcload.comm.channel import Channel, shared_by_all
from hpcload.gradients.window import Window
from hpcload.steps import Updates
from hpcload.torch import compat, refusals
from hpcload.torch.pending import PendingGradients
from hpcload.trees.arrays import replica_digest

_WHAT = "opt.step"
_is_our_step = contextvars.ContextVar("is_our_step", default=False)


class ReplicaCheck:
    """Compares the ranks' parameters, frozen ones too, and their learning rates."""

    def __init__(self, channel: Channel, model: torch.nn.Module, optimizer: Any) -> None:
        self.is_closed = False
        self._channel = channel
        self._model = model
        self._optimizer = optimizer
        self._updates = 0

    def rates(self) -> tuple[float, ...]:
        """Return this rank's learning rates."""
        return tuple([float(group.get("lr") or 0) for group in self._optimizer.param_groups])

    def compare_rates(self) -> None:
        """Raise if the learning rates differ. Collective."""
        rates = self._channel.gather(_WHAT, self.rates())
        ranks = [rank for rank, each in enumerate(rates) if each != rates[0]]
        if ranks:
            error = refusals.RATES_DIFFER(
                count=self._updates + 1,
                first=rates[0],
                other=rates[ranks[0]],
                ranks=self._channel.topology.names(ranks),
            )
            raise shared_by_all(error)

    def after_update(self) -> None:
        """Compare the parameters, if that is due. Collective."""
        self._updates += 1
        if replicas.is_time_to_compare(self._updates):
            self.compare(f"After update {self._updates:,}")

    def compare(self, when: str = "At a save") -> None:
        """Raise if the parameters differ. Collective."""
        if self._channel.size == 1 or self.is_closed:
            return
        params = dict(self._model.named_parameters())
        others = {id(p): p for group in self._optimizer.param_groups for p in group["params"]}
        for param in params.values():
            others.pop(id(param), None)
        held = params | {f"parameter {k}": param for k, param in enumerate(others.values())}
        digests = {name: replica_digest(each) for name, each in held.items()}
        differing = replicas.differing(self._channel, "comparing the replicas", digests)
        if differing:
            name = next((name for name in held if name in differing), min(differing))
            ranks = self._channel.topology.names(differing[name])
            raise shared_by_all(refusals.REPLICAS_DIFFER(when=when, name=name, ranks=ranks))


class OurStep:
    """A block within which `DirectStepGuard` allows the wrapped optimizer's `step`."""

    def __enter__(self) -> None:
        self._token = _is_our_step.set(True)

    def __exit__(self, *_: object) -> None:
        _is_our_step.reset(self._token)


def _digest(grad: torch.Tensor | None) -> int:
    if grad is None:
        return 0
    if grad.is_sparse:
        grad = grad.to_dense()
    return replica_digest(grad)


class DirectStepGuard(compat.Listener):
    """A step pre-hook that refuses direct calls of the wrapped optimizer's `step`. Collective.

    It allows them if all ranks have the same gradients, as under DDP or in a second step on one
    mean.
    """

    def __init__(
        self, channel: Channel, optimizer: Any, window: Window, pending: PendingGradients
    ) -> None:
        self._channel = channel
        self._window = weakref.ref(window)
        self._pending = pending
        self._hook = optimizer.register_step_pre_hook(self)

    def __call__(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _is_our_step.get():
            return
        self._pending.remove_placeholders()
        window = self._window()
        is_in_window = window is not None and window.adds > 0
        closure = kwargs.get("closure")
        if len(args) > 1:
            closure = args[1]
        will_compute = closure is not None and self._channel.size > 1
        method = f"{type(optimizer).__name__}.step"
        _, cannot_compare = self._channel.agree(method, is_in_window or will_compute)
        if cannot_compare or not self._are_equal(optimizer, method):
            raise shared_by_all(refusals.BYPASSED(method=method))

    def _are_equal(self, optimizer: Any, what: str) -> bool:
        if self._channel.size == 1:
            return True
        grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
        with compat.unguarded():
            digests = [_digest(each) for each in grads]
        least, most = self._channel.agree(what, hash(tuple(digests)) % 2**62)
        return least == most

    def close(self) -> None:
        """Remove the hook."""
        self._hook.remove()


class ChangingBuffers:
    """For reproducible mode: finds buffers that change between a delivery and its backward pass."""

    def __init__(self, model: torch.nn.Module, updates: Updates) -> None:
        self._places = {
            f"{prefix}.{name}".lstrip("."): (module, name)
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if compat.is_saved(module, name) and not compat.tracks_statistics(module)
        }
        self._before: dict[str, int] | None = None
        if self._places:
            updates.listen(self)

    def _digests(self) -> dict[str, int]:
        return {key: replica_digest(getattr(*place)) for key, place in self._places.items()}

    def before_delivery(self) -> None:
        """Note the buffers as they are."""
        self._before = self._digests()

    def after_step(self) -> None:
        """Forget the digests, since a program may change buffers between steps."""
        self._before = None

    def changed(self) -> str | None:
        """At a backward pass, name a buffer that the forward pass has changed, if any."""
        before = self._before
        now = self._digests()
        self._before = now
        if before is None:
            return None
        return next((name for name in now if now[name] != before[name]), None)
