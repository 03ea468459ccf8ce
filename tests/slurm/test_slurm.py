"""The batch scripts on real Slurm. `make test-slurm` starts the cluster."""

import os
import re
import shlex
import subprocess
import sys
import time

import pytest

from tests.cluster import launch
from tests.launch.survival import cases, survive
from tests.launch.trained import TRAIN, losses, weights

pytestmark = pytest.mark.skipif(
    not os.environ.get("SLURM_CONF", "").startswith("/run/hosts/"), reason="use `make test-slurm`"
)
BOTH = pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
TERM = "SIG(?:TERM|USR1)"  # Slurm signals the ranks, and hpcload launch too, which passes it on
LONG = "--reproducible", "--epochs", 20


def call(*line, mpi="mpich", cwd=None, check=True):
    env = {**os.environ, **launch.environment(mpi), "OMPI_MCA_mpi_yield_when_idle": "1"}
    env |= {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
    done = subprocess.run(
        [*map(str, line)], env=env, cwd=cwd, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0 or not check, done.stderr
    return done


class Batch:
    def __init__(self, folder, script, arguments, mpi, options):
        script = launch.ROOT / f"slurm/{script}.sbatch"
        self.id = call(
            "sbatch", "--parsable", *options, script, *arguments, mpi=mpi, cwd=folder
        ).stdout.strip()
        self._file = folder / f"slurm-{self.id}.out"

    def output(self):
        return self._file.read_text() if self._file.exists() else ""

    def facts(self):
        return dict(re.findall(r"(\w+)=(\S+)", call("scontrol", "show", "job", self.id).stdout))

    def until(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, f"{self.facts()}\n{self.output()}"
            time.sleep(0.1)

    def reach(self, state):
        ends = {state, "COMPLETED", "FAILED", "CANCELLED"}
        self.until(lambda: self.facts()["JobState"] in ends)
        assert self.facts()["JobState"] == state, self.output()


@pytest.fixture
def submit(tmp_path):
    jobs = []

    def submit(script, *arguments, mpi="mpich", options=()):
        jobs.append(Batch(tmp_path, script, arguments, mpi, options))
        return jobs[-1]

    yield submit
    for job in jobs:
        call("scancel", job.id, check=False)


@BOTH
def test_the_cpu_script(submit, mpi):
    job = submit("cpu", TRAIN, "a run's $folder", mpi=mpi)
    job.reach("COMPLETED")
    assert "4 ranks on 2 nodes" in job.output() and weights(job.output())


@BOTH
def test_the_gpu_script_gives_each_rank_a_device(submit, mpi):
    program = (
        "import hpcload, os; world = hpcload.init()\n"
        "mine = world.node, os.environ['CUDA_VISIBLE_DEVICES'].split(',')[world.local_rank]\n"
        "print(len(set(world.comm.allgather(mine))), 'devices')"
    )
    job = submit("gpu", "-c", program, mpi=mpi)
    job.reach("COMPLETED")
    assert "4 devices" in job.output()


@pytest.mark.parametrize(
    ("mpi", "stop", "reason"),
    [
        ("mpich", ("scancel", "--signal=USR1"), "SIGUSR1"),
        ("openmpi", ("scancel", "--signal=USR1"), "SIGUSR1"),
        ("openmpi", ("scontrol", "requeue"), TERM),
    ],
)
def test_a_signalled_job_is_requeued_and_ends_as_an_unbroken_one(
    submit, tmp_path, mpi, stop, reason
):
    job = submit("preemptible", TRAIN, "cut", *LONG, "--pause", 0.03, mpi=mpi)
    job.until(lambda: "from step 0" in job.output())
    call(*stop, job.id)
    job.reach("PENDING")
    # Slurm refuses to start a job again within the second in which it ended.
    call("scontrol", "update", f"JobId={job.id}", "StartTime=now+2")
    job.reach("COMPLETED")
    step = re.search(rf"stopping for {reason}: saved step (\d+)", job.output())[1]
    assert f"from step {step}" in job.output() and job.facts()["Restarts"] == "1"
    whole = call(sys.executable, TRAIN, "whole", *LONG, cwd=tmp_path)
    assert weights(job.output()) == weights(whole.stdout)
    assert losses(tmp_path / "cut") == losses(tmp_path / "whole")


def test_the_last_task_of_an_array_requeues_itself_alone(submit):
    program = "import os; exit(75 * int(os.environ['SLURM_ARRAY_TASK_ID']))"
    job = submit("preemptible", "-c", program, options=["--array=0-1%1"])

    def facts(task):
        return call("scontrol", "show", "job", f"{job.id}_{task}", check=False).stdout

    job.until(lambda: "Restarts=1" in facts(1))
    assert "JobState=COMPLETED" in facts(0) and "Restarts=0" in facts(0)


def test_launch_takes_uneven_counts_and_the_users_plugin():
    program = sys.executable, "-c", "import hpcload; print(hpcload.init())"
    line = "salloc", "-N2", "-n3", "hpcload", "launch", "--restarts=0", "--", *program
    assert call(*line).stdout.count("of 3, node 0 of 2") == 2
    done = call("env", "SLURM_MPI_TYPE=none", *line, check=False)
    assert done.returncode != 0 and "srun --mpi=pmi2" in done.stderr


# Each rank says which GPU `set_device(world.local_rank)` would take. Those of node-b then die.
GPUS = """
import os, time
env = os.environ
visible = env.get("CUDA_VISIBLE_DEVICES", "0,1")  # unset, it hides none
gpu = visible.split(",")[int(env["LOCAL_RANK"])]
facts = env["TORCHELASTIC_RESTART_COUNT"], env["SLURMD_NODENAME"], gpu, env["MASTER_ADDR"]
print("took", *facts, env["LOCAL_WORLD_SIZE"], env["WORLD_SIZE"], flush=True)
if env["GROUP_WORLD_SIZE"] == "2":
    time.sleep(1)
    os.kill(os.getpid(), 9) if env["SLURMD_NODENAME"] == "node-b" else time.sleep(60)
"""


@pytest.mark.parametrize(
    ("options", "on_b"),
    [
        ("--gpus=4 --ntasks-per-node=2 --export=NONE", 2),
        ("--gpus=4 --ntasks-per-gpu=1", 2),
        ("--gres=gpu:2 --ntasks-per-gpu=1 --cpus-per-gpu=2 --mem-per-gpu=100", 2),
        ("--gpus-per-node=2 --ntasks-per-node=2 --distribution=cyclic", 2),
        ("--gpus-per-task=1 --ntasks=4", 2),
        ("--gpus-per-task=1 --ntasks=3", 1),
        ("--gpus=3 --ntasks=3", 1),
    ],
)
def test_each_rank_has_a_gpu_however_they_were_asked_for(tmp_path, options, on_b):
    (tmp_path / "gpus.py").write_text(GPUS)
    kept = {name: os.environ.get(name, "") for name in ("SLURM_CONF", "PYTHONPATH")}
    line = ["env", *(f"{name}={value}" for name, value in kept.items())]
    line += [launch.BIN / "hpcload", "launch", "--", sys.executable, "gpus.py"]
    wrap = f"--wrap={shlex.join(map(str, line))}"
    call("sbatch", "-N2", "--output=out", *options.split(), wrap, cwd=tmp_path)
    deadline = time.monotonic() + 60
    while call("squeue", "--noheader", "--name=wrap").stdout and time.monotonic() < deadline:
        time.sleep(0.1)
    expected = ["2 node-a 0 127.0.0.1 2 2", "2 node-a 1 127.0.0.1 2 2"]
    for restart in 0, 1:
        for host, count in ("node-a", 2), ("node-b", on_b):
            expected += [f"{restart} {host} {k} node-a {count} {2 + on_b}" for k in range(count)]
    output = (tmp_path / "out").read_text()
    assert sorted(re.findall("took (.*)", output)) == sorted(expected), output


def test_a_cancelled_job_saves_and_stays_cancelled(submit):
    job = submit("preemptible", TRAIN, "run", "--epochs", 9999)
    job.until(lambda: "from step 0" in job.output())
    call("scancel", job.id)
    job.reach("CANCELLED")
    assert re.search(f"stopping for {TERM}", job.output()) and job.facts()["Restarts"] == "0"


@pytest.mark.parametrize(
    ("mpi", "wrong", "right"), [("mpich", "none", "pmi2"), ("openmpi", "pmi2", "pmix")]
)
def test_the_wrong_plugin_is_refused_with_the_right_one(mpi, wrong, right):
    program = sys.executable, "-c", "import hpcload; hpcload.init()"
    done = call("srun", "-n2", f"--mpi={wrong}", *program, mpi=mpi, check=False)
    assert done.returncode != 0 and f"srun --mpi={right}" in done.stderr


@cases(("mpich", "kills"), ("openmpi", "host"), ("mpich", "link"))
def test_a_job_that_loses_ranks_ends_as_an_unbroken_one(start, tmp_path, mpi, scenario):
    survive(start, tmp_path, "slurm", mpi, scenario)  # on a cluster of its own, as it breaks that
