"""Find the random generators that a data set, a transform or a collate function can reach.

`seeding.Generators` calls `own_generators` when it is made, and again after the next batch. *Own*
means other than the global generators of Python, NumPy and PyTorch.
"""

import collections
import functools
import importlib
import itertools
import random
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from hpcload.generators import is_generator
from hpcload.trees import arrays
from hpcload.trees.objects import attributes, package_of

_SCALARS = str, bytes, int, float, type(None), np.generic
_MACHINERY = {"hpcload", "jax", "logging", "mpi4py", "multiprocessing", "numba", "pandas"}
_INSTALLED = "/site-packages/", "/dist-packages/", sysconfig.get_path("stdlib")
_LONG = 256  # a longer container is searched only if a few of its items lead to a generator
_FEW = 16

Named = tuple[str, Any]


def global_generator(package: str) -> Any:
    """Return the object behind the random functions of "random", "numpy" or "torch"."""
    if package == "torch":
        return importlib.import_module("torch").default_generator
    function: Any = random.seed if package == "random" else np.random.random_sample
    return function.__self__


def global_name(value: Any) -> str | None:
    """Return the package whose global generator `value` is."""
    if not is_generator(value):
        return None
    package = package_of(value)
    is_global = package in ("random", "numpy", "torch") and value is global_generator(package)
    if is_global:
        return package
    return None


def _is_programs(namespace: Any) -> bool:
    """Tell whether a module's globals are the program's own, and not an installed library's."""
    if namespace.get("__name__") == "__main__":
        return True
    file = namespace.get("__file__")
    return isinstance(file, str) and not any(folder in file for folder in _INSTALLED)


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*inner)


def _of_function(path: str, function: types.FunctionType) -> Iterator[Named]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    for name, cell in cells:
        yield f"{path}.{name}", attributes(cell).get("cell_contents")
    yield f"{path}.defaults", function.__defaults__
    yield f"{path}.kwdefaults", function.__kwdefaults__
    scope = function.__globals__
    if not _is_programs(scope) or str(function.__module__).partition(".")[0] in _MACHINERY:
        return
    names = _names(function.__code__)
    for name in sorted(names & scope.keys()):
        value = scope[name]
        if not isinstance(value, types.ModuleType):
            yield f"{path}.{name}", value
        elif _is_programs(vars(value)) and value.__name__.partition(".")[0] not in _MACHINERY:
            for inner in sorted(names & vars(value).keys()):
                yield f"{path}.{name}.{inner}", vars(value)[inner]


def _of_class(path: str, kind: type) -> Iterator[Named]:
    if str(kind.__module__).partition(".")[0] in _MACHINERY | {"builtins"}:
        return
    module = sys.modules.get(kind.__module__)
    with_code = module is None or _is_programs(vars(module))
    members = vars(kind) if with_code else attributes(kind)
    for name in sorted(members):
        yield f"{path}.{name}", members[name]
    for place, base in enumerate(kind.__bases__):
        yield f"{path}.base{place}", base


def _of_object(path: str, value: Any) -> Iterator[Named]:
    if isinstance(value, types.FunctionType):
        yield from _of_function(path, value)
    elif isinstance(value, type):
        yield from _of_class(path, value)
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield f"{path}.self", value.__self__
        yield path, getattr(value, "__func__", None)
    elif isinstance(value, staticmethod | classmethod):
        yield path, value.__func__
    elif isinstance(value, property):
        yield path, value.fget
    elif isinstance(value, functools.partial):
        yield path, (value.func, value.args, value.keywords)
    elif not isinstance(value, types.ModuleType) and package_of(value) not in _MACHINERY:
        held = attributes(value)
        yield from ((f"{path}.{name}", held[name]) for name in sorted(held, key=str))
        yield f"{path}.class", type(value)


def _items(path: str, container: Any, few: bool) -> Iterator[Named]:
    if isinstance(container, dict):
        pairs = list(itertools.islice(dict.items(container), _FEW if few else None))
        for place, (key, item) in enumerate(pairs):
            yield f"{path}[{key if isinstance(key, str) else place}]", item
        return
    kind: Any = list if isinstance(container, list) else tuple  # a subclass may load its items
    length = kind.__len__(container)
    step = length // _FEW if few else 1
    for place in range(0, length, step):
        yield f"{path}[{place}]", kind.__getitem__(container, place)


def _length(container: Any) -> int:
    """Return the length of a built-in container, and 0 for anything else."""
    kinds: list[Any] = [list, tuple, dict]
    return next((kind.__len__(container) for kind in kinds if isinstance(container, kind)), 0)


def own_generators(roots: dict[str, Any]) -> dict[str, Any]:
    """Return the generators other than the global ones, named by the shortest way to each.

    The way is the same on every rank, and in a copy that was pickled. It leads through attributes,
    classes, containers, closures, and the global variables that the program's functions name.
    """
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    long: dict[str, Any] = {}
    waiting = collections.deque(roots.items())
    while waiting:
        path, value = waiting.popleft()
        if isinstance(value, _SCALARS) or id(value) in seen or arrays.is_array(value):
            continue
        seen[id(value)] = value
        if is_generator(value) or isinstance(value, np.random.BitGenerator):
            if global_name(value) is None:
                found[path] = value
                for start in [each for each in long if path.startswith(f"{each}[")]:
                    waiting.extend(_items(start, long.pop(start), False))
            continue
        length = _length(value)
        if length > _LONG:
            long[path] = value
        if length:
            waiting.extend(_items(path, value, length > _LONG))
        if type(value) not in (list, tuple, dict):
            waiting.extend(_of_object(path, value))
    return found
