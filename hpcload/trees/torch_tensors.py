"""The `ArrayKind` of PyTorch."""

import importlib
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hpcload.errors import ArgumentTypeError
from hpcload.trees.pieces import Lazy, Piece, Sharded

NAME = "tensor"
SHARED_STORAGES: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_HASHED_AT_ONCE = 1 << 22  # words
_ODD = -0x61C8864680B583EB  # 2**64 over the golden ratio


def dtype_name(x: Any) -> str:
    return str(x.dtype).removeprefix("torch.")


def flaw(x: Any, writable: bool) -> str:
    if hasattr(x, "device_mesh"):
        return "is sharded over ranks. Give its full_tensor()"
    if x.is_quantized:
        return "is quantised. Give its plain values"
    return ""


class _Memory:
    """The bytes of a contiguous tensor. Its own `numpy` would forbid resizing it for good."""

    def __init__(self, dense: torch.Tensor) -> None:
        self._dense = dense  # keeps the memory alive
        data = dense.data_ptr(), False
        self.__array_interface__ = {"shape": (dense.nbytes,), "typestr": "|u1", "data": data}


def numbers(x: Any) -> NDArray[Any]:
    if x.is_floating_point() and x.itemsize < 4:
        x = x.detach().float()
    return bits(x).view(dtype_name(x)).reshape(x.shape)


def bits(x: Any) -> NDArray[np.uint8]:
    if structure(x):
        x = x.to_dense()
    dense = x.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if dense.untyped_storage().nbytes() < dense.nbytes or (dense.nbytes and not dense.data_ptr()):
        raise ArgumentTypeError(f"A {type(x).__name__} with no memory of its own cannot be read.")
    if not dense.nbytes:
        return np.empty(0, np.uint8)
    return np.asarray(_Memory(dense))


def elements(x: Any, start: int, stop: int) -> NDArray[np.uint8]:
    if x.is_contiguous():
        return bits(x.view(-1)[start:stop])
    return bits(x.detach().take(torch.arange(start, min(stop, x.numel()), device=x.device)))


def to_host(x: Any) -> tuple[Any, Any]:
    return x, None


def from_host(host: Any, note: Any) -> Any:
    return host


def strides(x: Any) -> tuple[int, ...] | None:
    if x.is_contiguous():
        return None
    return tuple(x.stride())


def in_order(x: Any, axes: list[int]) -> Any:
    return x.permute(axes).contiguous().permute(np.argsort(axes).tolist())


def empty(shape: tuple[int, ...], dtype: Any, memory: NDArray[np.uint8] | None = None) -> Any:
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype)
    if memory is None or not len(memory):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(memory).view(dtype).view(shape)


def restore(x: Any, source: Any) -> Any:
    if structure(x):  # copying into a detached sparse tensor would not change the indices of `x`
        with torch.no_grad():
            return x.copy_(source)
    x.detach().copy_(torch.as_tensor(source, device=getattr(source, "device", "cpu")))
    return x


def structure(x: Any) -> str:
    if x.layout is torch.strided:
        return ""
    return "sparse"


def is_random_key(x: Any) -> bool:
    return False


def take_apart(x: Any) -> dict[str, Any]:
    x = x.detach()
    shape = tuple(x.shape)
    if x.layout is torch.sparse_coo:
        # Coalescing would change the order of later sums, and so their rounding.
        indices = x._indices()  # noqa: SLF001
        values = x._values()  # noqa: SLF001
        return {"indices": indices, "values": values, "shape": shape, "merged": x.is_coalesced()}
    if x.layout is torch.sparse_csr:
        rows = x.crow_indices()
        return {"rows": rows, "columns": x.col_indices(), "values": x.values(), "shape": shape}
    if x.is_quantized:
        raise ArgumentTypeError("is a quantised tensor")
    if structure(x):
        raise ArgumentTypeError(f"has the layout {x.layout}")
    return {"bytes": bits(x), "dtype": dtype_name(x), "shape": shape}


