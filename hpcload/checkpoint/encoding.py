"""Turn nested state into JSON and a flat dict of arrays, and back. Nothing is pickled.

Lists, text, whole and finite numbers, booleans and None stand for themselves. All else is an
object with one key, which names its kind.
"""

import base64
import enum
import functools
import json
import math
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from hpcload.checkpoint import classes
from hpcload.checkpoint.stored import DTYPES, Stored
from hpcload.errors import ArgumentTypeError, CheckpointError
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
from hpcload.trees.numpy_arrays import dtype_named
from hpcload.trees.pieces import Sharded

Load = Callable[[str, str], Stored]
_FACTORIES = bool, int, float, str, list, tuple, set, dict, deque, Counter, OrderedDict
FACTORIES = {each.__name__: each for each in _FACTORIES}  # that a defaultdict keeps
_PATHS = {kind.__name__: kind for kind in (pathlib.PosixPath, pathlib.PurePosixPath)}


class Arrays:
    """The arrays of a state, named after their paths. Tied ones have the name of the first."""

    def __init__(self) -> None:
        self.by_name: dict[str, Any] = {}
        self.used: list[str] = []  # a name for each time that an array was met
        self._names: dict[Hashable, str] = {}

    def add(self, path: str, value: Any) -> str:
        """Return the name of an array."""
        if isinstance(value, Sharded):
            tie = value.identity
        else:
            tie = mutable_kind(value).identity(value)
        while path in self.by_name:
            path += "'"
        name = path
        if tie is not None:
            name = self._names.setdefault(tie, path)
        self.by_name.setdefault(name, value)
        self.used.append(name)
        return name


