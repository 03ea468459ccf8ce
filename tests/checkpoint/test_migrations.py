import shutil
from pathlib import Path

import pytest

from hpcload import Summary
from hpcload.checkpoint import encoding, folders
from hpcload.checkpoint.format import Checkpoint
from hpcload.checkpoint.migrations import migrate_facts, migrate_trees
from hpcload.checkpoint.retention import Reason, record_of

STORED = Path(__file__).parents[1] / "stored"


def newest(version):
    return folders.newest_first(STORED / f"version-{version}")[0]


@pytest.mark.parametrize("version", [1, 2])
def test_old_facts_get_every_key(version):
    trees, load = Checkpoint(newest(version)).reader()
    facts = migrate_facts(encoding.decode(trees["run"], load), version)
    assert facts.pop("monitor")["length"] == (156 if version == 1 else 0)
    assert facts == {
        "step": 3,
        "time": 0.0,
        "save_cost": None,
        "finished": False,
        "changes": [[1, 1, "lr", 0.5, "rank 1"]] if version == 1 else [],
        "pending": [],
        "reentry": None,
        "set_up": None,
    }


def test_what_was_stored_wins_over_the_defaults():
    stored = {"time": 5.0, "save_cost": 0.1, "finished": True}
    assert migrate_facts(stored, 2).items() >= stored.items()


@pytest.mark.parametrize("version", [1, 2])
def test_old_checkpoints_count_as_asked_for_and_resumable(version):
    record = record_of(Checkpoint(newest(version)))
    assert (record.step, record.reason, record.resumable) == (3, Reason.ASKED, True)


def test_a_final_folder_of_version_2_is_listed_but_not_resumable(tmp_path):
    final = shutil.copytree(newest(2), tmp_path / "checkpoints/000007-step-3.final")
    assert folders.newest_first(tmp_path) == [final]
    assert not Checkpoint(final).resumable


def test_a_summary_of_version_2_gains_its_total():
    pairs = [[0, 1.5], [1, 1.0], [2, 2.0], [3, 2], [4, 4.0]]
    old = [{"record": ["hpcload.run.telemetry.metrics", "Summary", pairs]}]
    tree = migrate_trees({"state/best": old}, 2)["state/best"]
    assert encoding.decode(tree, None) == [Summary(1.5, 1, 2, 2, 4, 6)]
