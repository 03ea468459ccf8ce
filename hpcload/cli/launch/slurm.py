"""Start steps of any size within a Slurm allocation, whatever options made that."""

import copy
import os
import re
import signal
import subprocess
from collections import defaultdict
from collections.abc import Iterable

from hpcload.cli.launch.launchers import Launcher, Ranks
from hpcload.cli.launch.rank import slurm_counts
from hpcload.comm.launch import slurm_plugin
from hpcload.errors import ArgumentError

# srun takes these as options. They would place the ranks otherwise, clash with our own options,
# or send the ranks' news elsewhere.
_OVERRULING = (
    "SLURM_NTASKS_PER_NODE",
    "SLURM_NTASKS_PER_TRES",
    "SLURM_CPUS_PER_GPU",
    "SLURM_TRES_PER_TASK",
    "SLURM_HOSTFILE",
    "SLURM_ARBITRARY_NODELIST",
    "SLURM_DISTRIBUTION",
    "SLURM_EXCLUSIVE",
    "SLURM_STDERRMODE",
    "SRUN_ERROR",
)
# These count the GPUs of the whole job, or hide a node's other GPUs from a rank.
_GPU_REQUESTS = "SLURM_GPUS", "SLURM_NTASKS_PER_GPU", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET"
_GPU_BINDINGS = "SLURM_GPU_BIND", "SLURM_TRES_BIND"
_NODE_GPUS = re.compile(r"^ +Nodes=(\S+) .*GRES=(.*)", re.M)
_GPU_COUNT = re.compile(r"\bgpu(?::[^:(,]+)?:(\d+)\(")  # as in gpu:a100:4(IDX:0-3)


def _scontrol(*words: str) -> str:
    return subprocess.run(["scontrol", *words], capture_output=True, text=True, check=True).stdout


def _hostnames(nodelist: str) -> list[str]:
    return _scontrol("show", "hostnames", nodelist).split()


def _gpus_of_hosts(job: str) -> dict[str, int]:
    nodelists = defaultdict(list)
    for record in _scontrol("--details", "show", "job", job).split("\n\n"):
        if record.startswith(f"JobId={job} "):  # an array's id shows its other tasks too
            for nodelist, gres in _NODE_GPUS.findall(record):
                nodelists[sum(map(int, _GPU_COUNT.findall(gres)))].append(nodelist)
    gpus = {}
    for count, lists in nodelists.items():
        for host in _hostnames(",".join(lists)):
            gpus[host] = count
    return gpus


class Srun(Launcher):
    """Slurm's srun, within an allocation."""

    save_signal = signal.SIGUSR1  # on SIGTERM it kills the ranks
    rank_variable = "SLURM_PROCID"

    def __init__(self, program: str) -> None:
        super().__init__(program)
        env = self.environment
        hosts = _hostnames(env["SLURM_JOB_NODELIST"])
        self._tasks = dict(zip(hosts, slurm_counts(env["SLURM_TASKS_PER_NODE"]), strict=True))
        self._cpus = dict(zip(hosts, slurm_counts(env["SLURM_JOB_CPUS_PER_NODE"]), strict=True))
        self._plugin = env.get("SLURM_MPI_TYPE") or slurm_plugin()
        self.probing = False
        for name in _OVERRULING:
            env.pop(name, None)
        if "SLURM_CPU_BIND_TYPE" in env:  # not the user's wish, but the CPUs of an outer step
            env.pop("SLURM_CPU_BIND", None)
        self._per_task = "SLURM_GPUS_PER_TASK" in env
        self._gpus = self._take_over_gpus()

    def _take_over_gpus(self) -> dict[str, int]:
        """Unset GPU requests that would not suit a step, and then return each host's GPU count."""
        env = self.environment
        if int(env.get("SLURM_GPUS_PER_TASK", "1").rpartition(":")[2]) > 1:
            env.pop("SLURM_GPUS", None)
            return {}  # ranks with several GPUs each need the binding to tell which are theirs
        if env.keys().isdisjoint(_GPU_REQUESTS):
            return {}
        for name in *_GPU_REQUESTS, "SLURM_GPUS_PER_NODE":
            env.pop(name, None)
        for name in _GPU_BINDINGS:
            if re.search("per_task|single", env.get(name, "")):  # which those requests imply
                del env[name]
        return _gpus_of_hosts(os.environ["SLURM_JOB_ID"])

    def _gpu_options(self, ranks: Ranks) -> list[str]:
        """Have each rank see its node's GPUs. Without an option, a step has the job's request."""
        if self.probing:
            return ["--gres=none"]
        gpus = {host: self._gpus.get(host, 0) for host in ranks}
        if not all(gpus.values()):
            return []
        if len(ranks) == 1:  # on several nodes, Slurm 22.05 hands out fewer than --gpus says
            return [f"--gpus={sum(gpus.values())}"]
        # Slurm refuses more than any node of the job has, even one that is not in the step.
        fewest = min(filter(None, self._gpus.values()))
        if fewest < max(ranks.values()) and all(ranks[host] <= gpus[host] for host in ranks):
            # No one count suits all nodes. A step that inherits --gpus-per-task is not bound.
            if self._per_task:
                return []
            return ["--gpus-per-task=1", "--gpu-bind=none"]
        return [f"--gpus-per-node={fewest}"]

    def _cpus_a_rank(self, ranks: Ranks) -> int:
        unknown = ranks.keys() - self._cpus.keys()
        if unknown:
            raise ArgumentError(
                f"--hosts names {unknown.pop()}, but the allocation has {', '.join(self._cpus)}."
            )
        if self.probing:
            return 1
        most = min(self._cpus[host] // count for host, count in ranks.items())
        return min(most, int(self.environment.get("SLURM_CPUS_PER_TASK", most)))

    def line(self, ranks: Ranks, variables: Iterable[str]) -> list[str]:
        # A step that has lost a node keeps its share of the others, hence --overlap.
        line = [self.program, f"--mpi={self._plugin}", "--overlap", "--kill-on-bad-exit"]
        line += ["--export=ALL", *self._gpu_options(ranks)]
        line += ["--disable-status", f"--nodes={len(ranks)}", f"--ntasks={sum(ranks.values())}"]
        cpus = self._cpus_a_rank(ranks)
        if cpus:
            line.append(f"--cpus-per-task={cpus}")
        else:
            line.append("--overcommit")
        # Uneven counts are left to Slurm: under --distribution=arbitrary, MPICH takes each rank
        # for a node of its own.
        counts = set(ranks.values())
        if len(counts) == 1:
            line.append(f"--ntasks-per-node={counts.pop()}")
        return [*line, f"--nodelist={','.join(ranks)}"]

    def variables(self, ranks: Ranks) -> dict[str, str]:
        return {"OMP_NUM_THREADS": str(self._cpus_a_rank(ranks) or 1), **self.environment}

    def default_ranks(self) -> Ranks:
        return self._tasks

    def first_host(self, ranks: Ranks) -> str:
        return next(host for host in self._tasks if host in ranks)  # whatever --nodelist's order

    def for_probe(self) -> Launcher:
        probe = copy.copy(self)
        probe.probing = True
        probe.environment = {
            name: value
            for name, value in self.environment.items()
            if not re.fullmatch(r"SLURM_(GPUS?(_.*)?|GRES.*|TRES_.*|CPU_BIND)", name)
        }
        return probe
