"""Make a model's BatchNorm layers use the statistics of the global batch.

A layer keeps its class, its state and its own `forward`. Only the call of `batch_norm` within that
is replaced, so subclasses work. Copies and pickles get the plain layer.

`Coupling` installs a `Layer` on each as the optimizer is made. On more than one rank, a call in
training mode is then collective, except within a micro-batch, whose statistics are only recorded.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hpcload.torch import compat, refusals
from hpcload.torch.global_batch import vectors
from hpcload.torch.global_batch.batch_norm import Normalisation, normalise, unbiased
from hpcload.torch.global_batch.state import GlobalBatch
from hpcload.torch.global_batch.statistics import Statistics, Tracking


class Layer:
    """Stands in for the `forward` of one module, until every optimizer that wraps it has closed."""

    def __init__(self, batch: GlobalBatch, module: Any, name: str, reproducible: bool) -> None:
        self.batch = batch
        self.module = module
        self.what = "BatchNorm"
        if name:
            self.what = f"the layer {name!r}"
        self.number = 0
        self.reproducible = reproducible
        self.wraps = 0
        self.plain: Callable[..., Any] = module.forward.__func__
        inherited = getattr(self.plain, "layer", None)  # by a copy of a wrapped model
        if inherited is not None:
            self.plain = inherited.plain
        module.forward = types.MethodType(_patched_forward(self), module)

    def remove(self) -> None:
        """Give the module its own `forward` back."""
        self.wraps = 0
        if layer_of(self.module) is self:
            del self.module.forward
            if self.plain is not type(self.module).forward:
                self.module.forward = types.MethodType(self.plain, self.module)

    def forward(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `module`, which is this layer or a copy of it."""
        is_ours = module is self.module and self.wraps > 0
        if is_ours and (module.training or module.running_mean is None):
            return _with_global_batch(self, args, kwargs)
        return self.plain(module, *args, **kwargs)


def layer_of(module: torch.nn.Module) -> Layer | None:
    """Return what stands in for the module's `forward`, if anything."""
    layer = getattr(module.forward, "layer", None)
    if isinstance(layer, Layer) and layer.module is module:
        return layer
    return None


def _patched_forward(layer: Layer) -> Callable[..., Any]:
    """Return a function that passes for the layer's own. A method is pickled by its name alone."""

    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        return layer.forward(module, args, kwargs)

    # TorchScript compiles the wrapped function's source, but with the wrapper's global names.
    names = getattr(layer.plain, "__globals__", {})
    function = types.FunctionType(forward.__code__, names, closure=forward.__closure__)
    functools.update_wrapper(function, layer.plain)
    vars(function).update(layer=layer)
    function.__name__ = "forward"
    return function


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_global_batch(layer: Layer, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
    forward = layer.plain
    if not inputs or compat.is_traced(inputs[0]):
        return forward(layer.module, *args, **kwargs)
    if forward is torch.nn.SyncBatchNorm.forward:
        forward = compat.plain_batch_norm_forward
    with _Call(layer) as call:
        result = forward(layer.module, *args, **kwargs)
    if not call.has_normalised and inputs[0].numel() and layer.module.training:
        call.refuse(refusals.OWN_STATISTICS(kind=type(layer.module).__name__, what=layer.what))
    return result


class _Call(TorchFunctionMode):
    """One forward pass of a layer."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self._layer = layer
        self._batch = layer.batch
        self._counter = layer.module.num_batches_tracked
        self._writes = 0
        if self._counter is not None:
            self._writes = compat.writes(self._counter)
        self.has_normalised = False

    def __torch_function__(
        self, func: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.batch_norm:
            self.has_normalised = True
            func = self._batch_norm
        return func(*args, **(kwargs or {}))

    def refuse(self, error: Exception) -> None:
        """Raise an error on every rank."""
        self._batch.channel.fail(self._layer.what, error)

    def _batch_norm(
        self,
        x: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        batch = self._batch
        layer = self._layer
        micro = batch.micro_batch()
        plain = functools.partial(
            functional.batch_norm, x, weight=weight, bias=bias, training=training, eps=eps
        )
        if not training or (micro is None and batch.world.size == 1):
            return plain(running_mean, running_var, momentum=momentum)
        tracking = self._take_over_tracking(running_mean, momentum)
        if layer.reproducible and tracking is None and running_mean is not None:
            self.refuse(refusals.REPRODUCIBLE_STATISTICS(what=layer.what))
        if micro is not None:
            if tracking is None or x.numel() <= x.shape[1]:
                return plain(running_mean, running_var, momentum=momentum)
            values = layer.module.running_mean.new_zeros((2, x.shape[1]))
            batch.part(Statistics).record(micro, layer.number, tracking, values)
            return plain(*values, momentum=1.0)
        self._check_whole_batch(tracking, x)
        moments = Normalisation(batch, layer.what, layer.number, x, tracking).measure(batch, x)
        if tracking is None and running_mean is not None and moments.size:
            running: Any = running_mean, running_var
            # Other tensors than the layer's own, such as slices: the step averages those.
            for buffer, values in zip(running, unbiased(moments), strict=True):
                vectors.blend(buffer, 1 - momentum, momentum * values)
        return normalise(x, moments, weight, bias, eps, layer.number)

    def _take_over_tracking(self, mean: torch.Tensor | None, momentum: float) -> Tracking | None:
        """Undo the layer's count of this batch, since other ranks' batches may come before it."""
        module = self._layer.module
        if mean is None or mean is not module.running_mean:
            return None
        counter = self._counter
        if counter is None or compat.writes(counter) == self._writes:
            return Tracking(float(momentum), False)
        vectors.count(counter, -1)
        self._writes = compat.writes(counter)
        if module.momentum is None:
            return Tracking(None, True)
        return Tracking(float(momentum), True)

    def _check_whole_batch(self, tracking: Tracking | None, x: torch.Tensor) -> None:
        what = self._layer.what
        if self._layer.reproducible and (tracking or torch.is_grad_enabled()):
            self.refuse(refusals.REPRODUCIBLE_WHOLE_BATCH(what=what))
        listed = self._batch.part(Statistics).listed_batch
        trains = x.numel() and torch.is_grad_enabled()
        if listed is not None and trains and self._batch.now().batch == listed:
            self.refuse(refusals.LISTED_MICRO_BATCHES(what=what))
