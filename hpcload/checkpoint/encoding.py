"""Turn nested state into JSON and a flat dict of arrays, and back. Nothing is pickled.

Lists, text, whole and finite numbers, booleans and None stand for themselves. All else is an
object with one key, which names its kind.
"""

import base64
import dataclasses
import functools
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpcload.errors import CheckpointError
from hpcload.trees import walk
from hpcload.trees.arrays import (
    dtype_name,
    is_array,
    kind_named,
    kind_of,
    memory_order,
    mutable_kind,
)

_DTYPES = {"bool", "complex64", "bfloat16", "float8_e4m3fn", "float8_e5m2"}
_DTYPES |= {f"{kind}{size}" for kind in ("int", "uint", "float") for size in (8, 16, 32, 64)}


def encode(value: Any, path: str, arrays: dict[str, Any]) -> Any:
    """Return the JSON form of `value`, and add its arrays to `arrays`, named after their paths."""
    if is_array(value) or isinstance(value, np.generic):
        return _encode_array(value, path, arrays)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if (held := walk.children(value)) is None:
        raise CheckpointError(
            f"{path!r} is a {type(value).__name__}, which a checkpoint cannot hold without pickle. "
            "Use arrays, numbers, text, and dicts, lists, tuples and dataclasses of them."
        )
    items = [encode(each, f"{path}/{key}", arrays) for key, each in held.items()]
    if isinstance(value, list | tuple) and not walk.is_named_tuple(value):
        return items if isinstance(value, list) else {"tuple": items}
    keys = (encode(key, f"{path}/key", arrays) for key in held)
    pairs = [list(pair) for pair in zip(keys, items, strict=True)]
    if isinstance(value, OrderedDict):  # a PyTorch module's has one more beside, of versions
        beside = {k: each for k, each in vars(value).items() if type(each) is OrderedDict}
        return {"ordered_dict": [pairs, encode(beside, path, arrays)]}
    if isinstance(value, Mapping):
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    return {"record": [type(value).__module__, type(value).__qualname__, pairs]}


def _encode_array(value: Any, path: str, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.str_):
        return str(value)
    host, note = kind_of(value).to_host(value)
    if note is not None:
        return {kind_of(value).NAME: [_encode_array(host, path, arrays), encode(note, path, {})]}
    if hasattr(value, "device_mesh"):
        raise CheckpointError(
            f"{path!r} is sharded over ranks. Give the Run an object whose state_dict gathers "
            "it, as torch.distributed.checkpoint.state_dict.get_state_dict can."
        )
    if dtype_name(value) not in _DTYPES or getattr(value, "is_sparse", False):
        raise CheckpointError(
            f"{path!r} is sparse or {dtype_name(value)}, which safetensors lacks."
        )
    if isinstance(value, np.generic):
        return {"scalar": [dtype_name(value), encode(value.item(), path, arrays)]}
    while path in arrays:
        path += "'"
    arrays[path] = value
    node = {kind_of(value).NAME: path}
    # A fused optimizer pairs its state with a parameter by place in memory, not by index.
    return node if (axes := memory_order(value)) is None else {"ordered": [node, axes]}


def decode(node: Any, load: Callable[[str, bool], Any]) -> Any:
    """Undo `encode`. `load` is given an array's name, and whether it was a tensor."""
    if isinstance(node, list):
        return [decode(each, load) for each in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind in ("array", "tensor"):
        return load(content, kind == "tensor")
    if kind == "jax":
        adapter = kind_named(kind)  # first, since it teaches NumPy bfloat16
        return adapter.from_host(*decode(content, load))
    return _KINDS[kind](decode(content, load))


def _ordered_dict(pairs: list[Any], attributes: dict[str, Any]) -> Any:
    result: OrderedDict[Any, Any] = OrderedDict(pairs)
    vars(result).update(attributes)
    return result


def _record(module: str, name: str, pairs: list[Any]) -> Any:
    """Return a named tuple or dataclass if the program has that class, or else a tuple or dict.

    Nothing is imported for it, and none of its code runs.
    """
    items, scope = dict(pairs), sys.modules.get(module)
    kind: Any = functools.reduce(
        lambda x, k: getattr(x, "__dict__", {}).get(k), name.split("."), scope
    )
    if all(isinstance(key, int) for key in items) and not dataclasses.is_dataclass(kind):
        known = isinstance(kind, type) and len(getattr(kind, "_fields", "?")) == len(items)
        return tuple.__new__(kind if known and issubclass(kind, tuple) else tuple, items.values())
    if isinstance(kind, type) and getattr(kind, "__dataclass_fields__", {}).keys() == items.keys():
        result: Any = object.__new__(kind)
        for key, value in items.items():
            object.__setattr__(result, key, value)
        return result
    return items


_KINDS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": base64.b64decode,
    "tuple": tuple,
    "dict": dict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "ordered": lambda pair: mutable_kind(pair[0]).in_order(*pair),
    "ordered_dict": lambda pair: _ordered_dict(*pair),
    "module": lambda pair: _ordered_dict(pair[0], {"_metadata": pair[1]}),  # version 1
    "record": lambda parts: _record(*parts),
    "scalar": lambda pair: np.dtype(pair[0]).type(pair[1]),
}
