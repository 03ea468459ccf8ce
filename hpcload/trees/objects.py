"""Read the attributes of objects that are not containers, without running their properties."""

import contextlib
import types
from typing import Any


def attributes(holder: Any) -> dict[str, Any]:
    """Return what an object, a class or a closure's cell holds, by name."""
    if isinstance(holder, type):
        return {
            name: value
            for name, value in vars(holder).items()
            if not name.startswith(("__", "_abc_")) and not hasattr(value, "__get__")
        }
    found = dict(getattr(holder, "__dict__", {}))
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # it is empty
            found["cell_contents"] = holder.cell_contents
    for kind in type(holder).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(holder, name):
                    found[name] = getattr(holder, name)
    return found


def package_of(value: Any) -> str:
    """Return the top-level package in which the class of `value` is defined."""
    return str(type(value).__module__).partition(".")[0]
