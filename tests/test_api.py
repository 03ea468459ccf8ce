"""What users have written against keeps working: lines of stored/api.txt may only be added to."""

from pathlib import Path

from docs import reference

ROOT = Path(__file__).parents[1]


def test_the_public_names_and_signatures_are_as_pinned():
    now = [head for _, entries in reference.surface() for head, _ in entries]
    assert now == (ROOT / "tests/stored/api.txt").read_text().splitlines()


def test_the_reference_is_complete_and_current():
    assert all(text for _, entries in reference.surface() for _, text in entries)
    assert reference.page() + "\n" == (ROOT / "docs/api.md").read_text(), "run `make docs`"