class LostFactory:
    """Stands in for the factory of a defaultdict, where that was code of the program's."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __call__(self) -> NoReturn:
        raise KeyError(
            f"{self._path!r} is a defaultdict whose factory no checkpoint can hold. Put it in the "
            f"state before making the Run, or use one of {', '.join(FACTORIES)}."
        )


def _unsaveable(path: str, problem: str) -> CheckpointError:
    return CheckpointError(
        f"{path!r} {problem}, which a checkpoint cannot hold without pickle. Use arrays, numbers, "
        "text, and dicts, lists, tuples, sets and dataclasses of them."
    )


def encode(value: Any, path: str, arrays: Arrays) -> Any:
    """Return the JSON form of `value`, and add its arrays to `arrays`.

    Raises `CheckpointError`, with the path, for what cannot be saved.
    """
    if isinstance(value, np.generic):
        return _encode_scalar(value, path, arrays)
    if is_array(value) or isinstance(value, Sharded):
        return _encode_array(value, path, arrays)
    if isinstance(value, enum.Enum):
        return {"enum": [*classes.name_of(type(value)), encode(value.value, path, arrays)]}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        if math.isfinite(value):
            return value
        return {"float": repr(value)}
    held = walk.state_children(value)
    if held is None:
        return _encode_leaf(value, path, arrays)
    return _encode_container(value, held, path, arrays)


def _encode_leaf(value: Any, path: str, arrays: Arrays) -> Any:
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, bytearray):
        return {"bytearray": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"complex": [repr(value.real), repr(value.imag)]}
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if type(value) in _PATHS.values():
        return {"path": [type(value).__name__, str(value)]}
    if isinstance(value, set | frozenset):
        # The order of a set depends on the process, and equal ones must be equal on all ranks.
        members = sorted((encode(each, f"{path}/member", arrays) for each in value), key=json.dumps)
        if isinstance(value, set):
            return {"set": members}
        return {"frozenset": members}
    raise _unsaveable(path, f"is a {type(value).__name__}")


def _encode_container(value: Any, held: walk.Children, path: str, arrays: Arrays) -> Any:
    items = [encode(each, f"{path}/{key}", arrays) for key, each in held.items()]
    if isinstance(value, list):
        return items
    if isinstance(value, tuple) and not walk.is_named_tuple(value):
        return {"tuple": items}
    if isinstance(value, deque):
        return {"deque": [items, value.maxlen]}
    keys = (encode(key, f"{path}/key", arrays) for key in held)
    pairs = [list(pair) for pair in zip(keys, items, strict=True)]
    if isinstance(value, OrderedDict):  # a model's state dict has `_metadata` as an attribute
        attributes = {k: each for k, each in vars(value).items() if type(each) is OrderedDict}
        return {"ordered_dict": [pairs, encode(attributes, path, arrays)]}
    if isinstance(value, defaultdict) and value.default_factory:
        names = (name for name, known in FACTORIES.items() if known is value.default_factory)
        return {"default_dict": [pairs, next(names, None), path]}
    if isinstance(value, Counter):
        return {"counter": pairs}
    if isinstance(value, Mapping):
        return {"dict": pairs}
    if isinstance(value, SimpleNamespace):
        return {"namespace": pairs}
    return {"record": [*classes.name_of(type(value)), pairs]}


def _encode_scalar(value: np.generic, path: str, arrays: Arrays) -> Any:
    if isinstance(value, np.str_):
        return str(value)
    if dtype_name(value) in DTYPES.values():
        return {"scalar": [dtype_name(value), encode(value.item(), path, arrays)]}
    parts = mutable_kind(value).take_apart(np.asarray(value))
    parts["bytes"] = parts["bytes"].tobytes()
    return {"element": encode(parts, path, arrays)}


def _encode_array(value: Any, path: str, arrays: Arrays) -> Any:
    pieces = sharded(value)
    if pieces is None:
        host, note = kind_of(value).to_host(value)
        node = _encode_host_array(host, path, arrays)
    elif pieces.dtype in DTYPES.values():
        note = pieces.note
        node = {pieces.kind: arrays.add(path, pieces)}
    else:
        raise CheckpointError(f"{path!r} is {pieces.dtype}, which cannot be saved in pieces.")
    if note is None:
        return node
    return {kind_of(value).NAME: [node, encode(note, path, arrays)]}


def _encode_host_array(host: Any, path: str, arrays: Arrays) -> Any:
    kind = mutable_kind(host)
    node: Any
    if dtype_name(host) in DTYPES.values() and not kind.structure(host):
        node = {kind.NAME: arrays.add(path, host)}
        # A fused optimizer pairs its state with a parameter by place in memory, not by index.
        axes = memory_order(host)
        if axes is not None:
            node = {"ordered": [node, axes]}
        device = kind.device_of(host).partition(":")[0]  # the number differs between ranks
        if device != "cpu":
            node = {"device": [node, device]}
    else:
        try:
            parts = kind.take_apart(host)
        except ArgumentTypeError as error:
            raise _unsaveable(path, str(error)) from None
        node = {"composite": [kind.NAME, encode(parts, path, arrays)]}
    role = kind.training_role(host)
    if role is None:
        return node
    return {"variable": [node, role]}


def decode(
    node: Any, load: Load, lazy: bool = False, known: classes.Known = MappingProxyType({})
) -> Any:
    """Undo `encode`. `load` is given an array's name and kind.

    `lazy` is for a restore: plain arrays are not read yet, and variables are trainable again.
    """
    if isinstance(node, list):
        return [decode(each, load, lazy, known) for each in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind in _KINDS:
        return _KINDS[kind](decode(content, load, lazy, known))
    if kind == "record":
        module, name, pairs = decode(content, load, lazy, known)
        return classes.make_record(classes.find(module, name, known), dict(pairs))
    if kind == "enum":
        module, name, value = decode(content, load, False, known)
        return classes.make_member(classes.find(module, name, known), value)
    return _decode_array(kind, content, load, lazy)


def _decode_array(kind: str, content: Any, load: Load, lazy: bool) -> Any:
    def alone(name: str, library: str) -> Stored:
        return load(name, library).alone()

    if kind == "composite":
        library, parts = decode(content, alone)
        return kind_named(library).put_together(parts)
    if kind == "variable":
        array, role = decode(content, load, lazy)
        if isinstance(array, Stored):
            array.conversions.append(lambda whole: mutable_kind(whole).with_role(whole, role))
        elif lazy:
            array = mutable_kind(array).with_role(array, role)
        return array
    if isinstance(content, str):
        stored = load(content, kind)
    else:
        stored, note = decode(content, load, True)
        if kind == "ordered":
            stored.conversions.append(lambda array: mutable_kind(array).in_order(array, note))
        elif kind == "device":
            stored.device = note
        elif not isinstance(stored, Stored):
            return kind_named(kind).from_host(stored, note)
        else:
            stored.conversions.append(functools.partial(kind_named(kind).from_host, note=note))
            if "dtype" not in note:  # random keys, whose shape is not that of their numbers
                return stored.alone().whole()
            stored.dtype = note["dtype"]
    if lazy:
        return stored
    return stored.whole()


def _ordered_dict(pairs: list[Any], attributes: dict[str, Any]) -> Any:
    result: OrderedDict[Any, Any] = OrderedDict(pairs)
    vars(result).update(attributes)
    return result


def _default_dict(pairs: list[Any], factory: str | None, path: str) -> Any:
    if factory:
        return defaultdict(FACTORIES[factory], pairs)
    return defaultdict(LostFactory(path), pairs)


def _element(parts: dict[str, Any]) -> Any:
    parts["bytes"] = bytearray(parts["bytes"])
    return kind_named("array").put_together(parts)[()]


_KINDS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": lambda pair: complex(*map(float, pair)),
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "range": lambda parts: range(*parts),
    "path": lambda pair: _PATHS[pair[0]](pair[1]),
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": lambda pair: deque(*pair),
    "dict": dict,
    "counter": lambda pairs: Counter(dict(pairs)),
    "default_dict": lambda parts: _default_dict(*parts),
    "ordered_dict": lambda pair: _ordered_dict(*pair),
    "namespace": lambda pairs: SimpleNamespace(**dict(pairs)),
    "scalar": lambda pair: dtype_named(pair[0]).type(pair[1]),
    "element": _element,
}
