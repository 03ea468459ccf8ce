"""Treat the arrays of all libraries alike. A library is imported only once its arrays are met."""

import functools
import importlib
import sys
from collections.abc import Hashable, Mapping
from typing import Any, Protocol, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError
from hpcload.trees import numpy_arrays, walk
from hpcload.trees.pieces import Lazy, Partial, Sharded

Bytes = NDArray[np.uint8]
_LIBRARIES = {  # each one's module, class and adapter
    "tensor": ("torch", "Tensor", "torch_tensors"),
    "jax": ("jax", "Array", "jax_arrays"),
}


class ArrayKind(Protocol):
    """The adapter of an array library: a module with these functions. `kind_of` finds it.

    They keep no state and are not collective, so any thread may call them. Checkpoints, the
    exchanges and the loader do.
    """

    NAME: str  # in checkpoints

    def dtype_name(self, x: Any) -> str:
        """Return the name that the libraries share for the dtype."""

    def flaw(self, x: Any, writable: bool) -> str:
        """Return why `x` is no plain array of numbers, as the rest of a sentence, or else ""."""

    def numbers(self, x: Any, /) -> NDArray[Any]:
        """Return the values on the host, as a view if possible. Types NumPy lacks are float32."""

    def bits(self, x: Any) -> Bytes:
        """Return the bytes in C order: a view if `x` is contiguous and in host memory."""

    def to_host(self, x: Any) -> tuple[Any, Any]:
        """Return `x` as an array of a `MutableKind`, and a JSON-safe note for `from_host`."""

    def from_host(self, host: Any, note: Any) -> Any:
        """Undo `to_host`, perhaps taking over the memory."""

    def structure(self, x: Any) -> str:
        """Return "masked" or "sparse" for an array that is more than its values, or else ""."""

    def is_random_key(self, x: Any) -> bool:
        """Tell whether `x` is the state of a random stream."""

    def strides(self, x: Any) -> tuple[int, ...] | None:
        """Return the strides, or None for C order."""

    def restore(self, x: Any, source: Any) -> Any:
        """Return `x` with the values of `source`: `x` itself, unless it is immutable."""

    def is_sharded(self, x: Any) -> bool:
        """Tell whether `x` is sharded over ranks, without finding its pieces."""

    def sharded(self, x: Any) -> Sharded | None:
        """Return this rank's pieces, if `x` is sharded over ranks."""

    def restore_pieces(self, x: Any, source: Lazy) -> Any:
        """`restore` a sharded array, reading only what this rank holds."""


class MutableKind(ArrayKind, Protocol):
    """The adapter of a library whose arrays can be written in place: NumPy or PyTorch."""

    def elements(self, x: Any, start: int, stop: int) -> Bytes:
        """Return the bytes of some elements in C order, copying at most those."""

    def in_order(self, x: Any, axes: list[int]) -> Any:
        """Return the same values, with the layout `axes` that `memory_order` has returned."""

    def empty(self, shape: tuple[int, ...], dtype: Any, memory: Bytes | None = None) -> Any:
        """Return a contiguous array in host memory, of which `bits` is a view."""

    def take_apart(self, x: Any) -> dict[str, Any]:
        """Describe an array that safetensors cannot hold by plain values and arrays that it can.

        Raises `ArgumentTypeError` with the rest of a sentence, if there is no way.
        """

    def put_together(self, parts: dict[str, Any]) -> Any:
        """Undo `take_apart`."""

    def training_role(self, x: Any) -> list[bool] | None:
        """Describe how `x` is trainable, for `with_role`, or return None if it is not."""

    def with_role(self, x: Any, role: list[bool]) -> Any:
        """Return a new array `x` as the variable that `training_role` described."""

    def device_of(self, x: Any) -> str:
        """Name the device that `x` lies on, such as "cpu" or "cuda:1"."""

    def on_device(self, x: Any, device: str) -> Any:
        """Move `x` to a device, in its training role. If that is unavailable, return `x`."""

    def identity(self, x: Any) -> Hashable:
        """Return a key that is equal for two views of the same elements, while they live."""

    def once_a_node(self, x: Any) -> bool:
        """Tell whether `x` is in memory that a node's ranks share, and equal across nodes."""

    def device_hash(self, x: Any) -> int | None:
        """Hash the bits on the device that holds them, or return None for host memory."""


@functools.cache
def kind_named(name: str) -> Any:
    """Return the adapter with that `NAME`."""
    if name == numpy_arrays.NAME:
        return numpy_arrays
    return importlib.import_module(f"hpcload.trees.{_LIBRARIES[name][2]}")


def _library_of(value: Any) -> str | None:
    for name, (module, kind, _) in _LIBRARIES.items():
        if isinstance(value, getattr(sys.modules.get(module), kind, ())):
            return name
    return None


def kind_of(value: Any) -> ArrayKind:
    """Return the adapter of an array. That is NumPy's for anything of no other library."""
    kind: ArrayKind = kind_named(_library_of(value) or numpy_arrays.NAME)
    return kind


def mutable_kind(value: Any) -> MutableKind:
    """Return the adapter of an array that `to_host` has given."""
    return cast(MutableKind, kind_of(value))


