"""Tensors that note what a program does with a gradient before it has been averaged.

Scaling a rank's gradient, or adding to it, does the same to the mean. Anything else does not:
clamping it, or scaling it by a factor that has been formed from its values.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from hpcload.torch import compat


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Operations, without their underscores and any "foreach".
_VIEWS = _names(
    "data detach view view_as reshape flatten getitem t T mT transpose permute narrow select "
    "squeeze unsqueeze contiguous real imag values coalesce"
)
_SUMS = _names("add iadd radd sub isub rsub neg copy setitem index_add")
_PRODUCTS = _names("mul imul rmul div idiv truediv itruediv addcmul fill index_fill masked_fill")
_MOVES = _names("to cpu cuda float double half bfloat16")
_GIVES_NUMBERS = _names("item tolist numpy array float int bool")
# Methods that write, unlike what their names say, and those that do not.
_ASSIGNMENTS = _names("__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__ __setitem__")
_LEAVES_VALUES = _names("requires_grad_ detach_ share_memory_")


@dataclasses.dataclass
class Uses:
    """What has been done with one gradient."""

    length: int
    read: bool = False
    edited: bool = False  # in a way that would not do the same to the mean
    zeroed: bool = False
    added_to: bool = False


class Guarded(torch.Tensor):
    """A gradient, a view of it, or a multiple of it."""

    uses: Uses
    is_gradient: bool  # or a view of it, rather than a multiple
    is_placeholder: bool  # the real one is elsewhere: this reads as zeros, and ignores writes

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with compat.unguarded():
            if compat.is_within_pytorch():
                return func(*args, **(kwargs or {}))
            return _call(func, args, kwargs or {})

    def _plain(self) -> torch.Tensor:
        with compat.unguarded():
            return self.detach()

    def __format__(self, spec: str) -> str:
        self.uses.read = True
        return format(self._plain(), spec)  # PyTorch formats only its own class as a number

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return copy.deepcopy(self._plain(), memo)


def guard(tensor: torch.Tensor, uses: Uses, is_gradient: bool, is_placeholder: bool) -> None:
    """Have a plain tensor note its `uses`. It stays the same object."""
    tensor.__class__ = Guarded
    vars(tensor).update(uses=uses, is_gradient=is_gradient, is_placeholder=is_placeholder)


def unguard(tensor: torch.Tensor) -> None:
    """Undo `guard`."""
    tensor.__class__ = torch.Tensor
    vars(tensor).clear()


def placeholder_for(param: torch.Tensor, uses: Uses) -> torch.Tensor:
    """Return a guarded tensor that takes no memory, and can be the `grad` of `param`."""
    tensor = torch.zeros((), dtype=param.dtype, device=param.device).expand(param.shape)
    guard(tensor, uses, is_gradient=True, is_placeholder=True)
    return tensor


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _guarded(values: Iterable[Any]) -> list[Guarded]:
    return [each for each in _tensors(values) if isinstance(each, Guarded)]


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a torch function on guarded operands, and record in their `uses` what it does."""
    name = getattr(func, "__name__", "")
    writes = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    if name in ("__get__", "__set__"):
        writes = name == "__set__" and func.__self__.__name__ == "data"
        name = func.__self__.__name__
        if writes:
            name = "copy"
        if writes and args[0] is args[1]:  # as in a `model.to` that moves nothing
            return None
    if name in _LEAVES_VALUES:
        return func(*args, **kwargs)
    operation = name.strip("_").removeprefix("foreach_")
    given = [*args, *(value for key, value in kwargs.items() if key != "out")]
    operands = _guarded(given)
    written = kwargs.get("out")
    if writes:
        written = given[0]
    targets = [each for each in _guarded([written]) if each.is_gradient]
    is_linear = _is_linear(operation, operands)
    if targets:
        for target in targets:
            _note_write(operation, is_linear, target)
        if any(each.is_placeholder for each in targets):
            if name in ("copy", "__setitem__"):
                return None
            return written
        return func(*args, **kwargs)
    result = func(*args, **kwargs)
    if operation in _MOVES and result is given[0]:
        return result
    is_view = operation in _VIEWS
    if len(operands) == 1 and written is None and (is_view or is_linear):
        source = operands[0]
        if type(result) is torch.Tensor:
            guard(result, source.uses, is_view and source.is_gradient, source.is_placeholder)
            return result
    if is_view and isinstance(result, Guarded):
        return result
    if operation in _GIVES_NUMBERS or any(True for _ in _tensors([result])):
        for each in operands:
            each.uses.read = True
    return result


def _is_linear(operation: str, operands: list[Guarded]) -> bool:
    """Tell whether the operation is linear in each gradient, and so commutes with the mean."""
    if operation in _SUMS:
        return True
    gradients = [id(each.uses) for each in operands]
    return operation in _PRODUCTS and len(gradients) == len(set(gradients))


def _note_write(operation: str, is_linear: bool, target: Guarded) -> None:
    uses = target.uses
    if operation == "zero":
        uses.zeroed |= target.numel() == uses.length
    elif not uses.zeroed and "unscale" not in operation:  # a GradScaler's factor is the same on all
        uses.edited |= uses.read or not is_linear
        uses.added_to |= operation in _SUMS
