"""Bring what earlier releases stored up to the present format, one version at a time.

A new version adds one function to each table. No other code looks at a stored version.
"""

from collections.abc import Callable
from typing import Any

VERSION = 3

Fields = dict[str, Any]


def _manifest_from_1(manifest: Fields, name: str) -> Fields:
    return {"sharded": {}} | manifest


def _manifest_from_2(manifest: Fields, name: str) -> Fields:
    added = {
        "reason": "asked",
        "resumable": not name.endswith(".final"),
        "abandoned": [],
        "places": {},
        "contents": {},
    }
    return added | manifest


def _facts_from_1(facts: Fields) -> Fields:
    return {"finished": False, "pending": []} | facts


def _facts_from_2(facts: Fields) -> Fields:
    # Only the later releases of version 2 wrote the first three.
    added: Fields = {
        "time": 0.0,
        "save_cost": None,
        "training": [],
        "reentry": None,
        "set_up": None,
    }
    return added | facts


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