def to_host(value: Any) -> Any:
    """Return `value`, or a view of it that is NumPy's if its library's arrays are immutable."""
    return kind_of(value).to_host(value)[0]


def is_array(value: Any) -> bool:
    """Tell whether `value` is an array of any library."""
    return isinstance(value, np.ndarray) or _library_of(value) is not None


def by_name(tree: Any) -> dict[Any, Any]:
    """Return the leaves of a tree by name, except those that are None."""
    found = {}
    for path, value in walk.leaves(tree):
        name = walk.name_of(path)
        if name in found:
            raise ArgumentError(f"Two arrays have the name {name!r}. Rename one.")
        if value is not None:
            found[name] = value
    return found


def is_tree(value: Any) -> bool:
    """Tell whether `value` is a container, or a lone JAX array, which is a pytree too."""
    return walk.children(value) is not None or _library_of(value) == "jax"


def named(tree: Any, *, writable: bool = False) -> dict[Any, Any]:
    """Return the arrays of a tree by name, in an order that is the same on all ranks.

    Raises for a leaf that is no plain array of numbers, or with `writable` is read-only.
    """
    if not is_tree(tree):
        raise ArgumentTypeError(f"Give a dict of arrays by name, not a {type(tree).__name__}.")
    arrays = by_name(tree)
    for name, value in arrays.items():
        if not is_array(value):
            raise ArgumentTypeError(
                f"{name!r} must be an array of numbers, not a {type(value).__name__}."
            )
        kind = kind_of(value)
        flaw = kind.flaw(value, False)
        if flaw:
            raise ArgumentTypeError(f"{name!r} {flaw}.")
        if writable:
            flaw = kind.flaw(value, True)
            if flaw:
                raise ArgumentError(f"{name!r} {flaw}.")
    return {name: arrays[name] for name in sorted(arrays, key=repr)}


def is_flat(tree: Any) -> bool:
    """Tell whether a tree is just a dict of arrays."""
    return isinstance(tree, Mapping) and all(map(is_array, tree.values()))


def is_sharded(value: Any) -> bool:
    """Tell whether an array is sharded over ranks."""
    return isinstance(value, Sharded) or kind_of(value).is_sharded(value)


def sharded(value: Any) -> Sharded | None:
    """Return this rank's pieces of an array that is sharded over ranks."""
    if isinstance(value, Sharded):
        return value
    return kind_of(value).sharded(value)


def state_of(value: Any) -> Any:
    """Return an object's state dict. A sharded one's has this rank's pieces, and is collective."""
    return getattr(value, "__sharded__", value).state_dict()


def _state_children(node: Any) -> walk.Children | None:
    if hasattr(node, "state_dict"):
        node = state_of(node)
    return walk.state_children(node)


def arrays_in(held: Any) -> dict[walk.Path, Any]:
    """Return the arrays in a tree and its objects' state dicts, in an order that ranks share.

    Sharded ones are no replicas, and are left out.
    """
    leaves = walk.leaves(held, _state_children)
    found = {path: leaf for path, leaf in leaves if is_array(leaf) and not sharded(leaf)}
    return {path: found[path] for path in sorted(found, key=repr)}


def dtype_name(value: Any) -> str:
    """Return the name that the libraries share for the dtype of `value`."""
    if isinstance(value, Partial):
        return value.dtype
    return kind_of(value).dtype_name(value)


def describe(value: Any) -> str:
    """Return the dtype and shape of `value`, for messages and comparisons."""
    return f"{dtype_name(value)} of shape {tuple(value.shape)}"


def numbers(value: Any) -> NDArray[Any]:
    """Return the values as NumPy's."""
    return kind_of(value).numbers(value)


def bits(value: Any) -> Bytes:
    """Return the bytes of `value` in C order."""
    return kind_of(value).bits(value)


def memory_order(value: Any) -> list[int] | None:
    """Return the axes from the slowest in memory to the fastest, or None for C order."""
    strides = kind_of(value).strides(value)
    if strides is None:
        return None
    return sorted(range(value.ndim), key=lambda axis: -abs(strides[axis]))


def empty_like(value: Any, memory: Bytes | None = None) -> Any:
    """Return a contiguous array in host memory and native byte order."""
    value = to_host(value)
    if memory is None:
        memory = np.empty(value.nbytes, np.uint8)
    return mutable_kind(value).empty(tuple(value.shape), value.dtype, memory)


def restore(target: Any, source: Any) -> Any:
    """Return `target` with the values of `source`, which may be of another library."""
    kind = kind_of(target)
    if kind is not kind_of(source) and not isinstance(source, np.ndarray):
        source = numbers(source)
    return kind.restore(target, source)


def digest(value: Any) -> int:
    """Hash the dtype, the shape and every bit of an array."""
    seed = xxhash.xxh3_64_intdigest(describe(value).encode())
    return xxhash.xxh3_64_intdigest(bits(value).data, seed)


def replica_digest(value: Any) -> int:
    """Hash an array to compare replicas, with no copy to the host. It is 0 if it is no replica."""
    if sharded(value):
        return 0
    host = to_host(value)
    kind = mutable_kind(host)
    if kind.once_a_node(host):
        return 0
    found = kind.device_hash(host)
    if found is None:
        return digest(value)
    return xxhash.xxh3_64_intdigest(describe(value).encode(), found)
