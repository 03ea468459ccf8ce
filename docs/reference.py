"""Print the API reference, from the docstrings. `make docs` writes it to docs/api.md."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import hpcload
import hpcload.accelerate
import hpcload.lightning
import hpcload.torch
import hpcload.transformers
from hpcload.exchange.relay import StreamProgress
from hpcload.exchange.server.client import Push
from hpcload.exchange.server.rounds import ServerStats
from hpcload.loader.stats import LoaderStats, WorkerStats
from hpcload.run.hyperparameters import Change
from hpcload.store.memory.stored_rows import StoreStats

# Calls hand these out, and users never make them.
RESULTS = Change, LoaderStats, Push, ServerStats, StoreStats, StreamProgress, WorkerStats
NOT_MADE = *RESULTS, hpcload.Store, hpcload.Summary, hpcload.Vote, hpcload.World
# Their methods are the trainers' own, and those libraries describe them.
ADAPTERS = {
    "lightning.Strategy": hpcload.lightning.Strategy,
    "transformers.Trainer": hpcload.transformers.Trainer,
    "accelerate.Accelerator": hpcload.accelerate.Accelerator,
}


def _call(name: str, thing: Any) -> str:
    signature = inspect.signature(thing)
    kept = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return f"{name}{inspect.Signature(kept)}"


def _head(name: str, thing: Any) -> str:
    if isinstance(thing, type) and issubclass(thing, Exception):
        return f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    if dataclasses.is_dataclass(thing):
        return f"{name}: {', '.join(field.name for field in dataclasses.fields(thing))}"
    if hasattr(thing, "_fields"):
        return f"{name}: {', '.join(thing._fields)}"
    return name if thing in NOT_MADE else _call(name, thing)


def _members(owner: type) -> Iterator[tuple[str, str]]:
    for name, raw in vars(owner).items():
        if name.startswith("_") or name in getattr(owner, "_fields", ()):
            continue
        if isinstance(raw, property | functools.cached_property):
            yield f"{owner.__name__}.{name}", inspect.getdoc(raw) or ""
        elif inspect.isroutine(member := getattr(owner, name)):
            yield _call(f"{owner.__name__}.{name}", member), inspect.getdoc(member) or ""


def surface() -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Yield each public name, with the signatures and docstrings of it and its members."""
    things = {name: getattr(hpcload, name) for name in hpcload.__all__}
    things |= {f"torch.{name}": getattr(hpcload.torch, name) for name in hpcload.torch.__all__}
    things |= ADAPTERS
    things = dict(sorted(things.items(), key=lambda item: item[0].endswith("Error")))
    for name, thing in (things | {each.__name__: each for each in RESULTS}).items():
        members = _members(thing) if isinstance(thing, type) and name not in ADAPTERS else ()
        yield name, [(_head(name, thing), inspect.getdoc(thing) or ""), *members]


def page() -> str:
    """Return the reference as Markdown."""
    results = ", ".join(f"`{each.__name__}`" for each in RESULTS)
    parts = [
        "# API reference",
        "`make docs` makes this page from the docstrings. All names are under `hpcload`, but for "
        f"those that calls only return: {results}. Every rank must make a call marked "
        '"Collective", in the same order; if it fails on one rank, it raises on all.',
    ]
    for name, ((head, text), *members) in surface():
        parts += [f"## {name}", *[f"`{head}`"] * (head != name), text]
        parts += [f"**`{call}`**  \n{text}" for call, text in members]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
