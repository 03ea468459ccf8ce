"""The `ArrayKind` of JAX. Its arrays are immutable, so they are read and written through NumPy."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from hpcload.errors import ArgumentTypeError
from hpcload.trees import numpy_arrays
from hpcload.trees.pieces import Lazy, Piece, Sharded

NAME = "jax"
_IN_FILES = "bfloat16"  # the one dtype that NumPy lacks but safetensors reads into it


def _is_key(x: Any) -> bool:
    return bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


def is_random_key(x: Any) -> bool:
    return _is_key(x) or (x.dtype == np.uint32 and x.shape == (2,))  # as PRNGKey makes them


def structure(x: Any) -> str:
    return ""


def dtype_name(x: Any) -> str:
    return str(x.dtype)


def flaw(x: Any, writable: bool) -> str:
    if isinstance(x, jax.core.Tracer):
        return "is being traced. Call hpcload outside jit, grad and vmap"
    if x.is_deleted():
        return "has been deleted, as by donating it to jit. Put the new one in its place"
    if not x.is_fully_addressable:
        return "is sharded over processes. Gather it first"
    return ""


def _host(x: Any) -> NDArray[Any]:
    problem = flaw(x, False)
    if problem:
        raise ArgumentTypeError(f"A JAX array {problem}.")
    if _is_key(x):
        x = jax.random.key_data(x)
    return np.asarray(x)


def to_host(x: Any) -> tuple[Any, Any]:
    if _is_key(x):
        return _host(x), {"key": str(jax.random.key_impl(x))}
    host = _host(x)
    note = {"dtype": host.dtype.name, "weak": x.weak_type}
    if host.dtype.isbuiltin == 2 and host.dtype.name != _IN_FILES:  # of ml_dtypes, such as float8
        host = host.view(np.uint8)
    return host, note


def from_host(host: Any, note: Any) -> Any:
    if "key" in note:
        return jax.random.wrap_key_data(jax.numpy.asarray(host), impl=note["key"])
    host = host.view(note["dtype"])
    if jax.dtypes.canonicalize_dtype(host.dtype) != host.dtype:  # JAX would round it to 32 bits
        return host
    array = jax.device_put(host)
    if not note["weak"]:
        return array
    # A weak type promotes differently, and a strong one in its place would make jit recompile.
    weak = jax.numpy.asarray(host.dtype.type(0).item())
    return jax.vmap(lambda value: jax.lax.full_like(weak, value))(array.ravel()).reshape(host.shape)


def numbers(x: Any) -> NDArray[Any]:
    return numpy_arrays.numbers(_host(x))


def bits(x: Any) -> NDArray[np.uint8]:
    return numpy_arrays.bits(_host(x))


def strides(x: Any) -> None:
    return None


def restore(x: Any, source: Any) -> Any:
    if not isinstance(source, jax.Array):
        # A copy, since JAX may take over the memory and read it later.
        host, note = to_host(x)
        dtype = x.dtype
        if source.dtype == host.dtype or _is_key(x):  # it is already in the form of `to_host`
            dtype = host.dtype
        source = from_host(np.array(source, dtype), note)
    if not x.is_fully_addressable:
        return _assembled(x, source.__getitem__)
    if x.committed:
        return jax.device_put(source, x.sharding)
    return source


def _offset(shard: Any, ndim: int) -> tuple[int, ...]:
    return *(each.start or 0 for each in shard.index), *[0] * (ndim - len(shard.index))


def is_sharded(x: Any) -> bool:
    return not (isinstance(x, jax.core.Tracer) or x.is_fully_addressable)


def sharded(x: Any) -> Sharded | None:
    if not is_sharded(x):
        return None
    host, note = to_host(x.addressable_shards[0].data)
    shape = *x.shape, *host.shape[x.ndim :]  # a key is several numbers
    firsts = [shard for shard in x.addressable_shards if shard.replica_id == 0]
    pieces = [Piece(_offset(shard, len(shape)), to_host(shard.data)[0]) for shard in firsts]
    found = Sharded(numpy_arrays.NAME, host.dtype.name, shape, pieces)
    found.note = note
    found.identity = id(x)
    return found


def _assembled(x: Any, part: Callable[[tuple[slice, ...]], Any]) -> Any:
    shards = x.addressable_shards
    parts = [jax.device_put(part(shard.index[: x.ndim]), shard.device) for shard in shards]
    return jax.make_array_from_single_device_arrays(x.shape, x.sharding, parts)


def restore_pieces(x: Any, source: Lazy) -> Any:
    def part(index: tuple[slice, ...]) -> Any:
        out = np.empty(x.sharding.shard_shape(x.shape), x.dtype)
        source.read(tuple(each.start or 0 for each in index), out)
        return out

    return _assembled(x, part)
