"""The `ArrayKind` of PyTorch."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hpcload.errors import ArgumentTypeError

NAME = "tensor"


def dtype_name(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.")


def flaw(x: Any, writable: bool) -> str:
    if hasattr(x, "device_mesh"):
        return "is sharded over ranks. Give its full_tensor()"
    return "is quantised. Give its plain values" if x.is_quantized else ""


class _Memory:
    """The bytes of a contiguous tensor. Its own `numpy` would forbid resizing it for good."""

    def __init__(self, dense: torch.Tensor) -> None:
        self._dense, data = dense, (dense.data_ptr(), False)
        self.__array_interface__ = {"shape": (dense.nbytes,), "typestr": "|u1", "data": data}


def numbers(x: Any) -> NDArray[Any]:
    x = x.detach().float() if x.is_floating_point() and x.itemsize < 4 else x
    return bits(x).view(dtype_name(x)).reshape(x.shape)


def bits(x: Any) -> NDArray[np.uint8]:
    dense = x.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if dense.untyped_storage().nbytes() < dense.nbytes or (dense.nbytes and not dense.data_ptr()):
        raise ArgumentTypeError(f"A {type(x).__name__} with no memory of its own cannot be read.")
    return np.asarray(_Memory(dense)) if dense.nbytes else np.empty(0, np.uint8)


def elements(x: Any, start: int, stop: int) -> NDArray[np.uint8]:
    if x.is_contiguous():
        return bits(x.view(-1)[start:stop])
    return bits(x.detach().take(torch.arange(start, min(stop, x.numel()), device=x.device)))


def to_host(x: Any) -> tuple[Any, Any]:
    return x, None


def from_host(host: Any, note: Any) -> Any:
    return host


def strides(x: Any) -> tuple[int, ...] | None:
    return None if x.is_contiguous() else x.stride()


def in_order(x: Any, axes: list[int]) -> Any:
    return x.permute(axes).contiguous().permute(np.argsort(axes).tolist())


def empty(shape: tuple[int, ...], dtype: Any, memory: NDArray[np.uint8] | None = None) -> Any:
    if memory is None or not len(memory):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(memory).view(dtype).view(shape)


def restore(x: Any, source: Any) -> Any:
    x.detach().copy_(torch.as_tensor(source))
    return x
