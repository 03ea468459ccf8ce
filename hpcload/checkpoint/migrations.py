"""Bring what earlier releases stored up to the present format, one version at a time.

A new version adds one function to each table. No other code looks at a stored version.
"""

from collections.abc import Callable
from typing import Any

VERSION = 3
_SUMMARY = ["hpcload.run.telemetry.metrics", "Summary"]

Fields = dict[str, Any]


def _manifest_from_1(manifest: Fields, name: str) -> Fields:
    return {"sharded": {}} | manifest | {"trees": _trees_from_1(manifest["trees"])}


def _manifest_from_2(manifest: Fields, name: str) -> Fields:
    added = {
        "reason": "asked",
        "resumable": not name.endswith(".final"),
        "abandoned": [],
        "places": {},
        "contents": {},
    }
    return added | manifest | {"trees": _trees_from_2(manifest["trees"])}


def _facts_from_1(facts: Fields) -> Fields:
    return {"finished": False, "pending": []} | facts


def _facts_from_2(facts: Fields) -> Fields:
    # Only the later releases of version 2 wrote the first two.
    added: Fields = {
        "time": 0.0,
        "save_cost": None,
        "reentry": None,
        "set_up": None,
    }
    return added | facts


def _node_from_1(node: Any) -> Any:
    """A module's state dict was a kind of its own. It is an OrderedDict with one attribute."""
    if isinstance(node, list):
        return [_node_from_1(each) for each in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    content = _node_from_1(content)
    if kind != "module":
        return {kind: content}
    pairs, metadata = content
    return {"ordered_dict": [pairs, {"dict": [["_metadata", metadata]]}]}


def _trees_from_1(trees: Fields) -> Fields:
    return {name: _node_from_1(tree) for name, tree in trees.items()}


def _node_from_2(node: Any) -> Any:
    """A `Summary` was a named tuple of five. It is a dataclass, with their total as a sixth."""
    if isinstance(node, list):
        return [_node_from_2(each) for each in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind != "record" or content[:2] != _SUMMARY:
        return {kind: _node_from_2(content)}
    names = ("mean", "min", "max", "count", "weight")
    values = dict(zip(names, (value for _, value in content[2]), strict=True))
    mean = values["mean"]
    values["total"] = mean
    if not isinstance(mean, dict):  # NaN and infinity are stored as dicts
        values["total"] = mean * values["weight"]
    return {kind: [*_SUMMARY, [list(pair) for pair in values.items()]]}


def _trees_from_2(trees: Fields) -> Fields:
    return {name: _node_from_2(tree) for name, tree in trees.items()}


def _layout_from_1(entries: Fields) -> Fields:
    return {"outline": None, "layout": {"trained": {}, "optimizers": {}}} | entries


def _layout_from_2(entries: Fields) -> Fields:
    old = entries["layout"]
    # Which flags the run began with is not known, so all count as switched since.
    flags = {
        "requires_grad": old["trained"],
        "training": dict.fromkeys(old.get("in_eval", ()), False),
        "first_known": False,
    }
    torch = {
        "parameters": list(old["trained"]),
        "optimizers": old["optimizers"],
        "flags": flags,
        "distributed": False,
    }
    layout = {
        "outline": entries["outline"],
        "entry_outlines": {},
        "retyped": [],
        "updated_in_place": [],
        "frameworks": {"torch": torch},
    }
    return {"layout": layout}


_TREES: dict[int, Callable[[Fields], Fields]] = {1: _trees_from_1, 2: _trees_from_2}
_LAYOUTS: dict[int, Callable[[Fields], Fields]] = {1: _layout_from_1, 2: _layout_from_2}
_MANIFESTS: dict[int, Callable[[Fields, str], Fields]] = {1: _manifest_from_1, 2: _manifest_from_2}
_FACTS: dict[int, Callable[[Fields], Fields]] = {1: _facts_from_1, 2: _facts_from_2}


def migrate_manifest(manifest: Fields, name: str) -> Fields:
    """Return the manifest of the folder `name` with all present fields. "version" stays."""
    for version in range(manifest["version"], VERSION):
        manifest = _MANIFESTS[version](manifest, name)
    return manifest


def migrate_facts(facts: Fields, stored_version: int) -> Fields:
    """Return a run's facts, as a checkpoint of `stored_version` has them, with all present keys."""
    for version in range(stored_version, VERSION):
        facts = _FACTS[version](facts)
    return facts


def migrate_trees(trees: Fields, stored_version: int) -> Fields:
    """Return a rank's entries in their present JSON form. Rank 0's migrate with the manifest."""
    for version in range(stored_version, VERSION):
        trees = _TREES[version](trees)
    return trees


def migrate_layout(entries: Fields, stored_version: int) -> Fields:
    """Return the present layout, from the decoded entries "layout" and "outline" that there are."""
    for version in range(stored_version, VERSION):
        entries = _LAYOUTS[version](entries)
    layout: Fields = entries["layout"]
    return layout
