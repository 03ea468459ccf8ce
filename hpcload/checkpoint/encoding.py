"""Turn nested state into JSON and a flat dict of arrays, and back. Nothing is pickled.

Lists, text, whole and finite numbers, booleans and None stand for themselves. All else is an
object with one key, which names its kind.
"""

import base64
import dataclasses
import functools
import math
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn

import numpy as np

from hpcload.checkpoint.stored import DTYPES, Stored
from hpcload.errors import CheckpointError
from hpcload.trees import walk
from hpcload.trees.arrays import (
    dtype_name,
    is_array,
    kind_named,
    kind_of,
    memory_order,
    mutable_kind,
    sharded,
)
from hpcload.trees.pieces import Sharded

_FACTORIES = {k.__name__: k for k in (bool, int, float, str, list, dict, Counter, OrderedDict)}


class Arrays:
    """The arrays of a state, named after their paths. Tied ones have the name of the first."""

    def __init__(self) -> None:
        self.by_name: dict[str, Any] = {}
        self.used: list[str] = []  # a name for each time that an array was met
        self._names: dict[Hashable, str] = {}

    def add(self, path: str, value: Any) -> str:
        """Return the name of an array."""
        tie = value.identity if isinstance(value, Sharded) else mutable_kind(value).identity(value)
        while path in self.by_name:
            path += "'"
        name = path if tie is None else self._names.setdefault(tie, path)
        self.by_name.setdefault(name, value)
        self.used.append(name)
        return name


def encode(value: Any, path: str, arrays: Arrays) -> Any:
    """Return the JSON form of `value`, and add its arrays to `arrays`."""
    if is_array(value) or isinstance(value, np.generic | Sharded):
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
    if isinstance(value, defaultdict) and (factory := value.default_factory):
        name = next((k for k, known in _FACTORIES.items() if known is factory), None)
        return {"default_dict": [pairs, name, path]}
    if isinstance(value, Mapping):
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    return {"record": [type(value).__module__, type(value).__qualname__, pairs]}


def _encode_array(value: Any, path: str, arrays: Arrays) -> Any:
    if isinstance(value, np.str_):
        return str(value)
    pieces = sharded(value)
    host, note = (pieces, pieces.note) if pieces else kind_of(value).to_host(value)
    if dtype_name(host) not in DTYPES.values() or getattr(host, "is_sparse", False):
        raise CheckpointError(f"{path!r} is sparse or {dtype_name(host)}, which safetensors lacks.")
    if isinstance(value, np.generic):
        return {"scalar": [dtype_name(value), encode(value.item(), path, arrays)]}
    node: Any = {pieces.kind if pieces else kind_of(host).NAME: arrays.add(path, host)}
    # A fused optimizer pairs its state with a parameter by place in memory, not by index.
    if not pieces and (axes := memory_order(host)) is not None:
        node = {"ordered": [node, axes]}
    return node if note is None else {kind_of(value).NAME: [node, encode(note, path, arrays)]}


def decode(node: Any, load: Callable[[str, str], Stored], lazy: bool = False) -> Any:
    """Undo `encode`. `load` is given an array's name and kind. If `lazy`, arrays are not read."""
    if isinstance(node, list):
        return [decode(each, load, lazy) for each in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind in _KINDS:
        return _KINDS[kind](decode(content, load, lazy))
    if kind in ("array", "tensor"):
        stored = load(content, kind)
    else:
        stored, note = decode(content, load, True)
        if kind == "ordered":
            stored.then.append(lambda array: mutable_kind(array).in_order(array, note))
        else:
            stored.then.append(functools.partial(kind_named(kind).from_host, note=note))
            if "dtype" not in note:  # random keys, whose shape is not that of their numbers
                return stored.whole()
            stored.dtype = note["dtype"]
    return stored if lazy else stored.whole()


def _ordered_dict(pairs: list[Any], attributes: dict[str, Any]) -> Any:
    result: OrderedDict[Any, Any] = OrderedDict(pairs)
    vars(result).update(attributes)
    return result


def _lost_factory(path: str) -> NoReturn:
    raise KeyError(
        f"{path!r} is a defaultdict whose factory no checkpoint can hold. Put it in the state "
        f"before making the Run, or use one of {', '.join(_FACTORIES)}."
    )


def _default_dict(pairs: list[Any], factory: str | None, path: str) -> Any:
    return defaultdict(_FACTORIES.get(factory or "", functools.partial(_lost_factory, path)), pairs)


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
    "default_dict": lambda parts: _default_dict(*parts),
    "ordered_dict": lambda pair: _ordered_dict(*pair),
    "module": lambda pair: _ordered_dict(pair[0], {"_metadata": pair[1]}),  # version 1
    "record": lambda parts: _record(*parts),
    "scalar": lambda pair: np.dtype(pair[0]).type(pair[1]),
}
