import os

import pytest

from hpcload.comm import limits

MIB = 1 << 20


@pytest.mark.parametrize(
    ("line", "top", "names", "prefix"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current"), ""),
        (
            "4:memory:/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
)
def test_a_cgroup_above_the_task_limits_it(tmp_path, monkeypatch, line, top, names, prefix):
    job = tmp_path / top / "job"
    (job / "step").mkdir(parents=True)
    (job / names[0]).write_text(f"{100 * MIB}\n")
    (job / names[1]).write_text(f"{70 * MIB}\n")
    (job / "memory.stat").write_text(
        f"{prefix}active_file {MIB}\n{prefix}inactive_file {9 * MIB}\n"
    )
    (tmp_path / "cgroup").write_text(f"{line}\n")
    monkeypatch.setattr(limits, "_MOUNT", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "cgroup")
    room = limits.room([os.getpid()])
    assert (room.limit, room.free) == (100 * MIB, 40 * MIB) and "cgroup" in room.source


def test_slurm_limits_by_node_or_by_cpu(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "50")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert limits.room([os.getpid()]).limit == 200 * MIB
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "300")
    assert limits.room([os.getpid()]).limit == 300 * MIB
