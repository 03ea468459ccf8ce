"""Hashes of a function's code that leave out its comments, its layout and its place in the file.

`identity.py` calls this for each function of the user's that it reaches, to hash it and to find the
names that it uses.
"""

import ast
import dis
import linecache
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

PYTHON = sys.implementation.cache_tag
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# Defaults and decorators count by their values, and the rest does nothing.
_IGNORED = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_VALUE_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", *_ATTRIBUTE_LOADS}


class Names(NamedTuple):
    """What some code, and the code within it, refers to."""

    globals: set[str]
    assigned: set[str]  # globals and cells, which are thus its own state
    attributes: set[str]
    texts: set[str]
    subscripted: set[str]  # variables and attributes, as in `x["key"]` or `x.get("key")`
    used_whole: set[str]  # those that are used in any other way

    @classmethod
    def empty(cls) -> "Names":
        """Return those of no code."""
        return cls(*(set() for _ in cls._fields))


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _within(constant)


def _takes_key(following: list[dis.Instruction]) -> bool:
    """Tell whether what follows the load of a value takes one fixed key from it."""
    if len(following) < 2:
        return False
    first, second = following
    if first.opname in _ATTRIBUTE_LOADS and first.argval == "get":
        return _is_text(second)
    return _is_text(first) and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]")


def _is_text(step: dis.Instruction) -> bool:
    return step.opcode in dis.hasconst and isinstance(step.argval, str)


def _note_use(names: Names, name: str, following: list[dis.Instruction]) -> None:
    if _takes_key(following):
        names.subscripted.add(name)
    else:
        names.used_whole.add(name)


def names_in(code: types.CodeType) -> Names:
    """Return the names that a function uses."""
    names = Names.empty()
    for each in _within(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for k, step in enumerate(steps):
            if _is_text(step) and _takes_key(steps[k : k + 2]):  # as in `x["data"]["key"]`
                _note_use(names, step.argval, steps[k + 2 : k + 4])
            if step.opname in _VALUE_LOADS:
                _note_use(names, step.argval, steps[k + 1 : k + 3])
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.globals.add(step.argval)
            elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                names.assigned.add(step.argval)
            elif step.opname in _ATTRIBUTE_LOADS:
                names.attributes.add(step.argval)
            elif _is_text(step):
                names.texts.add(step.argval)
    return names


def _constant(value: Any) -> str:
    if isinstance(value, types.CodeType):
        return bytecode_hash(value)
    if isinstance(value, frozenset):  # whose order changes from one process to the next
        return ascii(sorted(map(_constant, value)))
    return ascii(value)


def _argument(code: types.CodeType, step: dis.Instruction) -> Any:
    if step.opcode in dis.hasconst:  # `argval` lacks the names of keywords
        return code.co_consts[step.arg or 0]
    return step.argval


def bytecode_hash(code: types.CodeType) -> str:
    """Hash what runs. It can be compared only within one version of Python."""
    steps = [
        (step.opname, _constant(_argument(code, step)))
        for step in dis.get_instructions(code)
        if step.opname != "NOP"
    ]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return xxhash.xxh3_64_hexdigest(ascii((arguments, steps)).encode())


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _dump(node: Any) -> str:
    """Return a syntax tree as text that is the same in all Pythons, as `ast.dump`'s is not."""
    if isinstance(node, list):
        return f"[{','.join(_dump(each) for each in node if not _is_docstring(each))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [
        f"{name}={_dump(value)}"
        for name, value in ast.iter_fields(node)
        if name not in _IGNORED and value is not None and value != []
    ]
    return f"{type(node).__name__}({','.join(fields)})"


def _first_line(node: _Definition) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])


def _holds(node: _Definition, code: types.CodeType) -> bool:
    """Tell whether `code` was compiled from `node`. One line may have several lambdas."""
    if not isinstance(node, ast.Lambda):
        return node.name == code.co_name
    body = node.body
    start = body.lineno, body.col_offset
    stop = body.end_lineno or 0, body.end_col_offset or 0
    places = [
        ((line, column), (last_line, last_column))
        for line, last_line, column, last_column in code.co_positions()
        if line and last_line and column is not None and last_column
    ]
    return code.co_name == "<lambda>" and any(start <= a and b <= stop for a, b in places)


class Sources:
    """Finds the text of functions, and parses each file once."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[ast.Module, types.CodeType] | None] = {}

    def _parsed(self, function: types.FunctionType) -> tuple[ast.Module, types.CodeType] | None:
        path = function.__code__.co_filename
        if path not in self._files:
            text = "".join(linecache.getlines(path, function.__globals__))
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._files[path] = ast.parse(text), compile(text, path, "exec", 0, True)
            except (SyntaxError, ValueError):
                self._files[path] = None
        return self._files[path]

    def hash(self, function: types.FunctionType) -> str | None:
        """Hash a function's syntax, unless its file is gone, or is no longer what runs."""
        code = function.__code__
        parsed = self._parsed(function)
        if parsed is None:
            return None
        tree, compiled = parsed
        there = [each for each in _within(compiled) if each.co_firstlineno == code.co_firstlineno]
        if bytecode_hash(code) not in map(bytecode_hash, there):
            return None
        found = [
            node
            for node in ast.walk(tree)
            if isinstance(node, _Definition)
            and _first_line(node) == code.co_firstlineno
            and _holds(node, code)
        ]
        if len(found) != 1:
            return None
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return xxhash.xxh3_64_hexdigest(f"{arguments}{_dump(found[0].body)}".encode())
