"""Put our functions in the place of a library's, whenever the program imports it."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

# These keep the originals: tempfile's names, for one, must not repeat.
_LEFT_ALONE = sys.stdlib_module_names | {"hpcload", "jax", "numpy"}


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action
        self._is_asking = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            self._action()

        loader.exec_module = execute_and_act
        return spec


def after_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` once the module `name` has been imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


def replace(module: ModuleType, new: Mapping[str, Any]) -> None:
    """Set names of `module`, also where other modules have imported them already."""
    originals = [getattr(module, name) for name in new]
    by_identity = dict(zip(map(id, originals), new.values(), strict=True))
    vars(module).update(new)
    for name, other in list(sys.modules.items()):
        if name.partition(".")[0] in _LEFT_ALONE or not isinstance(other, ModuleType):
            continue
        names = vars(other)
        names.update({k: by_identity[id(x)] for k, x in names.items() if id(x) in by_identity})


def disguise(function: Any, module: ModuleType, name: str) -> None:
    """Have `function` pickled as that method of a module's global generator, and lead to that."""
    function.__self__ = getattr(module, name).__self__
    function.__module__ = module.__name__
    function.__name__ = name
    function.__qualname__ = name


class StandIn(type):
    """Metaclass of a subclass that replaces its base. The base's instances still match it."""

    def __instancecheck__(cls, value: object) -> bool:
        if isinstance(cls.__base__, StandIn):  # a class of the program's
            return super().__instancecheck__(value)
        return isinstance(value, cls.__mro__[1])
