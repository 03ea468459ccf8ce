"""Treat NumPy arrays and PyTorch tensors alike, without importing PyTorch."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError


def is_tensor(value: Any) -> bool:
    """Tell whether `value` is a PyTorch tensor."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_array(value: Any) -> bool:
    """Tell whether `value` is an array or a tensor."""
    return isinstance(value, np.ndarray) or is_tensor(value)


def is_sharded(value: Any) -> bool:
    """Tell whether `value` is a tensor of which FSDP gives each rank a part."""
    return is_tensor(value) and hasattr(value, "device_mesh")


def named(arrays: Any, *, writable: bool = False) -> dict[Any, Any]:
    """Return a dict of arrays or tensors in an order that all ranks share, or refuse it."""
    if not isinstance(arrays, Mapping):
        raise ArgumentTypeError(f"Give a dict of arrays by name, not a {type(arrays).__name__}.")
    for name, value in arrays.items():
        if not is_array(value) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
            kind = "an array of objects" if is_array(value) else f"a {type(value).__name__}"
            raise ArgumentTypeError(f"{name!r} must be an array of numbers, not {kind}.")
        if isinstance(value, np.ma.MaskedArray) or getattr(value, "is_quantized", False):
            raise ArgumentTypeError(f"{name!r} is masked or quantised. Give its plain values.")
        if is_sharded(value):
            raise ArgumentTypeError(f"{name!r} is sharded over ranks. Give its full_tensor().")
        if writable and isinstance(value, np.ndarray) and not value.flags.writeable:
            raise ArgumentError(f"{name!r} is changed in place, but it is read-only.")
    return {name: arrays[name] for name in sorted(arrays, key=repr)}


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield all that nested dicts, lists and objects with a `state_dict` hold, by path."""
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    if isinstance(value, Mapping):
        for key in sorted(value, key=repr):
            yield from leaves(value[key], f"{path}/{key}" if path else str(key))
    elif isinstance(value, list | tuple):
        for place, each in enumerate(value):
            yield from leaves(each, f"{path}/{place}")
    else:
        yield path, value


def dtype_name(value: Any) -> str:
    """Return the name that NumPy and PyTorch share for the dtype of `value`."""
    return str(value.dtype).removeprefix("torch.") if is_tensor(value) else str(value.dtype.name)


def describe(value: Any) -> str:
    """Return the dtype and shape of `value`, for messages and comparisons."""
    return f"{dtype_name(value)} of shape {tuple(value.shape)}"


def numbers(value: Any) -> NDArray[Any]:
    """Return the values in host memory: a view if may be, and float32 for types NumPy lacks."""
    if not is_tensor(value):
        return np.asarray(value)
    tensor = value.detach()
    if tensor.is_floating_point() and tensor.itemsize < 4:
        tensor = tensor.float()
    return np.asarray(tensor.numpy(force=True))


def bits(value: Any) -> NDArray[np.uint8]:
    """Return the bytes of `value` in C order: a view if it is contiguous and in host memory."""
    if is_tensor(value):
        flat = (
            value.detach()
            .cpu()
            .resolve_conj()
            .resolve_neg()
            .contiguous()
            .as_strided((value.numel(),), (1,))
        )
        return np.asarray(flat.view(sys.modules["torch"].uint8).numpy())
    return np.ascontiguousarray(value, value.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


def memory_order(value: Any) -> list[int] | None:
    """Return the axes from the slowest in memory to the fastest, or None for C order."""
    if value.is_contiguous() if is_tensor(value) else value.flags.c_contiguous:
        return None
    strides = value.stride() if is_tensor(value) else value.strides
    return sorted(range(value.ndim), key=lambda axis: -abs(strides[axis]))


def in_order(value: Any, axes: list[int]) -> Any:
    """Return the same values, laid out in the `memory_order` `axes`."""
    back = np.argsort(axes).tolist()
    if is_tensor(value):
        return value.permute(axes).contiguous().permute(back)
    return np.ascontiguousarray(value.transpose(axes)).transpose(back)


def align_state(optimizer: Any) -> None:
    """Lay a PyTorch optimizer's state out as its parameters: fused steps pair them by address."""
    for param, state in getattr(optimizer, "state", {}).items():  # some wrappers keep none
        if not is_tensor(param) or type(state) is not dict:
            continue
        for name, value in state.items():
            twin = is_tensor(value) and value.shape == param.shape and not value.is_sparse
            if twin and memory_order(value) != (axes := memory_order(param)):
                state[name] = in_order(value, axes) if axes else value.contiguous()


def empty_like(value: Any, memory: NDArray[np.uint8] | None = None) -> Any:
    """Return a contiguous array or tensor in host memory, of which `bits` is a view."""
    memory = np.empty(value.nbytes, np.uint8) if memory is None else memory
    if not is_tensor(value):
        return np.ndarray(value.shape, value.dtype.newbyteorder("="), memory)
    if not len(memory):
        return value.new_empty(value.shape, device="cpu")
    return sys.modules["torch"].from_numpy(memory).view(value.dtype).view(value.shape)


def assign(target: Any, source: Any) -> None:
    """Copy values into an array or tensor."""
    if is_tensor(target):
        target.detach().copy_(sys.modules["torch"].as_tensor(source))
    else:
        target[...] = numbers(source)


def digest(value: Any) -> int:
    """Hash the dtype, the shape and every bit of an array or tensor."""
    seed = xxhash.xxh3_64_intdigest(describe(value).encode())
    return xxhash.xxh3_64_intdigest(bits(value).data, seed)
