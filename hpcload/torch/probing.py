"""PyTorch's side of the probe of `hpcload verify`: its optimizers and its operators."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hpcload.probe.draws.draws import DRAWS
from hpcload.probe.probe import Probe
from hpcload.torch import compat, probed_draws

# Operators whose order of summation depends on the batch size.
_SUMS = {"addmm", "baddbmm", "bmm", "convolution", "mm", "mv"}
_UNITS = 2  # in the last place
_FLIPPED = 1e-3  # of 16-bit results, which are rounded from a sum in float32

_hooks = contextlib.ExitStack()  # for as long as the process lives
_wrapped: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers whose wrapper reports for them
_reported: Any = WeakIdKeyDictionary()  # gradients, each with its count of writes by then


class _Operators(compat.DispatchMode):  # type: ignore[no-untyped-call]
    """Aligns draws, notes the precision, and in a control launch rounds sums otherwise."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._probe = probe
        self._generator = torch.Generator()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not DRAWS.is_open or DRAWS.is_aside:
            return op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            return probed_draws.draw(op, args, kwargs)
        result = op(*args, **kwargs)
        is_sum = op.overloadpacket.__name__ in _SUMS and type(result) is torch.Tensor
        if is_sum and result.is_floating_point():
            if result.itemsize < 4 or result.is_cuda:  # where float32 may mean TF32
                self._probe.note_coarse()
            if self._probe.plan.control:
                self._jitter(result)
        return result

    def _jitter(self, sums: torch.Tensor) -> None:
        chances = torch.rand(sums.shape, generator=self._generator, device="cpu")
        direction = (chances - 0.5).sign() * _UNITS
        if sums.itemsize < 4:
            direction = (chances < _FLIPPED).float()
        sums.add_(sums * direction.to(sums), alpha=torch.finfo(sums.dtype).eps)


class _PlainOptimizers:
    """Reports for optimizers that hpcload does not wrap, as under DistributedDataParallel."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._names: Any = WeakIdKeyDictionary()  # of parameters
        self._seen = WeakIdKeyDictionary()  # modules

    def before_forward(self, module: torch.nn.Module, _: object) -> None:
        """Learn the names. The outermost module is called first."""
        if module in self._seen:
            return
        self._seen[module] = True
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = module.module  # accelerate does not wrap a model on one rank
        for name, param in module.named_parameters():
            self._names.setdefault(param, name)

    def before_step(self, optimizer: Any) -> None:
        """Report the gradients, unless an optimizer around this one has."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        means: dict[str, torch.Tensor] = {}
        for number, param in enumerate(params):
            grad = param.grad
            if grad is not None and _reported.get(grad) != compat.writes(grad):
                name = self._names.get(param)
                if name is None or name in means:
                    name = f"parameter {number}"
                means[name] = grad
        if means and optimizer not in _wrapped:
            report(self._probe, optimizer, means)


def _dense(grad: Any) -> Any:
    """A sparse gradient is compared, but only this copy of it is overwritten."""
    if getattr(grad, "is_sparse", False):
        return grad.to_dense()
    return grad


def report(
    probe: Probe, trainer: object, means: Mapping[str, Any], norm: float | None = None
) -> None:
    """`Probe.update`, for tensors that an optimizer is about to step on."""
    with compat.unguarded():
        probe.update(trainer, {name: _dense(grad) for name, grad in means.items()}, norm)
    for grad in means.values():
        if isinstance(grad, torch.Tensor):
            _reported[grad] = compat.writes(grad)


def wrap(probe: Probe, optimizer: Any) -> None:
    """Say that a wrapper will `report` for `optimizer`."""
    probe.add_trainer()
    _wrapped.add(optimizer)


def install(probe: Probe) -> None:
    """Call this once, on the thread of the training loop."""
    plain = _PlainOptimizers(probe)
    _hooks.enter_context(compat.hearing_steps(plain.before_step))
    torch.nn.modules.module.register_module_forward_pre_hook(plain.before_forward)
    _hooks.enter_context(_Operators(probe))
