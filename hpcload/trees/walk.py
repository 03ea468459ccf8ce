"""The one walker of nested state: dicts, lists, tuples, named tuples, dataclasses, pytrees."""

import copy
import dataclasses
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

Path = tuple[Any, ...]
Children = Mapping[Any, Any]


def _jax_key(entry: Any) -> Any:
    """Return the attribute name, index or dict key in an entry of one of JAX's key paths."""
    for attribute in "name", "idx", "key":
        if hasattr(entry, attribute):
            return getattr(entry, attribute)
    return entry


def _jax_node(node: Any) -> tuple[Children, Any] | None:
    """Return the children and the structure of a node of a class that is registered with JAX."""
    util = sys.modules.get("jax.tree_util")
    if node is None or isinstance(node, dict | list | tuple) or not hasattr(util, "all_leaves"):
        return None
    assert util is not None
    if util.all_leaves([node]):
        return None
    pairs, structure = util.tree_flatten_with_path(node, lambda each: each is not node)
    return {_jax_key(entry): child for (entry,), child in pairs}, structure


def children(node: Any) -> Children | None:
    """Return what a container holds, by key, place or field. A leaf gives None."""
    found = _jax_node(node)
    if found:
        return found[0]
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(type(node)):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def state_children(node: Any) -> Children | None:
    """As `children`, but also open the containers that a state may have and a batch does not."""
    if isinstance(node, deque):
        return dict(enumerate(node))
    if isinstance(node, SimpleNamespace):
        return vars(node)
    return children(node)


def is_named_tuple(node: Any) -> bool:
    """Tell whether `node` is a tuple with fields."""
    return isinstance(node, tuple) and hasattr(node, "_fields")


def rebuild(node: Any, items: Children) -> Any:
    """Return a new container of the type of `node`, which holds `items`."""
    found = _jax_node(node)
    if found:
        old_children, structure = found
        return structure.unflatten([items[key] for key in old_children])
    if is_named_tuple(node):
        return tuple.__new__(type(node), items.values())
    if isinstance(node, list):
        return list(items.values())
    if isinstance(node, tuple):
        return tuple(items.values())
    if isinstance(node, deque):
        return deque(items.values(), node.maxlen)
    if isinstance(node, SimpleNamespace):
        return update(copy.copy(node), items)
    if isinstance(node, Mapping):
        # A copy keeps the attributes. Those of other classes may mirror or share the contents.
        if type(node) in (OrderedDict, defaultdict, Counter):
            return update(copy.copy(node), items)
        return dict(items)
    duplicate = copy.copy(node)
    for name, value in items.items():
        object.__setattr__(duplicate, name, value)
    return duplicate


def _is_mutable_dataclass(node: Any) -> bool:
    options = getattr(node, "__dataclass_params__", None)
    return options is not None and not options.frozen


def update(node: Any, items: Children) -> Any:
    """Make `node` hold `items`, and return it. One that is immutable is rebuilt if it must be."""
    held = state_children(node) or {}
    changed = {k: each for k, each in items.items() if k not in held or held[k] is not each}
    if not changed and list(held) == list(items):
        return node
    if _jax_node(node):
        return rebuild(node, items)
    if isinstance(node, list):
        node[:] = items.values()
    elif isinstance(node, deque):
        node.clear()
        node.extend(items.values())
    elif isinstance(node, SimpleNamespace):
        update(vars(node), items)
    elif isinstance(node, MutableMapping):
        for key in node.keys() - items.keys():
            del node[key]
        for key, value in changed.items():
            node[key] = value
        if isinstance(node, dict) and list(node) != list(items):
            for key in items:
                node[key] = node.pop(key)
    elif _is_mutable_dataclass(node):
        for name, value in changed.items():
            setattr(node, name, value)
    else:
        return rebuild(node, items)
    return node


def leaves(
    tree: Any, expand: Callable[[Any], Children | None] = children, path: Path = ()
) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with its path. `expand` may open more nodes than `children`, or fewer."""
    items = expand(tree)
    if items is None:
        yield path, tree
    else:
        for key, each in items.items():
            yield from leaves(each, expand, (*path, key))


def map_leaves(
    convert: Callable[[Path, Any], Any],
    tree: Any,
    expand: Callable[[Any], Children | None] = children,
    make: Callable[[Any, Children], Any] = rebuild,
    path: Path = (),
) -> Any:
    """Return the same tree with each leaf converted; with `make=update`, in place."""
    items = expand(tree)
    if items is None:
        return convert(path, tree)
    converted = {
        key: map_leaves(convert, child, expand, make, (*path, key)) for key, child in items.items()
    }
    return make(tree, converted)


def name_of(path: Path) -> Any:
    """Return how users refer to a leaf: by its key at the top, and as "a/b/0" further down."""
    if len(path) == 1:
        return path[0]
    return "/".join(map(str, path))


def fill(tree: Any, values: Children, make: Callable[[Any, Children], Any] = rebuild) -> Any:
    """Return `tree` with the leaves that `values` names replaced."""
    return map_leaves(lambda path, leaf: values.get(name_of(path), leaf), tree, make=make)
