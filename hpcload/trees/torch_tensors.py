"""The `ArrayKind` of PyTorch."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

NAME = "tensor"


def dtype_name(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.")


def flaw(x: Any, writable: bool) -> str:
    if hasattr(x, "device_mesh"):
        return "is sharded over ranks. Give its full_tensor()"
    return "is quantised. Give its plain values" if x.is_quantized else ""


def numbers(x: Any) -> NDArray[Any]:
    narrow = x.is_floating_point() and x.itemsize < 4
    return np.asarray((x.detach().float() if narrow else x).numpy(force=True))


def bits(x: Any) -> NDArray[np.uint8]:
    dense = x.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return np.asarray(dense.as_strided((x.numel(),), (1,)).view(torch.uint8).numpy())


def elements(x: Any, start: int, stop: int) -> NDArray[np.uint8]:
    if x.is_contiguous():
        return bits(x.view(-1)[start:stop])
    return bits(x.detach().take(torch.arange(start, min(stop, x.numel()), device=x.device)))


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