def put_together(parts: dict[str, Any]) -> Any:
    shape = parts["shape"]
    if "indices" in parts:
        return torch.sparse_coo_tensor(
            parts["indices"],
            parts["values"],
            shape,
            check_invariants=True,
            is_coalesced=parts["merged"],
        )
    if "rows" in parts:
        return torch.sparse_csr_tensor(
            parts["rows"], parts["columns"], parts["values"], shape, check_invariants=True
        )
    return empty(shape, parts["dtype"], parts["bytes"])


def training_role(x: Any) -> list[bool] | None:
    is_parameter = isinstance(x, torch.nn.Parameter)
    if is_parameter or (x.requires_grad and x.is_leaf):
        return [is_parameter, x.requires_grad]
    return None


def with_role(x: Any, role: list[bool]) -> Any:
    is_parameter, requires_grad = role
    if is_parameter:
        return torch.nn.Parameter(x, requires_grad)
    return x.requires_grad_(requires_grad)


def device_of(x: Any) -> str:
    return str(x.device)


def on_device(x: Any, device: str) -> Any:
    kind = torch.device(device).type
    is_missing = kind != "meta" and not getattr(torch, kind).is_available()
    if device == device_of(x) or is_missing:
        return x
    moved = x.detach().to(device)
    role = training_role(x)
    if role is None:
        return moved
    return with_role(moved, role)


def _piece(x: Any) -> Piece | None:
    """Return this rank's part of a DTensor, placed as PyTorch's own checkpoints place it."""
    if any(each.is_partial() for each in x.placements):
        raise ArgumentTypeError("A DTensor of partial sums cannot be read. Redistribute it first.")
    planner = importlib.import_module("torch.distributed.checkpoint.default_planner")
    items = planner.create_default_local_save_plan({"": x}, True).items
    if not items:
        return None
    return Piece(tuple(items[0].tensor_data.chunk.offsets), x.detach().to_local())


def is_sharded(x: Any) -> bool:
    return hasattr(x, "device_mesh")


def sharded(x: Any) -> Sharded | None:
    if not is_sharded(x):
        return None
    piece = _piece(x)
    coordinates = x.device_mesh.get_coordinate() or ()
    # Along an axis of the mesh that replicates, only the first rank counts as holding the piece.
    axes = zip(coordinates, x.placements, strict=False)
    is_copy = any(coordinate and placement.is_replicate() for coordinate, placement in axes)
    pieces = []
    if piece is not None and not is_copy:
        pieces.append(piece)
    found = Sharded(NAME, dtype_name(x), tuple(x.shape), pieces)
    found.identity = identity(x.detach().to_local()), found.shape
    found.group = int(x.device_mesh.mesh.min())
    return found


def restore_pieces(x: Any, source: Lazy) -> Any:
    piece = _piece(x)
    if piece is not None:
        source.read(*piece)
    return x


def identity(x: Any) -> Hashable:
    place = x.untyped_storage(), x.storage_offset(), x.shape, x.stride()
    return *place, x.dtype, x.is_conj(), x.is_neg()


def once_a_node(x: Any) -> bool:
    return bool(SHARED_STORAGES) and not x.is_sparse and x.untyped_storage() in SHARED_STORAGES


def device_hash(x: Any) -> int | None:
    if x.is_cpu:
        return None
    return hash_in_place(x)


def hash_in_place(x: Any) -> int:
    """Hash on the device: mix each word with its position, and sum those modulo 2**64."""
    flat = x.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    words = flat.view({1: torch.int8, 2: torch.int16}.get(x.itemsize, torch.int32))
    total = torch.zeros((), dtype=torch.int64, device=x.device)
    for start in range(0, len(words), _HASHED_AT_ONCE):
        part = words[start : start + _HASHED_AT_ONCE]
        mixed = torch.arange(start, start + len(part), device=x.device).mul_(_ODD).add_(part)
        for _ in range(2):
            mixed.mul_(_ODD).bitwise_xor_((mixed >> 32) & 0xFFFFFFFF)
        total += mixed.sum()
    return int(total) % 2**64
