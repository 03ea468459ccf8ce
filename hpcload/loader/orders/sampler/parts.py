"""Find the objects in which a user's sampler keeps its state.

`SamplerState` walks the sampler with `Parts` as it is made. It sorts what it finds into holders of
attributes, containers that are refilled in place, and savers, which have a `state_dict`.
"""

import enum
import functools
import io
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from hpcload.generators import global_generators
from hpcload.loader.orders.sampler.value_images import COLLECTIONS, is_mutable_array, is_random
from hpcload.trees import arrays
from hpcload.trees.objects import attributes

SCALARS = type(None), bool, int, float, str, bytes, range, np.generic
_DATA_NAMES = "data_source", "dataset"  # as PyTorch's samplers call the data set
_DATA_BYTES = 64 << 20  # a table of more than this is data too, and not worth a copy
_LIBRARIES = sys.stdlib_module_names | {"hpcload", "jax", "mpi4py", "numpy", "torch"}


def has_state_dict(value: Any) -> bool:
    """Tell whether an object saves itself."""
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_users(kind: type) -> bool:
    """Tell whether a class is of the program, and not of a library that is known here."""
    return str(kind.__module__).partition(".")[0] not in _LIBRARIES


def _lineage(value: Any) -> set[str]:
    return {f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__}


def is_of_the_job(value: Any) -> bool:
    """Tell whether `value` is such as a model, a loader or a Run, which every job makes anew."""
    ours = type(value).__module__.startswith("hpcload.")
    return ours or "torch.nn.modules.module.Module" in _lineage(value)


def _is_sampler_or_helper(value: Any) -> bool:
    """Tell it from data sets, models and the machinery of libraries, such as loggers."""
    kind = type(value)
    if _lineage(value) & {"torch.utils.data.sampler.Sampler", "argparse.Namespace"}:
        return True
    if is_of_the_job(value) or hasattr(kind, "__getitem__"):
        return False
    return is_users(kind) or kind is types.SimpleNamespace


def _is_data(value: Any) -> bool:
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        return True
    return arrays.is_array(value) and value.ndim > 1 and value.nbytes > _DATA_BYTES


class Parts:
    """All that `sampler` reaches now, but for `data`. Each part is named by the way to it."""

    def __init__(self, sampler: Any, data: Any) -> None:
        self.known: dict[str, Any] = {}  # every object, even if nothing of it is saved
        self.holders: dict[str, Any] = {}  # of attributes
        self.containers: dict[str, Any] = {}  # with arrays and generators: all changed in place
        self.savers: dict[str, Any] = {}  # with a `state_dict`
        self.iterators: list[str] = []
        self._seen: set[int] = set()
        self._classes: set[type] = set()
        self._left_out = {id(each) for each in (data, *global_generators().values())}
        self._left_out.discard(id(sampler))
        self._visit("sampler", sampler)

    def _know(self, name: str, value: Any) -> bool:
        """Name an object, and return whether it is new."""
        if isinstance(value, SCALARS) and not isinstance(value, enum.Enum):
            return False
        if id(value) in self._seen:
            return False
        self._seen.add(id(value))
        self.known[name] = value
        return True

    def _visit(self, name: str, value: Any) -> None:
        if type(value) in (tuple, frozenset):
            self._visit_items(name, value)  # Python may share equal ones, so they get no name
        elif isinstance(value, enum.Enum):
            for member in type(value):
                self._know(f"{name}:{member.name}", member)
        elif self._know(name, value) and id(value) not in self._left_out and not _is_data(value):
            self._visit_object(name, value)

    def _visit_object(self, name: str, value: Any) -> None:
        if type(value) not in COLLECTIONS and (is_random(value) or is_mutable_array(value)):
            self.containers[name] = value
        elif isinstance(value, types.FunctionType):
            self._visit_closure(name, value)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._visit(f"{name}.__self__", value.__self__)
        elif isinstance(value, functools.partial):
            self._visit(f"{name}.args", (value.func, *value.args, *value.keywords.values()))
        elif isinstance(value, (*COLLECTIONS, tuple)):
            if isinstance(value, COLLECTIONS):
                self.containers[name] = value
            self._visit_items(name, value)
            if is_users(type(value)):
                self._visit_holder(name, value)
        elif isinstance(value, type):
            return
        elif _is_sampler_or_helper(value) or (name == "sampler" and is_users(type(value))):
            self._visit_holder(name, value)
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append(name)

    def _visit_items(self, name: str, container: Any) -> None:
        items = container.values() if isinstance(container, dict) else container
        kinds = set(map(type, items))
        if kinds == {tuple}:  # as in a long list of (path, label)
            kinds = set(map(type, itertools.chain.from_iterable(items)))
        if all(issubclass(kind, SCALARS) for kind in kinds):
            return
        if isinstance(container, dict):
            for place, (key, item) in enumerate(container.items()):
                label = repr(key) if isinstance(key, SCALARS) else f"#{place}"
                self._visit(f"{name}[{label}]", item)
        elif not isinstance(container, set | frozenset):
            for place, item in enumerate(container):
                self._visit(f"{name}[{place}]", item)

    def _visit_holder(self, name: str, holder: Any) -> None:
        self.holders[name] = holder
        if has_state_dict(holder):
            self.savers[name] = holder
            return
        for key, value in attributes(holder).items():
            if key in _DATA_NAMES:
                self._know(f"{name}.{key}", value)
            else:
                self._visit(f"{name}.{key}", value)
        for kind in filter(is_users, type(holder).__mro__):
            self._visit_class(f"{name}.<{kind.__name__}>", kind)

    def _visit_class(self, name: str, kind: type) -> None:
        if kind in self._classes:
            return
        self._classes.add(kind)
        self.holders[name] = kind
        for key, value in attributes(kind).items():
            self._visit(f"{name}.{key}", value)
        for key, value in vars(kind).items():
            if isinstance(value, types.FunctionType):
                self._visit_closure(f"{name}.{key}", value)

    def _visit_closure(self, name: str, function: types.FunctionType) -> None:
        for place, cell in enumerate(function.__closure__ or ()):
            if self._know(f"{name}.__closure__[{place}]", cell):
                self._visit_holder(f"{name}.__closure__[{place}]", cell)
        self._visit(f"{name}.__defaults__", function.__defaults__)
