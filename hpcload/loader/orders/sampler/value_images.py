"""Images: copies of plain values that compare with `==`, and that JSON can hold once `packed`.

An image is None, a bool, an int or a str, or else a tuple that begins with its kind.

`SamplerState` makes images of a sampler's attributes, and `UserOrder` stores them in the loader's
state, with no pickle.
"""

import base64
import collections
import random
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcload.errors import ArgumentError
from hpcload.generators import is_generator, plain_state, set_plain_state
from hpcload.trees import arrays

Image = Any
COLLECTIONS = list, set, collections.deque, dict
_SIMPLE = {type(None), bool, int, str}
_SEQUENCES = {each.__name__: each for each in (list, tuple, set, frozenset)}
_MAPPINGS = {each.__name__: each for each in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = {each.__name__: each for each in (int, float, list, set, dict)}
_BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"
_FEW = 16  # numbers, which are not worth an array
_DEEPEST = 32  # which a container that holds itself reaches


class Live:
    """Stands in an image for an object that has none, and so lasts only as long as the process."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Live) and other.value is self.value


def find_live(image: Image) -> Live | None:
    """Return an object that keeps `image` from being stored."""
    if isinstance(image, tuple):
        return next(filter(None, map(find_live, image)), None)
    return image if isinstance(image, Live) else None


def is_random(value: Any) -> bool:
    """Tell whether `value` is a random number generator with a state."""
    return is_generator(value) or type(value) in (random.Random, np.random.RandomState)


def is_plain_array(value: Any) -> bool:
    """Tell whether `value` is an array that its bytes describe."""
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and value.dtype.kind in "biufcSUmM"
    if not arrays.is_array(value) or getattr(value, "is_sparse", False):
        return False
    return not arrays.is_sharded(value)


def is_mutable_array(value: Any) -> bool:
    """Tell whether `value` is a plain array that can be changed in place, as JAX's cannot."""
    return is_plain_array(value) and hasattr(arrays.kind_of(value), "empty")


def _array_image(value: Any) -> Image:
    kind = arrays.kind_of(value)
    host, note = kind.to_host(value)
    dtype = arrays.dtype_name(host)
    if isinstance(host, np.ndarray) and host.dtype.kind in "SU":
        dtype = host.dtype.str[1:]
    device = getattr(getattr(host, "device", None), "type", "cpu")
    libraries = kind.NAME, arrays.kind_of(host).NAME
    data = arrays.bits(host).tobytes()
    return "array", libraries, Images({}).of(note), dtype, tuple(host.shape), device, data


def _array(image: Image) -> Any:
    _, (library, host_library), note, dtype, shape, device, data = image
    host = arrays.kind_named(host_library).empty(shape, dtype)
    arrays.bits(host)[:] = np.frombuffer(data, np.uint8)
    if device != "cpu":
        host = host.to(device)
    return arrays.kind_named(library).from_host(host, Images({}).build(note))


def _numbers(items: list[Any], kind: type) -> Image | None:
    """Return the image of many numbers of one type, if an array holds them exactly."""
    if kind not in (int, float) and not issubclass(kind, np.number):
        return None
    try:
        values: Any = np.array(items, kind)
    except OverflowError:
        return None
    if kind is int and values.min() >= 0:
        values = values.astype(np.min_scalar_type(values.max()))
    return "numbers", kind in (int, float), values.dtype.name, values.tobytes()


def _random_kind(value: Any) -> str:
    if isinstance(value, np.random.Generator):
        return type(value.bit_generator).__name__
    if hasattr(value, "manual_seed"):
        return str(value.device.type)
    return type(value).__name__


def _new_random(kind: str) -> Any:
    if kind in _BIT_GENERATORS:
        return np.random.Generator(getattr(np.random, kind)())
    if kind == "Random":
        return random.Random()
    if kind == "RandomState":
        return np.random.RandomState()
    return sys.modules["torch"].Generator(kind)


class Images:
    """Makes images, and values from them. The objects in `known` appear by their names alone."""

    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known = known
        self._names = {id(value): name for name, value in known.items()}

    def of(self, value: Any, depth: int = 0) -> Image:
        """Return the image of any value."""
        kind = type(value)
        if kind in _SIMPLE:
            return value
        if id(value) in self._names:
            return "known", self._names[id(value)]
        if kind is float:
            return "float", repr(value)
        if kind is bytes:
            return "bytes", value
        if kind is range:
            return "range", value.start, value.stop, value.step
        if isinstance(value, np.generic) and is_plain_array(np.asarray(value)):
            return "scalar", _array_image(np.asarray(value))
        if depth > _DEEPEST:
            return Live(value)
        if kind in _SEQUENCES.values() or kind in _MAPPINGS.values():
            return kind.__name__, self.contents(value, depth)
        if kind is collections.deque:
            return "deque", self.contents(value, depth), value.maxlen
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return "defaultdict", self.contents(value, depth), value.default_factory.__name__
        if is_plain_array(value) or is_random(value):
            return self.contents(value, depth)
        return Live(value)

    def contents(self, value: Any, depth: int = 0) -> Image:
        """Return the image of what an array, a generator or a container holds."""
        if isinstance(value, dict):
            return "pairs", self._items([*value], depth), self._items([*value.values()], depth)
        if isinstance(value, set | frozenset):
            # The order of a set of strings differs from process to process.
            return self._items(sorted(value, key=repr), depth)
        if isinstance(value, list | tuple | collections.deque):
            return self._items(list(value), depth)
        if is_random(value):
            return "random", _random_kind(value), self.of(plain_state(value))
        return _array_image(value)

    def _items(self, items: list[Any], depth: int) -> Image:
        kinds = set(map(type, items))
        if len(items) > _FEW and len(kinds) == 1:
            image = _numbers(items, *kinds)
            if image:
                return image
            if kinds == {tuple} and len(set(map(len, items))) == 1 and items[0]:
                columns = [[row[k] for row in items] for k in range(len(items[0]))]
                return "rows", *[self._items(column, depth + 1) for column in columns]
        if kinds <= _SIMPLE:
            return "items", *items
        return "items", *[self.of(item, depth + 1) for item in items]

    def build(self, image: Image) -> Any:
        """Undo `of`. Raises ArgumentError if the image names an object that is not known."""
        match image:
            case Live():
                return image.value
            case "known", name:
                if name not in self._known:
                    raise misfit(name)
                return self._known[name]
            case "float", text:
                return float(text)
            case "bytes", data:
                return data
            case "range", *bounds:
                return range(*bounds)
            case "scalar", array:
                return _array(array)[()]
            case "array", *_:
                return _array(image)
            case "random", kind, state:
                generator = _new_random(kind)
                set_plain_state(generator, self.build(state))
                return generator
            case "items", *items:
                return [self.build(item) for item in items]
            case "numbers", builtin, dtype, data:
                values = np.frombuffer(data, dtype)
                return values.tolist() if builtin else list(values)
            case "rows", *columns:
                return list(zip(*map(self.build, columns), strict=True))
            case "pairs", keys, items:
                return dict(zip(self.build(keys), self.build(items), strict=True))
            case "deque", items, most:
                return collections.deque(self.build(items), most)
            case "defaultdict", pairs, factory:
                return collections.defaultdict(_FACTORIES[factory], self.build(pairs))
            case kind, contents:
                return (_SEQUENCES | _MAPPINGS)[kind](self.build(contents))
        return image

    def fill(self, name: str, target: Any, contents: Image) -> None:
        """Undo `contents`, in place. Raises ArgumentError if `target` cannot hold them."""
        if not fits(target, contents):
            raise misfit(name)
        if is_random(target):
            set_plain_state(target, self.build(contents[2]))
            return
        new = self.build(contents)
        if arrays.is_array(target):
            arrays.restore(target, new)
            return
        target.clear()
        if isinstance(target, dict | set):
            target.update(new)
        else:
            target.extend(new)


def fits(target: Any, contents: Image) -> bool:
    """Tell whether `target` can be filled with `contents`."""
    match contents:
        case "random", kind, _:
            return is_random(target) and bool(kind == _random_kind(target))
        case "array", *_:
            return is_mutable_array(target) and bool(contents[:5] == _array_image(target)[:5])
        case "pairs", *_:
            return isinstance(target, dict)
    return isinstance(target, list | set | collections.deque)


def misfit(name: str) -> ArgumentError:
    """Return the error for a saved part that this program's sampler has no place for."""
    return ArgumentError(
        f"The loader's state holds {name}, which this sampler lacks, or has in another type or "
        "shape. Make the sampler as the job that saved did."
    )


def packed(image: Image) -> Any:
    """Return an image that holds no `Live` in a form for JSON."""
    if isinstance(image, tuple):
        return [packed(each) for each in image]
    if isinstance(image, bytes):
        return {"zlib": base64.b64encode(zlib.compress(image, 1)).decode()}
    return image


def unpacked(stored: Any) -> Image:
    """Undo `packed`."""
    if isinstance(stored, list):
        return tuple(map(unpacked, stored))
    if isinstance(stored, dict):
        return zlib.decompress(base64.b64decode(stored["zlib"]))
    return stored
