"""Turn nested state into JSON and a flat dict of arrays, and back. Nothing is pickled.

Lists, text, whole and finite numbers, booleans and None stand for themselves. All else is an
object with one key, which names its kind.
"""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpcload.errors import CheckpointError
from hpcload.trees.arrays import (
    dtype_name,
    in_order,
    is_array,
    is_sharded,
    is_tensor,
    memory_order,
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
    if isinstance(value, list | tuple):
        items = [encode(each, f"{path}/{k}", arrays) for k, each in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, f"{path}/key", arrays), encode(each, f"{path}/{key}", arrays)]
            for key, each in value.items()
        ]
        if hasattr(value, "_metadata"):  # the versions of a PyTorch module's layers
            return {"module": [pairs, encode(value._metadata, path, arrays)]}
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    raise CheckpointError(
        f"{path!r} is a {type(value).__name__}, which a checkpoint cannot hold without pickle. "
        "Use arrays, tensors, numbers, text, and dicts, lists and tuples of them."
    )


def _encode_array(value: Any, path: str, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.str_):
        return str(value)
    if is_sharded(value):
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
    node = {"tensor" if is_tensor(value) else "array": path}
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
    content = decode(content, load)
    if kind == "module":
        state = OrderedDict(content[0])
        state._metadata = content[1]  # type: ignore[attr-defined]
        return state
    return _KINDS[kind](content)


_KINDS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": base64.b64decode,
    "tuple": tuple,
    "dict": dict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "ordered": lambda pair: in_order(*pair),
    "scalar": lambda pair: np.dtype(pair[0]).type(pair[1]),
}
