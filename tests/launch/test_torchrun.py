"""One world under torchrun and the launchers like it, or else a refusal.

All jobs run in the test hosts, since PyTorch's store asks DNS for the names of its addresses.
"""

import importlib.util
import os
import subprocess
import textwrap

import pytest

from hpcload.comm.torchrun.place import Place, find_place, take_place
from hpcload.errors import HpcloadError
from tests.cluster import launch

BY_HAND = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "node-a", "MASTER_PORT": "29500"}
TORCHRUN = "python -m torch.distributed.run"
IMPORTS = """
import os, signal, subprocess, sys, time
from pathlib import Path
import numpy as np
import hpcload

def show(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""
SCRIPT = """
export MASTER_ADDR=node-a MASTER_PORT=29500
{}
for _ in $(seq 100); do
    grep -qsa 'hpcload.comm.torchrun.serve[r]\\|progra[m].py' /proc/[0-9]*/cmdline || exit 0
    sleep 0.1
done
echo Processes were left behind >&2
exit 99
"""


@pytest.fixture
def shell(tmp_path):
    """Runs a script that starts `program.py`, and fails if a rank or a server outlives it."""
    if not launch.have_hosts():
        pytest.skip("namespaces cannot be made here")

    def shell(script, program, mpi="mpich"):
        if reason := launch.unavailable(mpi, 1):
            pytest.skip(reason)
        (tmp_path / "program.py").write_text(IMPORTS + textwrap.dedent(program))
        (tmp_path / "script").write_text(SCRIPT.format(textwrap.dedent(script)))
        env = os.environ | launch.command(mpi, "1+1")[1] | {"HF_HUB_OFFLINE": "1"}
        line = ["timeout", "-s", "KILL", "150", launch.HERE / "hosts", "bash", "script"]
        done = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)
        return launch.Result(done.returncode, done.stdout, done.stderr, 0).ok()

    return shell


def test_two_hosts_within_mpiexec_resume_after_a_rank_is_killed(shell):
    result = shell(
        f"""
        set -e
        options="--nnodes=2 --max-restarts=1 --rdzv-backend=c10d --rdzv-endpoint=node-a:29400"
        mpiexec -launcher ssh -launcher-exec {launch.HERE}/ssh -hosts node-a,node-b \\
            -n 1 {TORCHRUN} $options --nproc-per-node=2 program.py : \\
            -n 1 {TORCHRUN} $options --nproc-per-node=1 program.py
        """,
        """
        if sys.argv[1:]:
            sys.exit(hpcload.init().size != 1)
        again = Path("killed").exists()
        with hpcload.init(timeout=100) as world:
            assert (world.rank, world.size, world.num_nodes) == (int(os.environ["RANK"]), 3, 2)
            assert world.local_rank == int(os.environ["LOCAL_RANK"])
            if world.rank == 1 and again:
                subprocess.run([sys.executable, __file__, "helper"], check=True)
            loader = hpcload.Loader(world, np.arange(24), global_batch_size=4)
            state = {"loader": loader, "seen": np.zeros(24)}
            with hpcload.Run(world, "run", state=state, progress=False) as run:
                show("from step", run.global_step)
                for batch in loader:
                    if run.global_step == 3 and world.rank == 2 and not again:
                        Path("killed").touch()
                        os.kill(os.getpid(), signal.SIGKILL)
                    state["seen"] += world.allreduce(np.bincount(batch, minlength=24))
                    run.step()
                    if run.global_step == 1:
                        run.save()
            show("each once", (state["seen"] == 1).all())
        """,
    )
    lines = 3 * ["from step 0"] + 3 * ["from step 1"] + 3 * ["each once True"]
    assert result.out.splitlines() == lines, str(result)


def test_accelerate_launch_gives_one_world_that_saves_on_sigterm(shell):
    if importlib.util.find_spec("accelerate") is None:
        pytest.skip("needs accelerate")
    result = shell(
        """
        python -m accelerate.commands.launch --multi_gpu --num_processes=2 \\
            --main_process_ip=node-a program.py
        """,
        """
        with hpcload.init(timeout=100) as world:
            with hpcload.Run(world, "run", state={}, progress=False) as run:
                show(world)
                world.barrier()
                if world.rank == 0:
                    os.kill(os.getppid(), signal.SIGTERM)
                while True:
                    time.sleep(0.01)
                    run.step()
        """,
    )
    assert result.out.count("of 2, node 0 of 1") == 2 and "saved step" in result.err, str(result)
    assert "is ended" not in result.err, str(result)


def test_ranks_end_with_a_killed_torchrun(shell):
    result = shell(
        f"{TORCHRUN} --master-addr=node-a --nproc-per-node=2 program.py",
        """
        world = hpcload.init(timeout=100)
        if world.rank == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(100)
        """,
    )
    assert result.err.count("is ended, since") == 2, str(result)


def test_ranks_started_by_hand_share_the_store_with_a_process_group(shell):
    result = shell(
        """
        export WORLD_SIZE=2
        RANK=0 python program.py & first=$!
        RANK=1 python program.py; second=$?
        wait $first; echo statuses $? $second
        """,
        """
        import torch, torch.distributed as dist
        world = hpcload.init(timeout=100)
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        show(world.size, total.item())
        dist.destroy_process_group()
        world.close()
        time.sleep(2 * world.rank)  # rank 0 and its store must not end this one
        """,
    )
    assert result.out.splitlines() == ["2 2.0", "2 2.0", "statuses 0 0"], str(result)


def test_spawned_ranks_join_after_their_group_and_end_on_one_exception(shell):
    result = shell(
        "python program.py",
        """
        import multiprocessing

        def train(rank):
            import torch.distributed as dist
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            dist.init_process_group("gloo")
            world = hpcload.init(timeout=100)
            show("size", world.size)
            world.barrier()
            if rank:
                raise ValueError("a fault")
            world.barrier()

        if __name__ == "__main__":
            spawn = multiprocessing.get_context("spawn")
            ranks = [spawn.Process(target=train, args=[rank]) for rank in range(2)]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join()
                show("failed", rank.exitcode != 0)
        """,
    )
    assert result.out.splitlines() == 2 * ["size 2"] + 2 * ["failed True"], str(result)


REFUSED = {
    "Open MPI": ("hpcload.init()", "cannot join processes that another launcher has started"),
    "imported": ("from mpi4py import MPI; hpcload.init(MPI.COMM_WORLD)", "MPI was started before"),
    "forked": (
        "import multiprocessing as m; m.get_context('fork').Process(target=hpcload.init).start()",
        "forked processes cannot be joined",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_joined_is_refused(shell, name):
    program, cause = REFUSED[name]
    mpi = "openmpi" if name == "Open MPI" else "mpich"
    result = shell("RANK=1 WORLD_SIZE=2 python program.py", program, mpi)
    assert cause in result.err and "`hpcload launch`" in result.err, str(result)


def test_a_process_group_that_set_no_variables_is_refused(monkeypatch):
    import torch.distributed as dist

    from hpcload.comm.torchrun.joining import _check_alone

    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    with pytest.raises(HpcloadError, match="process group has 2 ranks"):
        _check_alone(None)


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(BY_HAND))
    return os.environ


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("RANK", "", "without RANK they cannot be joined"),  # as in Lightning's own subprocesses
        ("RANK", "2", "RANK must be an integer from 0 to 1"),
        ("MASTER_PORT", "http", "MASTER_PORT must be an integer"),
    ],
)
def test_unusable_variables_are_refused(variables, name, value, cause):
    variables[name] = value
    with pytest.raises(HpcloadError, match=cause):
        find_place()


def test_variables_beside_those_of_mpi_need_no_joining(variables):
    variables["PMI_SIZE"] = "2"
    assert find_place() is None


def test_a_place_is_taken_once_but_a_new_launch_has_its_own(variables):
    assert find_place() == Place(1, 2, "node-a", 29500)
    take_place()
    assert find_place() is None
    variables["MASTER_PORT"] = "29501"
    assert find_place() == Place(1, 2, "node-a", 29501)


def test_mpiexec_within_torchrun_and_one_process_within_mpiexec(shell):
    result = shell(
        """
        TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=3 mpiexec -n 2 python program.py
        mpiexec -n 2 bash -c 'TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=1 python program.py; true'
        """,
        "show(hpcload.init().size)",
    )
    assert result.out.split() == ["2", "2", "1", "1"], str(result)
