"""The per-parameter state of PyTorch's optimizers, whose fused steps check no bounds."""

from typing import Any

from hpcload.errors import ArgumentError
from hpcload.trees.arrays import is_array, memory_order, mutable_kind
from hpcload.trees.pieces import Partial

# The keys of an optimizer's state that hold one value for each element of the parameter.
BY_ELEMENT = "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum", "square_avg"


def axes_of(param: Any) -> list[int]:
    """Return the axes from the slowest in memory to the fastest, also where that is C order."""
    return memory_order(param) or [*range(param.ndim)]


def align_state(optimizer: Any) -> None:
    """Give each state tensor its parameter's memory order, such as channels_last.

    Fused steps pair their elements by offset in memory, and ignore strides. Call this on wrapping
    an optimizer and after loading its state. Raises ArgumentError for a `state_misfit`.
    """
    for param, state in getattr(optimizer, "state", {}).items():  # some wrappers keep none
        if not is_array(param) or type(state) is not dict:
            continue
        for name, value in state.items():
            problem = state_misfit(optimizer, param, name, value)
            if problem:
                raise ArgumentError(f"The optimizer's {name!r} {problem}.")
            is_dense_tensor = not getattr(value, "is_sparse", True)
            is_like_param = is_dense_tensor and value.shape == param.shape
            if is_like_param and memory_order(value) != memory_order(param):
                state[name] = mutable_kind(value).in_order(value, axes_of(param))


def state_misfit(optimizer: Any, param: Any, name: str, value: Any) -> str:
    """Say how an entry of an optimizer's state would make PyTorch write out of bounds, if so."""
    inner = getattr(optimizer, "optimizer", optimizer)
    is_pytorchs = type(inner).step.__module__.startswith("torch.optim.")
    shaped = is_array(value) or isinstance(value, Partial)
    if is_pytorchs and name in BY_ELEMENT and shaped and value.shape != param.shape:
        return f"has shape {tuple(value.shape)}, for a parameter of shape {tuple(param.shape)}"
    return ""
